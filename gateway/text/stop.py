"""Stop strings, found in text that arrives in pieces."""

from collections.abc import Iterable, Sized
from dataclasses import dataclass

_FIRST_MARK = 0xD800
_MARKS = 0x800


class _Stop:
    """How much of one stop string the text so far ends with (Knuth-Morris-Pratt)."""

    __slots__ = ("_borders", "depth", "text")

    def __init__(self, text: str) -> None:
        self.text = text
        self.depth = 0
        # _borders[n] is the length of the longest proper prefix of text[:n] that is also its
        # suffix. Building it all now would make a huge stop string costly, so it grows only as far
        # as the output has matched.
        self._borders = [0, 0]

    def advance(self, char: str) -> bool:
        """Take one character, and say whether it completes the stop string."""
        depth = self._extend(self.depth, char)
        if depth == len(self._borders):
            self._borders.append(self._extend(self._borders[-1], char))
        complete = depth == len(self.text)
        self.depth = self._borders[depth] if complete else depth
        return complete

    def _extend(self, depth: int, char: str) -> int:
        while depth and self.text[depth] != char:
            depth = self._borders[depth]
        return depth + 1 if self.text[depth] == char else 0


@dataclass(frozen=True, slots=True)
class HiddenStops:
    """The hidden tokens that stop strings name, such as `<|im_start|>`.

    Such a token has no text to match. So a mark stands for it in the output and in the stop
    strings: half of a surrogate pair, which no real text has.
    """

    marks: dict[int, str]  # by token
    texts: dict[int, str]  # by the mark's code point, for `str.translate`
    stops: list[str]  # with marks


def find_hidden_stops(stops: Iterable[str], hidden: dict[str, int]) -> HiddenStops | None:
    """`hidden` has each hidden token's id by its text."""
    marks: dict[int, str] = {}
    texts: dict[int, str] = {}
    marked_stops = []
    for stop in stops:
        marked = stop
        for text in sorted((text for text in hidden if text in stop), key=len, reverse=True):
            mark = marks.setdefault(hidden[text], chr(_FIRST_MARK + len(marks) % _MARKS))
            texts[ord(mark)] = text
            marked = marked.replace(text, mark)
        if marked != stop:
            marked_stops.append(marked)
    return HiddenStops(marks, texts, marked_stops) if marks else None


class StopStrings:
    """Cuts text at the stop string that completes first, or the longest of several that tie."""

    def __init__(
        self,
        stops: list[str],
        hidden: HiddenStops | None,
        tokens: Sized,
        *,
        include: bool,
        min_tokens: int,
    ) -> None:
        """`tokens` are the choice's, and grow as it does. They are only counted."""
        self.matched: str | None = None
        self.marks = hidden.marks if hidden else {}
        self._hidden_texts = hidden.texts if hidden else {}
        self._no_marks = dict.fromkeys(self._hidden_texts)
        stops = stops + hidden.stops if hidden else stops
        self._stops = [_Stop(stop) for stop in sorted(stops, key=len, reverse=True) if stop]
        self._initials = frozenset(stop.text[0] for stop in self._stops)
        self._includes_stop = include
        self._tokens = tokens
        self._min_tokens = min_tokens
        # The text so far ends with _deepest[:_depth], the longest start of any stop string. Copying
        # that text on every push would be quadratic, so only its source and length are kept.
        self._deepest = ""
        self._depth = 0

    def push(self, text: str) -> str:
        """The text that is now safe to show."""
        if self.matched is not None:
            return ""
        if self._depth or not self._initials.isdisjoint(text):
            text = self._cut(text)
        return self.without_marks(text)

    def flush(self) -> str:
        """The text that was held back for a stop string that never came."""
        held = ""
        if not self._includes_stop and self.matched is None:
            held = self._deepest[: self._depth]
        self._depth = 0
        for stop in self._stops:
            stop.depth = 0
        return self.without_marks(held)

    def without_marks(self, text: str) -> str:
        return text.translate(self._no_marks) if self._no_marks else text

    def _cut(self, text: str) -> str:
        held_from = self._deepest
        held = self._depth
        end, stop = self._scan(text)
        if stop:
            self.matched = stop.translate(self._hidden_texts)
        if self._includes_stop:
            # The stop string itself is shown, so nothing has to wait.
            return text[:end].translate(self._hidden_texts) if stop else text
        # What has not been shown is the held text and then text[:end]. Its tail is a stop string,
        # or the start of one, and the rest is safe.
        tail = len(stop) if stop else self._depth
        safe = held + end - tail
        if safe <= held:
            return held_from[:safe]
        return held_from[:held] + text[: safe - held]

    def _scan(self, text: str) -> tuple[int, str | None]:
        """How many characters were taken, and the stop string that they complete, if any."""
        armed = len(self._tokens) > self._min_tokens
        for taken, char in enumerate(text, 1):
            if not self._depth and char not in self._initials:
                continue
            self._depth = 0
            for stop in self._stops:
                if stop.advance(char) and armed:
                    return taken, stop.text
                if stop.depth > self._depth:
                    self._deepest = stop.text
                    self._depth = stop.depth
        return len(text), None
