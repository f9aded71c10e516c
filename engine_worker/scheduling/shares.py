"""Whose sequence starts next, when several callers wait.

Each caller has a count of the tokens computed for it, divided by its weight, and the caller with
the lowest count goes next. Running sequences are never stopped for fairness. So a waiting caller
falls behind its share by no more than a few batches' worth of tokens.

A caller that runs as many sequences as its `max_running` allows doesn't count as waiting.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

from engine_worker.scheduling.sequence import Sequence
from tidegate.protocol.commands import Caller

_UNLIMITED = 2**62


@dataclass(slots=True, eq=False)
class Share:
    weight: float
    used: float = 0.0  # tokens, divided by the weight
    queued: int = 0  # its sequences that are held or waiting
    waiting: list[Sequence] = field(default_factory=list)  # sorted by `Sequence.order`
    running: int = 0
    max_running: int | None = None

    @property
    def allowance(self) -> int:
        """How many more of its sequences may start, given the slots."""
        return _UNLIMITED if self.max_running is None else max(0, self.max_running - self.running)

    def waits_with(self, priority: int) -> bool:
        """Whether a sequence of this priority or a more urgent one waits for nothing but a slot."""
        return bool(self.waiting and self.allowance) and self.waiting[0].priority <= priority


class Shares:
    def __init__(self) -> None:
        self.by_caller: dict[str, Share] = {}

    def of(self, caller: Caller) -> Share:
        share = self.by_caller.get(caller.name)
        if not share:
            share = self.by_caller[caller.name] = Share(caller.weight)
        share.weight = caller.weight  # the keys file may have changed
        share.max_running = caller.max_running
        return share

    @property
    def any_may_start(self) -> bool:
        return any(share.waiting and share.allowance for share in self.by_caller.values())

    @property
    def held_back(self) -> int:
        """Queued sequences that no free slot would start, since their callers have limits."""
        return sum(max(0, share.queued - share.allowance) for share in self.by_caller.values())

    def note_stopped(self, share: Share) -> None:
        """One of its sequences has left the batch. It has saved up nothing while at its limit."""
        if share.waiting and share.running == share.max_running:
            self.begin_waiting(share, share.waiting[0].priority)
        share.running -= 1

    def begin_waiting(self, share: Share, priority: int) -> None:
        """A caller saves up nothing while it has no queue, and owes nothing for an idle worker.

        A queue of a less urgent priority counts as none, since its caller's count stands still.
        """
        shares = self.by_caller.values()
        others = [other.used for other in shares if other.waits_with(priority)]
        level = min(others) if others else max(other.used for other in shares)
        share.used = max(share.used, level)

    def charge(self, sequence: Sequence, tokens: int) -> None:
        share = self.by_caller[sequence.caller.name]
        share.used += tokens / share.weight

    def next_to_start(self, passed: Mapping[str, int] | None = None) -> Sequence | None:
        """`passed` says how many of each caller's to leave out."""
        firsts = []
        for name, share in self.by_caller.items():
            index = passed.get(name, 0) if passed else 0
            if index < len(share.waiting) and share.allowance:
                firsts.append(share.waiting[index])
        return min(firsts, key=self.claim, default=None)

    def claim(self, sequence: Sequence) -> tuple[int, float, tuple[int, int, int]]:
        """The lowest starts first, and the highest is preempted first."""
        return sequence.priority, self.by_caller[sequence.caller.name].used, sequence.order

    def fraction_of_queue(self, caller: Caller) -> float:
        """Of the worker's queue, the fraction that is this caller's by right."""
        others = [
            share.weight
            for name, share in self.by_caller.items()
            if share.queued and name != caller.name
        ]
        return caller.weight / (caller.weight + sum(others))
