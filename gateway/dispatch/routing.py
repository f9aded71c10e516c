"""Which worker gets a request: the one with the least to do, counting the prompt that it lacks.

A prompt is known by its marks, which are hashes of ever longer prefixes. Each link remembers the marks
that its worker has been sent, by any gateway. That is a guess at the worker's prefix cache, and a wrong
guess costs only a prefill.
"""

from array import array
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from typing import Protocol, TypeVar

import xxhash

_STRIDE = 16
_REMEMBERED_MARKS = 1 << 16
# A choice that a worker holds weighs as much as this many prompt tokens to compute.
_TOKENS_PER_CHOICE = 6
# No prefix is worth a worker that holds more than twice the least, plus this.
_LOAD_SLACK = 16
_POPULAR_USES = 16


def marks_of(prompt: list[int], cache_salt: str) -> list[tuple[int, int]]:
    """(length, hash) pairs. The lengths grow by an eighth each, so a long prompt has few."""
    digest, marks = xxhash.xxh3_64(cache_salt.encode()), []
    start, end = 0, _STRIDE
    while end <= len(prompt):
        digest.update(array("i", prompt[start:end]).tobytes())
        marks.append((end, digest.intdigest()))
        start, end = end, end + max(1, end // (8 * _STRIDE)) * _STRIDE
    return marks


class PrefixAffinity:
    def __init__(self) -> None:
        self._marks: OrderedDict[int, int] = OrderedDict()  # how often each was sent

    def add(self, marks: Iterable[int]) -> None:
        for mark in marks:
            self._marks[mark] = self._marks.get(mark, 0) + 1
            self._marks.move_to_end(mark)
        while len(self._marks) > _REMEMBERED_MARKS:
            self._marks.popitem(last=False)

    def worth(self, marks: list[tuple[int, int]]) -> float:
        """The prompt tokens that the worker has. A much-used prefix counts for less, since a copy on
        another worker would pay for itself: otherwise one system prompt could keep workers idle."""
        worth, start = 0.0, 0
        for end, mark in marks:
            if not (uses := self._marks.get(mark)):
                break
            worth += (end - start) * min(1, _POPULAR_USES / uses)
            start = end
        return worth

    def clear(self) -> None:
        self._marks.clear()


class Target(Protocol):
    warmth: PrefixAffinity
    last_chosen: int

    @property
    def load(self) -> int: ...


T = TypeVar("T", bound=Target)


def choose(targets: Sequence[T], marks: list[tuple[int, int]]) -> T:
    bound = 2 * min(target.load for target in targets) + _LOAD_SLACK

    def cost(target: T) -> tuple[float, int]:
        return target.load * _TOKENS_PER_CHOICE - target.warmth.worth(marks), target.last_chosen

    return min((target for target in targets if target.load <= bound), key=cost)
