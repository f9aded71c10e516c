"""Runs a model's chat template, with the template's own special tokens marked."""

import json
import re
import secrets
from contextlib import suppress
from typing import Any

from jinja2 import Template, TemplateError

from gateway.text.efforts import find_thinking_controls
from gateway.text.errors import TextError
from gateway.text.image_parts import ImageMarks
from gateway.text.sandbox import compile_template
from gateway.text.special_tokens import SpecialTokenGuard
from gateway.text.template_samples import (
    QUESTION,
    TOOL_NAME,
    Message,
    Variables,
    sample_call,
    take_samples,
)

# Appended to a message that is to be continued, to find where it ends in the rendered text. A
# template that trims content would have trimmed the message's real end, and trims this space.
CONTINUES_HERE = "TIDEGATE_CONTINUES_HERE "
# Put inside a tag in a caller's text, so that the template can't find the tag and cut the text
# there. It is removed from the rendered text. No filter changes digits.
TAG_BREAK = f"{secrets.randbelow(10**16):016}"

_RESERVED_VARIABLES = frozenset(
    {"messages", "tools", "chat_template", "add_generation_prompt", "continue_final_message"}
    | {f"{name}_token" for name in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")}
)
# A template's error may quote a whole message, so it is cut to this length.
_LONGEST_CAUSE = 500


class Overflow(Exception):
    """The rendered text passed the length that the caller allowed."""


class ChatTemplate:
    def __init__(
        self, source: str, special_tokens: dict[str, str], token_guard: SpecialTokenGuard
    ) -> None:
        self.token_guard = token_guard
        self._image_marks = ImageMarks(token_guard)
        self._special_tokens = {
            name: token_guard.add_marks(token) for name, token in special_tokens.items()
        }
        self.words = frozenset(re.findall(r"\w+", source))  # among them, its variables' names
        quoted_words = frozenset(re.findall(r"""["'](\w+)(?=["'])""", source))
        self.knows_developer = "developer" in quoted_words
        self._template: Template | TemplateError
        try:
            self._template = compile_template(source, token_guard.add_marks)
        except TemplateError as error:
            # A model with a broken template can still serve completions. So the error is kept,
            # and only chat requests report it.
            self._template = error
        self._needs_parts = False
        self._needs_text_arguments = False
        self._learn_types()
        self.samples = take_samples(self.sample)
        self.thinking = find_thinking_controls(self.sample, quoted_words)

    def variables(
        self, tools: list[dict[str, Any]] | None, add_generation_prompt: bool, given: Variables
    ) -> Variables:
        for name in given:
            if name in _RESERVED_VARIABLES or name in self._special_tokens:
                raise TextError(f"chat_template_kwargs can't set '{name}'.", "chat_template_kwargs")
        return {
            "documents": None,
            **given,
            **self._special_tokens,
            "tools": tools,
            "add_generation_prompt": add_generation_prompt,
        }

    def render(
        self, turns: list[Message], variables: Variables, *, continues: bool, max_chars: int | None
    ) -> str:
        """With `continues`, the text ends where the last turn has `CONTINUES_HERE`."""
        if self._needs_text_arguments:
            turns = [_with_text_arguments(turn) for turn in turns]

        def run(messages: list[Message]) -> str:
            return self._run({**variables, "messages": messages}, max_chars).replace(TAG_BREAK, "")

        placeholder = variables.get(self._image_marks.placeholder_variable)
        rendered = self._image_marks.render(turns, placeholder, run) if placeholder else run(turns)
        if not continues:
            return rendered
        text, found, rest = rendered.rpartition(CONTINUES_HERE.rstrip())
        if not found:
            raise cannot_continue("the model's chat template leaves it out")
        trims_content = not rest.startswith(" ")
        return text.rstrip() if trims_content else text

    def sample(
        self,
        turns: list[Message],
        tools: list[dict[str, Any]] | None,
        add_generation_prompt: bool,
        given: Variables,
        *,
        continues: bool = False,
    ) -> str:
        """The text without marks, or "" if the template refuses."""
        with suppress(TextError):
            variables = self.variables(tools, add_generation_prompt, given)
            text = self.render(turns, variables, continues=continues, max_chars=None)
            return self.token_guard.remove_marks(text)
        return ""

    def _learn_types(self) -> None:
        """Each unusual type is used only if the template shows nothing of the usual one."""

        def shows_question() -> bool:
            return QUESTION["content"] in self.sample([QUESTION], None, True, {})

        def shows_call() -> bool:
            return TOOL_NAME in sample_call(self.sample)

        # Some multimodal models' templates read only lists of parts.
        if not shows_question():
            self._needs_parts = True
            self._needs_parts = shows_question()
        # Some templates add a call's arguments to a string.
        if not shows_call():
            self._needs_text_arguments = True
            self._needs_text_arguments = shows_call()

    def _run(self, variables: Variables, max_chars: int | None) -> str:
        if isinstance(self._template, TemplateError):
            raise TextError(f"The model's chat template is not valid Jinja: {self._template}")
        if self._needs_parts:
            variables = variables | {"messages": list(map(_in_parts, variables["messages"]))}
        pieces = []
        length = 0
        try:
            for piece in self._template.generate(variables):
                pieces.append(piece)
                length += len(piece)
                if max_chars is not None and length > max_chars:
                    raise Overflow
        except Overflow:
            raise
        except Exception as error:  # a template is a program, and can raise anything
            cause = self.token_guard.remove_marks(str(error))[:_LONGEST_CAUSE]
            # The cause may quote half of a surrogate pair, which no reply could carry.
            cause = cause.encode(errors="replace").decode()
            message = f"The model's chat template refused the conversation: {cause}"
            raise TextError(message) from error
        return "".join(pieces)


def cannot_continue(reason: str) -> TextError:
    return TextError(f"The final message can't be continued: {reason}.", "continue_final_message")


def _in_parts(turn: Message) -> Message:
    if not isinstance(turn.get("content"), str):
        return turn
    return turn | {"content": [{"type": "text", "text": turn["content"]}]}


def _with_text_arguments(turn: Message) -> Message:
    if "tool_calls" not in turn:
        return turn
    calls = []
    for call in turn["tool_calls"]:
        arguments = call["function"]["arguments"]
        if not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False)
        calls.append(call | {"function": call["function"] | {"arguments": arguments}})
    return turn | {"tool_calls": calls}
