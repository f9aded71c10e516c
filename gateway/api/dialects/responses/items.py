"""The items of a request's `input`, and the turns that they make."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator

from gateway.api.validation.bodies import Body, unsupported
from gateway.api.validation.conversation import PastCall, Turn
from gateway.api.validation.item_fields import TurnsBuilder, required

_TEXT_TYPES = ("input_text", "output_text", "reasoning_text", "summary_text", "text")


class InputPart(Body):
    type: str
    text: str | None = None
    refusal: str | None = None


def _as_parts(value: Any) -> Any:
    return [{"type": "input_text", "text": value}] if isinstance(value, str) else value


Parts = Annotated[
    list[InputPart],
    BeforeValidator(_as_parts, json_schema_input_type=str | list[InputPart]),
]


class InputItem(Body):
    """A message, reasoning, a function_call or a function_call_output."""

    type: str | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Parts | None = None
    summary: Parts | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: str | None = None
    output: Parts | None = None


def _as_items(value: Any) -> Any:
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


Input = Annotated[
    list[InputItem],
    BeforeValidator(_as_items, json_schema_input_type=str | list[InputItem]),
]


def as_turns(instructions: str | None, items: list[InputItem]) -> list[Turn]:
    builder = TurnsBuilder()
    if instructions:
        builder.add_text("system", instructions)
    for index, item in enumerate(items):
        if index and item.role == items[index - 1].role == "assistant":
            builder.add_text("assistant", "\n")  # between two messages, which become one turn
        _add_item(builder, item, f"input[{index}]")
    return builder.turns()


def _add_item(builder: TurnsBuilder, item: InputItem, param: str) -> None:
    is_reference = item.role is None and "id" in item.other_fields
    match item.type or ("item_reference" if is_reference else "message"):
        case "message":
            role = required(item.role, f"{param}.role")
            text = _text_of(item.content, f"{param}.content")
            # Beside `instructions` this would be a second system turn, which some templates refuse.
            builder.add_text("system" if role == "developer" else role, text)
        case "reasoning" if item.content:
            builder.add_thought(_text_of(item.content, f"{param}.content"))
        case "reasoning":
            builder.add_thought(_text_of(item.summary or [], f"{param}.summary"))
        case "function_call":
            call_id = required(item.call_id, f"{param}.call_id")
            name = required(item.name, f"{param}.name")
            builder.add_call(PastCall(call_id, name, item.arguments or "{}"))
        case "function_call_output":
            call_id = required(item.call_id, f"{param}.call_id")
            builder.add_result(call_id, _text_of(item.output, f"{param}.output"))
        case "item_reference":
            advice = "nothing is stored, so send the item itself, as clients do with store: false"
            raise unsupported(param, advice)
        case _:
            advice = "send message, reasoning, function_call or function_call_output items"
            raise unsupported(f"{param}.type", advice)


def _text_of(parts: list[InputPart] | None, param: str) -> str:
    texts = []
    for index, part in enumerate(required(parts, param)):
        if part.type == "refusal":
            texts.append(required(part.refusal, f"{param}[{index}].refusal"))
        elif part.type in _TEXT_TYPES:
            texts.append(required(part.text, f"{param}[{index}].text"))
        else:
            raise unsupported(f"{param}[{index}].type", "this server takes text only")
    return "\n".join(texts)
