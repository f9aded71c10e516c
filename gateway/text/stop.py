"""Stop strings, found in text that arrives in pieces."""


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


class StopMatcher:
    """Cuts text at the stop string that completes first, or the longest of several that tie."""

    __slots__ = ("_deepest", "_depth", "_include", "_initials", "_stops", "matched")

    def __init__(self, stops: list[str], *, include: bool) -> None:
        self.matched: str | None = None
        self._stops = [_Stop(stop) for stop in sorted(stops, key=len, reverse=True) if stop]
        self._initials = frozenset(stop.text[0] for stop in self._stops)
        self._include = include
        # The text so far ends with _deepest[:_depth], the longest start of any stop string. Copying
        # that text on every push would be quadratic, so only its source and length are kept.
        self._deepest = ""
        self._depth = 0

    def push(self, text: str, *, armed: bool = True) -> str:
        """The text that is now safe to show. Unless `armed`, a match that ends here is ignored."""
        if self.matched is not None:
            return ""
        if not self._depth and self._initials.isdisjoint(text):
            return text
        held_from = self._deepest
        held = self._depth
        end = self._scan(text, armed)
        if self._include:
            # The stop string itself is shown, so nothing has to wait.
            return text[:end]
        # What has not been shown is the held text and then text[:end]. Its tail is a stop string,
        # or the start of one, and the rest is safe.
        tail = self._depth if self.matched is None else len(self.matched)
        safe = held + end - tail
        if safe <= held:
            return held_from[:safe]
        return held_from[:held] + text[: safe - held]

    def flush(self) -> str:
        """The text that was held back for a stop string that never came."""
        held = ""
        if not self._include and self.matched is None:
            held = self._deepest[: self._depth]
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
                    self._deepest = stop.text
                    self._depth = stop.depth
        return len(text)
