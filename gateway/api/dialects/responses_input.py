"""From the items of a Responses request to a conversation's turns."""

from collections.abc import Iterable

import orjson

from gateway.api.dialects.responses_body import InputItem, InputPart
from gateway.api.dialects.responses_tools import CUSTOM_ARGUMENT, SEARCH, Toolbox, function_name
from gateway.api.validation.bodies import unsupported
from gateway.api.validation.conversation import Turn, left_out_of_result
from gateway.api.validation.item_fields import TurnsBuilder, required
from gateway.api.validation.validator import Validator
from gateway.text.template_samples import tool_call

_TEXT_TYPES = ("input_text", "output_text", "reasoning_text", "summary_text", "text")


def as_turns(
    instructions: str | None,
    items: Iterable[tuple[str, InputItem]],
    toolbox: Toolbox,
    validator: Validator,
) -> list[Turn]:
    """Each item comes with its name for errors. The tools that items bring join `toolbox`."""
    reader = _ItemReader(toolbox, validator)
    if instructions:
        reader.builder.add_text("system", instructions)
    follows_message = False
    for param, item in items:
        is_message = item.kind == "message"
        # The assistant's text after its reasoning or a call is a piece of the same answer.
        if is_message and (follows_message or item.role != "assistant"):
            reader.builder.begin_turn()
        reader.add(item, param)
        follows_message = is_message
    turns = reader.builder.turns()
    # Codex tries again with what it had of an answer that was cut short. A thought alone would be
    # shown as a whole turn in which the model said nothing.
    last = turns[-1] if turns and not follows_message else {}
    if last.get("reasoning_content") and not last["content"] and not last["tool_calls"]:
        turns.pop()
    return turns


class _ItemReader:
    def __init__(self, toolbox: Toolbox, validator: Validator) -> None:
        self.builder = TurnsBuilder()
        self._toolbox = toolbox
        self._validator = validator

    def add(self, item: InputItem, param: str) -> None:
        match item.kind:
            case "message":
                role = required(item.role, f"{param}.role")
                self.builder.add_text(role, self._text_of(item.content, f"{param}.content", role))
            case "agent_message":  # from one of Codex's agents to another
                text = self._text_of(item.content, f"{param}.content", "user")
                self.builder.begin_turn()
                self.builder.add_text("user", text)
            case "reasoning":
                field = "content" if item.content else "summary"
                parts = item.content or item.summary or []
                self.builder.add_thought(self._text_of(parts, f"{param}.{field}", "assistant"))
            case "function_call":
                self._add_call(item, item.name, item.arguments, param)
            case "custom_tool_call":
                arguments = {CUSTOM_ARGUMENT: required(item.input, f"{param}.input")}
                self._add_call(item, item.name, arguments, param)
            case "tool_search_call":
                self._add_call(item, SEARCH, item.arguments, param)
            case "function_call_output" | "custom_tool_call_output":
                call_id = required(item.call_id, f"{param}.call_id")
                text = self._text_of(item.output, f"{param}.output", "tool")
                self.builder.add_result(call_id, text)
            case "tool_search_output":
                call_id = required(item.call_id, f"{param}.call_id")
                names = ", ".join(self._load_tools(item, param))
                text = f"These tools can now be called: {names}" if names else "No tool was found."
                self.builder.add_result(call_id, text)
            case "additional_tools":
                self._load_tools(item, param)
            case _:
                advice = (
                    "send messages, reasoning, and a function_call, custom_tool_call or "
                    "tool_search_call with its output"
                )
                raise unsupported(f"{param}.type", advice)

    def _add_call(self, item: InputItem, name: str | None, arguments: object, param: str) -> None:
        call_id = required(item.call_id, f"{param}.call_id")
        name = function_name(required(name, f"{param}.name"), item.namespace)
        if isinstance(arguments, dict):
            arguments = orjson.dumps(arguments).decode()
        self.builder.add_call(tool_call(call_id, name, arguments or "{}"))

    def _load_tools(self, item: InputItem, param: str) -> list[str]:
        return self._toolbox.load(required(item.tools, f"{param}.tools"), f"{param}.tools")

    def _text_of(self, parts: list[InputPart] | None, param: str, role: str) -> str:
        texts = []
        for index, part in enumerate(required(parts, param)):
            place = f"{param}[{index}]"
            if part.type in _TEXT_TYPES:
                texts.append(required(part.text, f"{place}.text"))
            elif part.type == "refusal":
                texts.append(required(part.refusal, f"{place}.refusal"))
            elif part.type == "encrypted_content":  # what our model wrote, and so plain text
                texts.append(required(part.encrypted_content, f"{place}.encrypted_content"))
            elif part.type == "input_image" and role != "assistant":
                images = self._validator.images
                texts.append(images.add(part.image_url, place, in_result=role == "tool"))
            elif role == "tool":
                texts.append(left_out_of_result(part.type))
            else:
                raise unsupported(f"{place}.type", "send text")
        return "\n".join(texts)
