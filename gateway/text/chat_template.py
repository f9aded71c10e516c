"""From a conversation to the text of its prompt, with the template's own special tokens marked."""

import json
import re
from contextlib import suppress
from typing import Any, Literal

from jinja2 import Template, TemplateError

from gateway.text.errors import TextError
from gateway.text.sandbox import compile_template
from gateway.text.special_tokens import SpecialTokenGuard

Message = dict[str, Any]
ToolFormat = Literal["hermes", "llama3"]

_RESERVED_VARIABLES = frozenset(
    {"messages", "tools", "chat_template", "add_generation_prompt", "continue_final_message"}
    | {f"{name}_token" for name in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")}
)
# Appended to a message that is to be continued, to find where it ends in the rendered text.
_END_OF_MESSAGE = "TIDEGATE_CONTINUES_HERE"
# A template's error may quote a whole message.
_LONGEST_CAUSE = 500


class Overflow(Exception):
    """The rendered text passed the length that the caller allowed."""


class ChatTemplate:
    def __init__(
        self, source: str, special_tokens: dict[str, str], marks: SpecialTokenGuard
    ) -> None:
        self._marks = marks
        self._special_tokens = {name: marks.add(token) for name, token in special_tokens.items()}
        self._knows_developer = re.search(r"""["']developer["']""", source) is not None
        self._template: Template | TemplateError
        try:
            self._template = compile_template(source, marks.add)
        except TemplateError as error:
            # Only chat requests need the template, so they are the ones to report it.
            self._template = error

    def render(
        self,
        messages: list[Message],
        *,
        tools: list[dict[str, Any]] | None,
        add_generation_prompt: bool,
        continue_final_message: bool,
        template_kwargs: dict[str, Any],
        max_chars: int | None,
    ) -> str:
        for name in template_kwargs:
            if name in _RESERVED_VARIABLES or name in self._special_tokens:
                raise TextError(f"chat_template_kwargs can't set '{name}'.", "chat_template_kwargs")
        if not messages:
            raise TextError("A conversation needs at least one message.")
        variables = {
            "documents": None,
            **template_kwargs,
            **self._special_tokens,
            "tools": tools,
            "add_generation_prompt": add_generation_prompt,
        }
        turns = [self._turn(message) for message in messages]
        if not continue_final_message:
            return self._render_turns(turns, variables, max_chars)
        if add_generation_prompt:
            raise _cannot_continue("add_generation_prompt must be false")
        if "content" not in turns[-1]:
            raise _cannot_continue("it has no content")
        # The space shows whether the template trims content, and so would have trimmed the real end.
        turns[-1]["content"] += _END_OF_MESSAGE + " "
        text, found, rest = self._render_turns(turns, variables, max_chars).rpartition(
            _END_OF_MESSAGE
        )
        if not found:
            raise _cannot_continue("the model's chat template leaves it out")
        return text if rest.startswith(" ") else text.rstrip()

    def tool_support(self) -> tuple[bool, ToolFormat | None]:
        """Whether tool definitions are shown, and the call syntax taught, seen by rendering samples."""
        parameters = {
            "type": "object",
            "properties": {"x": {"type": "string", "description": "An x."}},
        }
        function = {"name": "sample_tool", "description": "A tool.", "parameters": parameters}
        call = {
            "id": "a1b2c3d4e",
            "type": "function",
            "function": {"name": "other", "arguments": "{}"},
        }
        question: Message = {"role": "user", "content": "Hello"}
        answer: Message = {"role": "assistant", "tool_calls": [call]}
        text = ""
        for messages in ([question], [question, answer]):
            with suppress(TextError):
                text += self.render(
                    messages,
                    tools=[{"type": "function", "function": function}],
                    add_generation_prompt=False,
                    continue_final_message=False,
                    template_kwargs={},
                    max_chars=None,
                )
        shown = "sample_tool" in text
        if re.search(r"<tool_call>\s*\{", text):
            return shown, "hermes"
        if re.search(r'\{"name":[^,]*,\s*"parameters":', text):
            return shown, "llama3"
        return shown, None

    def _turn(self, message: Message) -> Message:
        # Templates test whether a key is there, so one without a value must not be.
        turn = {key: value for key, value in message.items() if value is not None}
        if turn["role"] == "developer" and not self._knows_developer:
            turn["role"] = "system"
        if "reasoning_content" in turn:
            turn.setdefault("thinking", turn["reasoning_content"])
        if turn.get("tool_calls"):
            turn["tool_calls"] = [_with_parsed_arguments(call) for call in turn["tool_calls"]]
        else:
            turn.pop("tool_calls", None)
        return turn

    def _render_turns(
        self, turns: list[Message], variables: dict[str, Any], max_chars: int | None
    ) -> str:
        if any("content" not in turn for turn in turns):
            # Some templates expect a turn of tool calls to lack content; others fail without a string.
            with suppress(TextError):
                return self._run({**variables, "messages": turns}, max_chars)
            turns = [{"content": "", **turn} for turn in turns]
        return self._run({**variables, "messages": turns}, max_chars)

    def _run(self, variables: dict[str, Any], max_chars: int | None) -> str:
        if isinstance(self._template, TemplateError):
            raise TextError(f"The model's chat template is not valid Jinja: {self._template}")
        parts, length = [], 0
        try:
            for part in self._template.generate(variables):
                parts.append(part)
                length += len(part)
                if max_chars is not None and length > max_chars:
                    raise Overflow
        except Overflow:
            raise
        except Exception as error:  # a template is a program, and can raise anything
            cause = (
                self._marks.remove(str(error))[:_LONGEST_CAUSE].encode(errors="replace").decode()
            )
            raise TextError(
                f"The model's chat template refused the conversation: {cause}"
            ) from error
        return "".join(parts)


def _cannot_continue(reason: str) -> TextError:
    return TextError(f"The final message can't be continued: {reason}.", "continue_final_message")


def _with_parsed_arguments(call: dict[str, Any]) -> dict[str, Any]:
    arguments = call["function"].get("arguments") or "{}"
    if isinstance(arguments, str):
        # A model can write arguments that are not JSON, and clients send its calls back as they came.
        with suppress(ValueError, RecursionError):
            arguments = json.loads(arguments)
    return {**call, "function": {**call["function"], "arguments": arguments}}
