"""Stop strings, found in text that arrives in pieces."""


class _Stop:
    """How much of one stop string the text so far ends with (Knuth-Morris-Pratt)."""

    __slots__ = ("_borders", "depth", "text")

    def __init__(self, text: str) -> None:
        self.text = text
        self.depth = 0
        # _borders[n] is the length of the longest proper prefix of text[:n] that is also its suffix.
        # It grows only as far as the output has matched, so a huge stop string costs nothing up front.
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


class StopMatcher:
    """Cuts text at the stop string that completes first; of those that end together, the longest."""

    __slots__ = ("_deepest", "_depth", "_include", "_initials", "_stops", "matched")

    def __init__(self, stops: list[str], *, include: bool) -> None:
        self.matched: str | None = None
        self._stops = [_Stop(stop) for stop in sorted(stops, key=len, reverse=True) if stop]
        self._initials = frozenset(stop.text[0] for stop in self._stops)
        self._include = include
        # The text so far ends with _deepest[:_depth]. Copying that on every push would be quadratic.
        self._deepest = ""
        self._depth = 0

    def push(self, text: str, *, armed: bool = True) -> str:
        """The text that is now safe to show. Unless `armed`, a match that completes here is ignored."""
        if self.matched is not None:
            return ""
        if not self._depth and self._initials.isdisjoint(text):
            return text
        deepest, held = self._deepest, self._depth
        end = self._scan(text, armed)
        if self._include:
            # The stop string itself is shown, so nothing has to wait.
            return text[:end]
        safe = held + end - (self._depth if self.matched is None else len(self.matched))
        return deepest[:safe] if safe <= held else deepest[:held] + text[: safe - held]

    def flush(self) -> str:
        """The text that was held back for a stop string that never came."""
        held = "" if self._include or self.matched is not None else self._deepest[: self._depth]
        self._depth = 0
        for stop in self._stops:
            stop.depth = 0
        return held

    def _scan(self, text: str, armed: bool) -> int:
        """How many characters were taken: all of them, or those up to the end of a match."""
        for taken, char in enumerate(text, 1):
            if not self._depth and char not in self._initials:
                continue
            self._depth = 0
            for stop in self._stops:
                if stop.advance(char) and armed:
                    self.matched = stop.text
                    return taken
                if stop.depth > self._depth:
                    self._deepest, self._depth = stop.text, stop.depth
        return len(text)
