"""Messages and tools as OpenAI's chat has them, and the conversation that they make."""

from typing import Annotated, Any, Literal

import orjson
from pydantic import Field, PlainValidator

from gateway.api.validation.bodies import Body, bad
from gateway.api.validation.conversation import Conversation, Turn
from gateway.text.template_samples import tool_call


def _as_text(value: object) -> str:
    if isinstance(value, str):
        return value
    if not isinstance(value, list) or not all(isinstance(part, dict) for part in value):
        raise ValueError("expected a string or a list of text parts")
    texts = []
    for part in value:
        kind = part.get("type")
        if kind not in ("text", "refusal"):
            raise ValueError(
                f"parts of type {str(kind)[:40]!r} are not supported; this server takes text only"
            )
        if not isinstance(part.get(kind), str):
            raise ValueError(f"a {kind} part needs a string in {kind!r}")
        texts.append(part[kind])
    return "\n".join(texts)


class TextPart(Body):
    type: Literal["text"]
    text: str


Text = Annotated[str, PlainValidator(_as_text, json_schema_input_type=str | list[TextPart])]


class CalledFunction(Body):
    name: str
    arguments: str | dict[str, Any] | None = None


class ToolCall(Body):
    id: str | None = None
    type: Literal["function"] | None = None
    function: CalledFunction


class Message(Body):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Text | None = None
    name: str | None = None
    tool_call_id: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[ToolCall] | None = None


Messages = Annotated[list[Message], Field(min_length=1)]


class Function(Body):
    name: Annotated[str, Field(min_length=1)]
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(Body):
    type: Literal["function"] | None = None
    function: Function


class ConversationFields(Body):
    tools: list[Tool] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    add_special_tokens: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    reasoning_effort: str | None = None


def as_conversation(
    messages: list[Message], options: ConversationFields, tools: list[dict[str, Any]] | None
) -> Conversation:
    """`tools` is as the caller sent it, since a template shows their keys in order."""
    return Conversation(
        turns=[_as_turn(index, message) for index, message in enumerate(messages)],
        tools=tools or [],
        effort=options.reasoning_effort,
        continues_last_turn=bool(options.continue_final_message),
        add_generation_prompt=options.add_generation_prompt,
        add_special_tokens=bool(options.add_special_tokens),
        template_variables=options.chat_template_kwargs or {},
    )


def _as_turn(index: int, message: Message) -> Turn:
    if message.content is None and message.role != "assistant":
        raise bad(f"messages[{index}].content", f"a {message.role} message needs content")
    for name in ("audio", "function_call"):
        if message.other_fields.get(name):
            raise bad(f"messages[{index}].{name}", "not supported", "unsupported_parameter")
    return {
        "role": message.role,
        "content": message.content,
        "name": message.name,
        "tool_call_id": message.tool_call_id,
        "reasoning_content": message.reasoning or message.reasoning_content,
        "tool_calls": [_as_past_call(call) for call in message.tool_calls or ()],
    }


def _as_past_call(call: ToolCall) -> dict[str, Any]:
    arguments = call.function.arguments or "{}"
    if not isinstance(arguments, str):
        arguments = orjson.dumps(arguments).decode()
    return tool_call(call.id or "", call.function.name, arguments)
