"""The queue of a model that embeds or classifies, where each sequence takes one step.

A batch is padded to its longest input. The sequence whose turn it is always starts, so none
starves. Those behind it join in their order, if they add little padding.

Without keys, an indexing job and the queries of a search are all one caller's. So every other step
is the turn of a caller's smallest request, and not of its oldest.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from operator import attrgetter

from engine_worker.scheduling.queue import Output, SequenceQueue
from engine_worker.scheduling.sequence import Sequence
from engine_worker.scheduling.step import Result

# How far into each caller's queue a batch looks for inputs of its length.
_LOOK_AHEAD = 1024
_PADDING_PER_TOKEN = 0.05
_PRIORITIES = attrgetter("priority", "own_priority")


@dataclass(frozen=True, slots=True)
class BatchLimits:
    tokens: int  # with the padding. An input that is longer has a step to itself.
    free_padding: int  # so many tokens cost about as much as one more step would
    can_pad: bool = True  # else a batch's inputs all have one length

    def allow(self, count: int, longest: int, tokens: int) -> bool:
        padded = count * longest
        most_padding = self.free_padding + _PADDING_PER_TOKEN * tokens if self.can_pad else 0
        return padded <= self.tokens and padded - tokens <= most_padding


class PoolingQueue(SequenceQueue):
    def __init__(
        self, limits: BatchLimits, max_model_len: int, max_num_seqs: int, clock: Callable[[], float]
    ) -> None:
        super().__init__(0, max_model_len, max_num_seqs, clock)
        self.limits = limits
        self._smallest_first = True

    @property
    def kv_usage(self) -> float:
        return 0

    def next_batch(self, among: list[Sequence] | None = None) -> list[Sequence]:
        """Of waiting sequences, all by default. The caller reads their prompts, and starts them."""
        self._smallest_first = not self._smallest_first
        batch: list[Sequence] = []
        longest = tokens = 0
        allowances = {name: share.allowance for name, share in self.shares.by_caller.items()}
        for sequence in among or self._candidates():
            length = sequence.prompt_len
            fits = self.limits.allow(len(batch) + 1, max(longest, length), tokens + length)
            if (batch and not fits) or not allowances[sequence.caller.name]:
                continue
            allowances[sequence.caller.name] -= 1
            batch.append(sequence)
            longest = max(longest, length)
            tokens += length
            if len(batch) == self.free_slots or (len(batch) + 1) * longest > self.limits.tokens:
                break
        return batch

    def start(self, sequence: Sequence, *, pulls_kv: bool = False) -> None:
        super().start(sequence)
        self.shares.charge(sequence, sequence.prompt_len)

    def add_vector(self, sequence: Sequence, vector: str) -> Output:
        """It finishes a running sequence."""
        self.totals.prefilled_tokens += sequence.prompt_len
        _, _, extra = self.add_result(sequence, Result())
        return sequence, None, {**(extra or {}), "vector": vector, "finish": "stop"}

    def _candidates(self) -> Iterator[Sequence]:
        queues = [share.waiting for share in self.shares.by_caller.values() if share.waiting]
        for waiting in sorted(queues, key=lambda waiting: self.shares.claim(waiting[0])):
            first = _start_of_smallest_request(waiting) if self._smallest_first else 0
            yield from waiting[first : first + _LOOK_AHEAD]


def _start_of_smallest_request(waiting: list[Sequence]) -> int:
    """Its place, among those of the most urgent priority."""
    urgent = bisect_right(waiting, _PRIORITIES(waiting[0]), key=_PRIORITIES)
    sizes = [len(each.request.ids) for each in waiting[:urgent]]
    return sizes.index(min(sizes))
