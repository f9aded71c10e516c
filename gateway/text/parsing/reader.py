"""Reads text that arrives in pieces, for a parser written as straight-line code.

Each method is a generator that yields when it needs more text, and is called with `yield from`.
What a parser sees therefore never depends on where the text was split.
"""

import re
from collections.abc import Generator
from typing import TypeVar

from gateway.text.parsing.scanners import SPACE, Brackets, Scanner, Sink, UntilTag

T = TypeVar("T")
Reading = Generator[None, None, T]

_SPACE = re.compile(f"[{SPACE}]*")
# A scanner copies the text after its run. Given all of a long text, many short runs would take
# quadratic time.
_LONGEST_PIECE = 256


class Reader:
    def __init__(self) -> None:
        self.ended = False
        self.cut_off = False  # whether something other than the model ended the text
        # While a scanner waits for more, new text goes straight to it, and not to `feed`.
        self.scanner: Scanner | None = None
        self._text = ""
        self._position = 0
        self._taken: list[str] = []

    def feed(self, text: str) -> None:
        # What is left unread is at most the start of a word that `sees` is waiting on.
        self._text = self._text[self._position :] + text
        self._position = 0

    @property
    def unread(self) -> int:
        return len(self._text) - self._position

    def taken(self) -> str:
        """Everything read since the last call, but for runs, so that a parser can give it back."""
        text = "".join(self._taken)
        self._taken.clear()
        return text

    def remember(self, text: str) -> None:
        """A sink for a run that `taken` should include."""
        self._taken.append(text)

    def rewind(self) -> None:
        """Make what `taken` would give unread again."""
        self._text = self.taken() + self._text[self._position :]
        self._position = 0

    def peek(self, count: int = 1) -> Reading[str]:
        """The next characters, or fewer at the end."""
        while self._position + count > len(self._text) and not self.ended:
            yield
        return self._text[self._position : self._position + count]

    def sees(self, word: str) -> Reading[bool]:
        """Whether `word` comes next. It is left unread."""
        while True:
            ahead = self._text[self._position : self._position + len(word)]
            if ahead == word:
                return True
            if self.ended or not word.startswith(ahead):
                return False
            yield

    def accept(self, word: str) -> Reading[bool]:
        """Read `word` if it comes next, and say whether it did."""
        found = yield from self.sees(word)
        if found:
            self.take(len(word))
        return found

    def accept_after_space(self, word: str) -> Reading[bool]:
        if word:
            yield from self.skip_space()
        return (yield from self.accept(word))

    def accept_closing(self, word: str) -> Reading[bool]:
        """Read `word` if it comes after any space, or as much of it as there is before the end."""
        if (yield from self.accept_after_space(word)):
            return True
        is_cut = self.ended and word.startswith(self._text[self._position :])
        if is_cut:
            self.take(len(word))
        return is_cut

    def take(self, count: int) -> str:
        text = self._text[self._position : self._position + count]
        self._position += len(text)
        self._taken.append(text)
        return text

    def take_rest(self) -> str:
        """All the text that has arrived."""
        return self.take(len(self._text))

    def take_while(self, characters: re.Pattern[str]) -> Reading[str]:
        """Read for as long as a pattern of the form `[...]*` matches."""
        first_piece = len(self._taken)
        while True:
            match = characters.match(self._text, self._position)
            assert match
            self._taken.append(match[0])
            self._position = match.end()
            if self._position < len(self._text) or self.ended:
                return "".join(self._taken[first_piece:])
            yield

    def skip_space(self) -> Reading[str]:
        return self.take_while(_SPACE)

    def run(self, scanner: Scanner) -> Reading[None]:
        while self._position < len(self._text):
            piece = self._text[self._position : self._position + _LONGEST_PIECE]
            self._position += len(piece)
            rest = scanner.scan(piece)
            if rest is not None:
                self._position -= len(rest)
                return
        self.scanner = scanner
        while self.scanner and not self.ended:
            yield
        if self.scanner:
            self.scanner = None
            scanner.end()

    def until(self, tags: tuple[str, ...], sink: Sink, *, trims: bool = False) -> Reading[str]:
        """Read up to one of the tags. Returns that tag, or "" at the end."""
        scanner = UntilTag(tags, sink, trims=trims)
        yield from self.run(scanner)
        return scanner.found

    def brackets(self, sink: Sink, depth: int = 0) -> Reading[bool]:
        """Read JSON until its brackets balance, and say whether they did."""
        scanner = Brackets(sink, depth)
        yield from self.run(scanner)
        return scanner.closed
