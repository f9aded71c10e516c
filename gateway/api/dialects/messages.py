"""Anthropic's /v1/messages and its count_tokens. messages_reply.py has the reply."""

from functools import partial
from typing import Annotated, Any, Literal

import orjson
from pydantic import Field

from gateway.api.dialect import Dialect, Json, ParsedBody, ReplyOptions
from gateway.api.dialects.messages_reply import MessagesReply, error_body
from gateway.api.validation import constraints
from gateway.api.validation.bodies import Body, bad, or_string, unsupported, validate
from gateway.api.validation.constraints import Constraint
from gateway.api.validation.conversation import (
    Conversation,
    Turn,
    conversation_prompt,
    conversation_request,
)
from gateway.api.validation.fields import Strings
from gateway.api.validation.item_fields import (
    UNSUPPORTED_WITH_ITEMS,
    ItemFields,
    TurnsBuilder,
    function_tool,
    required,
)
from gateway.api.validation.unknown_fields import (
    Unsupported,
    UnsupportedFields,
    all_of,
    check_unknown_fields,
)
from gateway.api.validation.validator import Catalog
from gateway.text.template_samples import tool_call

# Claude Code begins its system prompt with a block that is meant for Anthropic's servers. It
# differs between requests, so in the prompt it would defeat the prefix cache.
_BILLING_BLOCK = "x-anthropic-billing-header:"
_ROLES = {"tool_use": "assistant", "thinking": "assistant", "tool_result": "user"}
_OWN_TOOLS = "this server runs no tools, so send tools with an input_schema and run them yourself"
_UNSUPPORTED: UnsupportedFields = {
    **UNSUPPORTED_WITH_ITEMS,
    **all_of("container mcp_servers", _OWN_TOOLS),
    "compaction": Unsupported(
        "ask the model for a summary, and send that in place of the messages"
    ),
    "resumption": Unsupported(
        "send a cut answer back as the last message", ({}, {"type": "disabled"})
    ),
    "thread": Unsupported("nothing is stored, so send the whole conversation in messages"),
    "output_config.task_budget": Unsupported("use max_tokens"),
    "tools[].allowed_callers": Unsupported(_OWN_TOOLS, ([], ["direct"])),
    "tools[].input_examples": Unsupported("put them in the tool's description"),
    # OpenAI's names
    "instructions": Unsupported("use system"),
    "max_completion_tokens": Unsupported("use max_tokens"),
    "parallel_tool_calls": Unsupported("use tool_choice.disable_parallel_tool_use", (True,)),
    **all_of("reasoning reasoning_effort", "use output_config.effort"),
    "response_format": Unsupported("use output_config.format"),
    **all_of("stop stop_regex", "use stop_sequences"),
}


class TextBlock(Body):
    type: str
    text: str | None = None


def _as_blocks(text: str) -> list[Json]:
    return [{"type": "text", "text": text}]


TextBlocks = Annotated[list[TextBlock], or_string(list[TextBlock], _as_blocks)]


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
    content: Annotated[list[ContentBlock], or_string(list[ContentBlock], _as_blocks)]


class MessagesTool(Body):
    type: str | None = None
    name: Annotated[str, Field(min_length=1)] | None = None
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    strict: bool | None = None


class MessagesToolChoice(Body):
    type: Literal["none", "auto", "any", "tool"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class ThinkingSettings(Body):
    type: Literal["enabled", "adaptive", "disabled"]
    display: str | None = None


class OutputFormat(Body):
    type: Literal["json_schema"]
    json_schema: dict[str, Any] = Field(alias="schema")


class OutputConfig(Body):
    effort: str | None = None
    format: OutputFormat | None = None


class MessagesRequest(ItemFields):
    messages: Annotated[list[BlockMessage], Field(min_length=1)]
    system: TextBlocks | None = None
    stop: Strings | None = Field(None, alias="stop_sequences")
    tools: list[MessagesTool] | None = None
    tool_choice: MessagesToolChoice | None = None
    thinking: ThinkingSettings | None = None
    output_config: OutputConfig | None = None
    output_format: OutputFormat | None = None  # the older place of output_config.format
    cache_control: dict[str, Any] | None = None  # every prefix is cached anyway


def parse(body: bytes, catalog: Catalog) -> ParsedBody:
    fields = validate(MessagesRequest, catalog.load(body))
    validator = catalog.validator_for(fields.model)
    ignored = check_unknown_fields(fields, _UNSUPPORTED)
    fields.refuse_chats_fields()
    _refuse_compaction(fields.other_fields.get("context_management"))
    request = conversation_request(_conversation(fields), fields, validator)
    make_reply = partial(MessagesReply, ReplyOptions.of(fields))
    return ParsedBody(request, bool(fields.stream), make_reply, fields.request_id, ignored)


def _refuse_compaction(context_management: object) -> None:
    """Its other edits only drop old thoughts and results, and Claude Code sends them unasked."""
    edits = context_management.get("edits") if isinstance(context_management, dict) else None
    for edit in edits if isinstance(edits, list) else ():
        if isinstance(edit, dict) and str(edit.get("type")).startswith("compact"):
            raise unsupported("context_management", _UNSUPPORTED["compaction"].advice)


def count_tokens(body: bytes, catalog: Catalog) -> bytes:
    fields = validate(MessagesRequest, catalog.load(body))
    validator = catalog.validator_for(fields.model)
    check_unknown_fields(fields, _UNSUPPORTED)
    fields.refuse_chats_fields()
    prompt = conversation_prompt(_conversation(fields), validator, validator.counting_limit)
    return orjson.dumps({"input_tokens": len(prompt)})


def _conversation(fields: MessagesRequest) -> Conversation:
    turns = _as_turns(fields.system or [], fields.messages)
    # A last turn of the assistant's is the start of the answer. One without text, as when a pause
    # has cut its thinking short, gives nothing to go on from.
    continues = False
    if turns and turns[-1]["role"] == "assistant" and not turns[-1]["tool_calls"]:
        continues = bool(turns[-1]["content"])
        if not continues:
            turns.pop()
    format = fields.format_beside(_constraint(fields))
    if continues and format.grammar:
        raise bad(format.param, "holds for a whole answer, so the last message must be the user's")
    choice = fields.tool_choice or MessagesToolChoice(type="auto")
    thinking = fields.thinking
    return Conversation(
        turns=turns,
        tools=[_function(tool, f"tools[{index}]") for index, tool in enumerate(fields.tools or ())],
        tool_choice=_neutral_choice(choice),
        parallel_calls=not choice.disable_parallel_tool_use,
        format=format,
        thinking=thinking.type != "disabled" if thinking else None,
        effort=fields.output_config.effort if fields.output_config else None,
        shows_reasoning=not thinking or thinking.display != "omitted",
        continues_last_turn=continues,
        template_variables=fields.chat_template_kwargs or {},
    )


def _as_turns(system: list[TextBlock], messages: list[BlockMessage]) -> list[Turn]:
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
            builder.add_call(tool_call(id, name, orjson.dumps(block.input or {}).decode()))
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


def _function(tool: MessagesTool, param: str) -> Json:
    if tool.type not in (None, "custom"):
        raise unsupported(f"{param}.type", _OWN_TOOLS)
    name = required(tool.name, f"{param}.name")
    schema = required(tool.input_schema, f"{param}.input_schema")
    return function_tool(name, tool.description, schema, tool.strict)


def _neutral_choice(choice: MessagesToolChoice) -> str | dict[str, str]:
    if choice.type == "tool":
        return {"name": required(choice.name, "tool_choice.name")}
    return "required" if choice.type == "any" else choice.type


def _constraint(fields: MessagesRequest) -> Constraint:
    if fields.output_config and fields.output_config.format:
        schema = fields.output_config.format.json_schema
        return constraints.of_schema(schema, strict=True, param="output_config.format")
    if fields.output_format:
        schema = fields.output_format.json_schema
        return constraints.of_schema(schema, strict=True, param="output_format")
    return Constraint()


DIALECT = Dialect(
    "/v1/messages", id_prefix="msg_", body=MessagesRequest, parse=parse, error_body=error_body
)
