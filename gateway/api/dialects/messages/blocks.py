"""The content blocks of a request's messages, and the turns that they make."""

from typing import Annotated, Any, Literal

import orjson
from pydantic import BeforeValidator

from gateway.api.validation.bodies import Body, bad, unsupported
from gateway.api.validation.conversation import PastCall, Turn
from gateway.api.validation.item_fields import TurnsBuilder, required

# Claude Code begins its system prompt with a block that is meant for Anthropic's servers. It
# differs between requests, so in the prompt it would defeat the prefix cache.
_BILLING_BLOCK = "x-anthropic-billing-header:"
_ROLES = {"tool_use": "assistant", "thinking": "assistant", "tool_result": "user"}


class TextBlock(Body):
    type: str
    text: str | None = None


def _as_blocks(value: Any) -> Any:
    return [{"type": "text", "text": value}] if isinstance(value, str) else value


TextBlocks = Annotated[
    list[TextBlock],
    BeforeValidator(_as_blocks, json_schema_input_type=str | list[TextBlock]),
]


class ContentBlock(TextBlock):
    """Text, thinking, a tool_use or a tool_result."""

    thinking: str | None = None
    id: str | None = None
    name: str | None = None
    input: dict[str, Any] | None = None
    tool_use_id: str | None = None
    content: TextBlocks | None = None


class BlockMessage(Body):
    role: Literal["system", "user", "assistant"]
    content: Annotated[
        list[ContentBlock],
        BeforeValidator(_as_blocks, json_schema_input_type=str | list[ContentBlock]),
    ]


def as_turns(system: list[TextBlock], messages: list[BlockMessage]) -> list[Turn]:
    builder = TurnsBuilder()
    for text in _texts_of(system, "system"):
        if text and not text.startswith(_BILLING_BLOCK):
            builder.add_text("system", text)
    for index, message in enumerate(messages):
        if not message.content:
            builder.add_text(message.role, "")
        for place, block in enumerate(message.content):
            _add_block(builder, message.role, block, f"messages[{index}].content[{place}]")
    return builder.turns()


def _add_block(builder: TurnsBuilder, role: str, block: ContentBlock, param: str) -> None:
    if _ROLES.get(block.type, role) != role:
        raise bad(param, f"a {block.type} block belongs in a message of the {_ROLES[block.type]}")
    match block.type:
        case "text":
            builder.add_text(role, required(block.text, f"{param}.text"))
        case "thinking":
            builder.add_thought(required(block.thinking, f"{param}.thinking"))
        case "redacted_thinking":
            pass  # only Anthropic can read it
        case "tool_use":
            id = required(block.id, f"{param}.id")
            name = required(block.name, f"{param}.name")
            builder.add_call(PastCall(id, name, orjson.dumps(block.input or {}).decode()))
        case "tool_result":
            id = required(block.tool_use_id, f"{param}.tool_use_id")
            builder.add_result(id, "\n".join(_texts_of(block.content or [], f"{param}.content")))
        case _:
            raise unsupported(f"{param}.type", "send text, thinking, tool_use or tool_result")


def _texts_of(blocks: list[TextBlock], param: str) -> list[str]:
    texts = []
    for index, block in enumerate(blocks):
        if block.type != "text":
            raise unsupported(f"{param}[{index}].type", "this server takes text only")
        texts.append(required(block.text, f"{param}[{index}].text"))
    return texts
