"""Reads text that arrives in pieces, for a parser written as straight-line code.

Each method is a generator that yields when it needs more text, and is called with `yield from`.
What a parser sees therefore never depends on where the text was split.
"""

import re
from collections.abc import Callable, Generator
from typing import TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]
Sink = Callable[[str], None]

_SPACE = re.compile(r"[ \t\r\n]*")
_STRING_BODY = re.compile(r'[^"\\]*')
# A model may forget an object's last brace and go on to the closing tag. JSON has no '<' outside
# its strings, so reading stops there too.
_BETWEEN_BRACKETS = re.compile(r'[^"{}\[\]<]*')


class Reader:
    def __init__(self) -> None:
        self._text = ""
        self._position = 0
        self._ended = False
        self._taken: list[str] = []

    def feed(self, text: str) -> None:
        # What is left unread is at most the start of a word that `sees` is waiting on.
        self._text = self._text[self._position :] + text
        self._position = 0

    def end(self) -> None:
        self._ended = True

    def taken(self) -> str:
        """Everything read since the last call, so that a parser can give it back."""
        text = "".join(self._taken)
        self._taken.clear()
        return text

    def peek(self) -> Reading[str]:
        """The next character, or "" at the end."""
        while self._position == len(self._text) and not self._ended:
            yield
        return self._text[self._position : self._position + 1]

    def sees(self, word: str) -> Reading[bool]:
        """Whether `word` comes next. It is left unread."""
        while True:
            ahead = self._text[self._position : self._position + len(word)]
            if ahead == word:
                return True
            if self._ended or not word.startswith(ahead):
                return False
            yield

    def accept(self, word: str) -> Reading[bool]:
        """Read `word` if it comes next, and say whether it did."""
        found = yield from self.sees(word)
        if found:
            self.take(len(word))
        return found

    def accept_cut_off(self, word: str) -> Reading[None]:
        """Read `word` if it comes next, or as much of it as there is before the end."""
        if (yield from self.accept(word)):
            return
        if self._ended and word.startswith(self._text[self._position :]):
            self.take(len(word))

    def take(self, count: int) -> str:
        text = self._text[self._position : self._position + count]
        self._position += len(text)
        self._taken.append(text)
        return text

    def take_available(self, pattern: re.Pattern[str]) -> str:
        """Read what `pattern` matches of the text that has arrived."""
        match = pattern.match(self._text, self._position)
        return self.take(match.end() - self._position) if match else ""

    def take_while(self, characters: re.Pattern[str], sink: Sink | None = None) -> Reading[None]:
        """Read for as long as a pattern of the form `[...]*` matches."""
        while True:
            text = self.take_available(characters)
            if text and sink:
                sink(text)
            if self._position < len(self._text) or self._ended:
                return
            yield

    def skip_space(self) -> Reading[None]:
        return self.take_while(_SPACE)

    def string(self, sink: Sink) -> Reading[bool]:
        """Read the JSON string whose opening quote is next, and say whether it was closed."""
        sink(self.take(1))
        while True:
            yield from self.take_while(_STRING_BODY, sink)
            char = self.take(1)
            sink(char)
            if char != "\\":
                return char == '"'
            yield from self.peek()
            sink(self.take(1))

    def brackets(self, sink: Sink, depth: int = 0) -> Reading[bool]:
        """Read JSON until its brackets balance, and say whether they did. It isn't validated."""
        while True:
            yield from self.take_while(_BETWEEN_BRACKETS, sink)
            char = yield from self.peek()
            if char in ("", "<"):
                return False
            if char == '"':
                yield from self.string(sink)
                continue
            sink(self.take(1))
            depth += 1 if char in "{[" else -1
            if depth == 0:
                return True
