"""Images in a chat template.

In a turn's text an image is a mark, so whatever joins or moves the text takes the image along. Only
the template is given lists of parts. The marks then take the places of its placeholders.
"""

import re
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any, Protocol

from gateway.text.errors import TextError
from gateway.text.special_tokens import SpecialTokenGuard

Message = dict[str, Any]
Render = Callable[[list[Message]], str]  # raises TextError

# Whose images go in as parts, in the order tried. Many templates show only a user's.
_ROLES_TO_TRY = (("system", "developer", "user", "tool"), ("user",))
_IMAGE = {"type": "image"}
_QUESTION = {"type": "text", "text": "sample_question"}


class MarkedImages(Protocol):
    """The images whose marks are in a conversation."""

    @property
    def placeholder(self) -> str: ...

    def show(self, number: int) -> str:
        """The processor's text for an image. It is called in the order of the prompt."""


class ImageMarks:
    def __init__(self, token_guard: SpecialTokenGuard) -> None:
        self._guard = token_guard
        # Among a template's variables if the turns have marks. No caller can set it.
        self.placeholder_variable = f"{token_guard.mark}placeholder"
        # The guard's secret begins each mark, so no caller's text can spell one.
        self._mark = re.compile(rf"{token_guard.mark}image(\d+)x")
        # Dialects put a line break between a turn's parts, and templates put none beside an image.
        self._separator = re.compile(rf"\n?({token_guard.mark}image\d+x)\n?")

    def mark(self, number: int) -> str:
        return f"{self._guard.mark}image{number}x"

    def replace(self, text: str, text_of: Callable[[int], str]) -> str:
        return self._mark.sub(lambda match: text_of(int(match[1])), text)

    def render(self, messages: list[Message], placeholder: str, render: Render) -> str:
        """The rendered text, with each image's mark where its placeholder belongs."""
        split = [self._separator.split(message.get("content") or "") for message in messages]
        if all(len(pieces) == 1 for pieces in split):
            return render(messages)
        placeholder = self._guard.add_marks(placeholder)
        frame = self._frame(placeholder, render)
        for roles in _ROLES_TO_TRY:
            in_parts, marks = _with_images(messages, split, frame, roles)
            with suppress(TextError):
                first, *rest = render(in_parts).split(placeholder)
                if len(rest) == len(marks):
                    return first + "".join(map(str.__add__, marks, rest))
        return render(_with_images(messages, split, frame, roles=())[0])

    def _frame(self, placeholder: str, render: Render) -> tuple[str, str]:
        """The special tokens that the template writes before and after a placeholder."""
        try:
            with_image = render([{"role": "user", "content": [_IMAGE, _QUESTION]}])
            without = render([{"role": "user", "content": [_QUESTION]}])
        except TextError:
            return "", ""
        _, usual = self._guard.drop_stray_marks(without)
        _, tokens = self._guard.drop_stray_marks(with_image)
        added = "".join(self._guard.mark + token for token in tokens if token not in usual)
        before, found, after = added.partition(placeholder)
        return (before, after) if found and added in with_image else ("", "")


def _with_images(
    messages: list[Message], split: list[list[str]], frame: tuple[str, str], roles: Collection[str]
) -> tuple[list[Message], list[str]]:
    """Also returns the marks that have become parts. The others stay in the text, in their frame.

    `split` has each message's texts, with a mark between every two.
    """
    before, after = frame
    shown = []
    marks = []
    for message, pieces in zip(messages, split, strict=True):
        first, *rest = pieces
        marks_and_texts = list(zip(rest[::2], rest[1::2], strict=True))
        if not rest:
            shown.append(message)
        elif message["role"] in roles:
            parts = _text_part(first)
            for mark, text in marks_and_texts:
                marks.append(mark)
                parts += [_IMAGE, *_text_part(text)]
            shown.append(message | {"content": parts})
        else:
            framed = (before + mark + after + text for mark, text in marks_and_texts)
            shown.append(message | {"content": first + "".join(framed)})
    return shown, marks


def _text_part(text: str) -> list[dict[str, str]]:
    return [{"type": "text", "text": text}] if text else []
