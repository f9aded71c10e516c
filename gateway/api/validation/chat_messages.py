"""Messages and tools as OpenAI's chat has them, and the conversation that they make."""

from typing import Annotated, Any, Literal, NamedTuple

import orjson
from pydantic import Field, PlainValidator

from gateway.api.validation.bodies import Body, bad
from gateway.api.validation.conversation import Conversation, Turn, left_out_of_result
from gateway.api.validation.validator import Validator
from gateway.text.template_samples import tool_call


class ImageUrl(NamedTuple):
    url: str | None


class OtherPart(NamedTuple):
    type: str


Part = str | ImageUrl | OtherPart


def _as_content(value: object) -> str | list[Part]:
    if isinstance(value, str):
        return value
    if not isinstance(value, list) or not all(isinstance(part, dict) for part in value):
        raise ValueError("expected a string or a list of parts")
    return [_as_part(part) for part in value]


def _as_part(part: dict[str, Any]) -> Part:
    match part:
        case {"type": "text", "text": str(text)} | {"type": "refusal", "refusal": str(text)}:
            return text
        case {"type": ("text" | "refusal") as kind}:
            raise ValueError(f"a {kind} part needs a string in {kind!r}")
        case {"type": "image_url", "image_url": {"url": str(url)} | str(url)}:
            return ImageUrl(url)
        case {"type": "image_url"}:
            return ImageUrl(None)
    return OtherPart(str(part.get("type"))[:40])


class TextPart(Body):
    type: Literal["text"]
    text: str


class ImageSource(Body):
    url: str
    detail: str | None = None  # the model's own processor sizes an image


class ImagePart(Body):
    type: Literal["image_url"]
    image_url: ImageSource | str


Content = Annotated[
    str | list[Part],
    PlainValidator(
        _as_content, json_schema_input_type=str | list[TextPart] | list[TextPart | ImagePart]
    ),
]


class CalledFunction(Body):
    name: str
    arguments: str | dict[str, Any] | None = None


class ToolCall(Body):
    id: str | None = None
    type: Literal["function"] | None = None
    function: CalledFunction


class Message(Body):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content | None = None
    refusal: str | None = None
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
    messages: list[Message],
    options: ConversationFields,
    tools: list[dict[str, Any]] | None,
    validator: Validator,
) -> Conversation:
    """`tools` is as the caller sent it, since a template shows their keys in order."""
    return Conversation(
        turns=[_as_turn(index, message, validator) for index, message in enumerate(messages)],
        tools=tools or [],
        effort=options.reasoning_effort,
        continues_last_turn=bool(options.continue_final_message),
        add_generation_prompt=options.add_generation_prompt,
        add_special_tokens=bool(options.add_special_tokens),
        template_variables=options.chat_template_kwargs or {},
    )


def _as_turn(index: int, message: Message, validator: Validator) -> Turn:
    if message.content is None and message.role != "assistant":
        raise bad(f"messages[{index}].content", f"a {message.role} message needs content")
    for name in ("audio", "function_call"):
        if message.other_fields.get(name):
            raise bad(f"messages[{index}].{name}", "not supported", "unsupported_parameter")
    text = _text_of(index, message, validator)
    if message.refusal:
        text = f"{text}\n{message.refusal}" if text else message.refusal
    return {
        "role": message.role,
        "content": text,
        "name": message.name,
        "tool_call_id": message.tool_call_id,
        "reasoning_content": message.reasoning or message.reasoning_content,
        "tool_calls": [_as_past_call(call) for call in message.tool_calls or ()],
    }


def _text_of(index: int, message: Message, validator: Validator) -> str | None:
    if not isinstance(message.content, list):
        return message.content
    texts = []
    for place, part in enumerate(message.content):
        if isinstance(part, ImageUrl):
            param = f"messages[{index}].content[{place}]"
            if message.role == "assistant":
                raise bad(param, "an assistant message can't have an image")
            part = validator.images.add(part.url, param, in_result=message.role == "tool")
        elif isinstance(part, OtherPart):
            if message.role != "tool":
                reason = f"parts of type {part.type!r} are not supported; use text or image_url"
                raise bad(f"messages[{index}].content", reason)
            part = left_out_of_result(part.type)
        texts.append(part)
    return "\n".join(texts)


def _as_past_call(call: ToolCall) -> dict[str, Any]:
    arguments = call.function.arguments or "{}"
    if not isinstance(arguments, str):
        arguments = orjson.dumps(arguments).decode()
    return tool_call(call.id or "", call.function.name, arguments)
