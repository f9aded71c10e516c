"""Which worker gets a request: the one with the least to do, counting the prompt that it lacks.

Each link remembers the prefixes that its worker has been sent, by any gateway. That is a guess at
the worker's prefix cache, and a wrong guess costs only a prefill.
"""

import heapq
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from typing import Protocol, TypeVar

from gateway.valid_request import Prefix

_REMEMBERED_PREFIXES = 1 << 16
# A choice that a worker holds weighs as much as this many prompt tokens to compute.
_TOKENS_PER_CHOICE = 6
# No prefix is worth a worker that holds more than twice the least, plus this.
_LOAD_SLACK = 16
_POPULAR_USES = 16


class PrefixAffinity:
    def __init__(self) -> None:
        self._uses: OrderedDict[int, int] = OrderedDict()  # by hash, the least recent first

    def add(self, hashes: Iterable[int]) -> None:
        for hash in hashes:
            self._uses[hash] = self._uses.get(hash, 0) + 1
            self._uses.move_to_end(hash)
        while len(self._uses) > _REMEMBERED_PREFIXES:
            self._uses.popitem(last=False)

    def tokens_saved(self, prefixes: list[Prefix]) -> float:
        """How much of a prompt the worker has.

        One system prompt could draw every request to one worker and leave the others idle. So a
        much-used prefix counts for less: a copy on another worker would soon pay for itself.
        """
        saved = 0.0
        counted = 0
        for prefix in prefixes:
            uses = self._uses.get(prefix.hash)
            if not uses:
                break
            saved += (prefix.length - counted) * min(1, _POPULAR_USES / uses)
            counted = prefix.length
        return saved

    def clear(self) -> None:
        self._uses.clear()


class Candidate(Protocol):
    affinity: PrefixAffinity
    room: int | None  # choices that could start at once, once its worker has said
    last_chosen: int  # grows with time; of equal workers, the one unused for longest is taken

    @property
    def load(self) -> int: ...


T = TypeVar("T", bound=Candidate)


def choose(workers: Sequence[T], prefixes: list[Prefix]) -> T:
    if len(workers) == 1:
        return workers[0]

    def cost(worker: T) -> tuple[float, int]:
        work = worker.load * _TOKENS_PER_CHOICE - worker.affinity.tokens_saved(prefixes)
        return work, worker.last_chosen

    return min(not_too_busy(workers), key=cost)


def not_too_busy(workers: Sequence[T]) -> list[T]:
    """Those that a request may go to for the sake of a prefix."""
    if all(worker.room is not None for worker in workers):
        # No prefix is worth a wait while a slot is free.
        workers = [worker for worker in workers if (worker.room or 0) > 0] or workers
    bound = 2 * min((worker.load for worker in workers), default=0) + _LOAD_SLACK
    return [worker for worker in workers if worker.load <= bound]


def spread(workers: Sequence[T], prompts: int, choices_per_prompt: int) -> dict[T, int]:
    """How many of a list's prompts each worker gets, if any, so that their loads even out."""
    loads = [(worker.load, worker.last_chosen, index) for index, worker in enumerate(workers)]
    heapq.heapify(loads)
    counts: dict[T, int] = {}
    for _ in range(prompts):
        load, last_chosen, index = loads[0]
        heapq.heapreplace(loads, (load + choices_per_prompt, last_chosen, index))
        counts[workers[index]] = counts.get(workers[index], 0) + 1
    return counts
