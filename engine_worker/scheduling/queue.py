"""The one owner of a worker's sequences: who waits, who runs, and what each has produced.

It knows nothing of steps or blocks. The sidecar uses it as it is, since vLLM plans its own memory.
For our engines, `Scheduler` adds that planning.
"""

from bisect import bisect_left, insort
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from operator import attrgetter

from engine_worker.scheduling.sequence import Sequence, State
from engine_worker.scheduling.shares import Shares
from engine_worker.scheduling.step import (
    BLOCK_SIZE,
    Adapter,
    Grammar,
    Image,
    Result,
    SequenceId,
)
from tidegate.protocol.sampling import Extra

Output = tuple[Sequence, int | None, Extra | None]

_ORDER = attrgetter("order")
_QUEUED = ("held", "waiting")
_NO_CACHE_EPOCH = -1  # of a sequence whose KV may never enter the cache


@dataclass(slots=True)
class Totals:
    prefilled_tokens: int = 0  # computed, so without cache hits and with recomputation
    generated_tokens: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    preemptions: int = 0


class SequenceQueue:
    def __init__(
        self,
        kv_blocks: int,
        max_model_len: int,
        max_num_seqs: int,
        clock: Callable[[], float] = lambda: 0.0,
    ) -> None:
        self.kv_blocks = kv_blocks  # for the metrics
        self.max_model_len = max_model_len
        self.sequences: dict[SequenceId, Sequence] = {}
        # Each of these is sorted by `Sequence.order`.
        self.waiting: list[Sequence] = []
        self.running: list[Sequence] = []
        self.retained: list[Sequence] = []
        self.adapters: dict[str, Adapter] = {}  # the live ones, by name
        self.totals = Totals()
        self.shares = Shares()
        # Counts how often the prefix cache has been cleared. A sequence that began before a
        # clearing may hold KV of older weights, which must not enter the cache after it.
        self.cache_epoch = 0
        self._max_num_seqs = max_num_seqs
        self._clock = clock
        self._arrivals = 0

    @property
    def queued(self) -> int:
        """Sequences that are held or waiting."""
        return len(self.sequences) - len(self.running) - len(self.retained)

    @property
    def can_start(self) -> bool:
        """Whether a sequence waits, its caller may run another, and the batch has a slot."""
        has_slot = len(self.running) < self._max_num_seqs
        return bool(self.waiting) and has_slot and self.shares.any_may_start

    @property
    def room(self) -> int:
        """How many more sequences could start at once. Below zero, it is the backlog."""
        return self.free_slots - self.queued + self.shares.held_back

    # A sequence's life, in order

    def add(self, sequence: Sequence) -> None:
        self._arrivals += 1
        sequence.order = (sequence.priority, sequence.own_priority, self._arrivals)
        asked = sequence.prompt_len + sequence.sampling.max_tokens
        sequence.longest = min(asked, self.max_model_len)
        self.shares.of(sequence.caller).queued += 1
        self.sequences[sequence.id] = sequence

    def constrain(self, sequence: Sequence, grammar: Grammar) -> None:
        sequence.grammar = grammar

    def show(self, sequence: Sequence, images: tuple[Image, ...]) -> None:
        """Give a held sequence its prompt's images."""
        sequence.images = images

    def enqueue(self, sequence: Sequence) -> None:
        if sequence.state == "held":
            self._move(sequence, "waiting")

    def start(self, sequence: Sequence, *, pulls_kv: bool = False) -> None:
        """Run a waiting sequence whose prompt has been read. What is `computed` was cached."""
        if sequence.cached_tokens is None:
            sequence.tokens = sequence.tokens.copy()  # its output is its own
            sequence.cached_tokens = min(sequence.computed, sequence.prompt_len)
            sequence.started_at = self._clock()
            sequence.request.started = True
            if not pulls_kv:  # else the prefill worker has counted this prompt
                self.totals.prompt_tokens += sequence.prompt_len
                self.totals.cached_tokens += sequence.cached_tokens
        self._move(sequence, "running")

    def note_computed(self, sequence: Sequence, end: int) -> None:
        """Another server has computed its KV up to this position."""
        sequence.computed = end

    def add_result(self, sequence: Sequence, result: Result) -> Output:
        """Take in what follows a running sequence's last token, which may finish it."""
        if result.error:
            self.finish(sequence.id)
            return sequence, None, {"finish": "error", "error": result.error}
        extra: Extra = {}
        if sequence.first_output_at is None:
            sequence.first_output_at = self._clock()
            extra["prefill_seconds"] = sequence.first_output_at - (sequence.started_at or 0)
        if len(sequence.tokens) == sequence.prompt_len:
            extra["cached_tokens"] = sequence.cached_tokens or 0
            if sequence.scores_prompt:
                extra["prompt_scores"] = sequence.prompt_scores
                sequence.prompt_scores = []
        if sequence.prefill_only:
            self._move(sequence, "retained")
            return sequence, None, extra
        if result.token is not None:
            sequence.tokens.append(result.token)
        if result.score:
            extra["score"] = result.score
        if result.mask:
            extra["mask"] = result.mask
        if result.token in sequence.sampling.stop_set:
            extra["finish"] = "stop"
        elif len(sequence.tokens) >= sequence.longest:
            extra["finish"] = "length"
        if "finish" in extra:
            self.finish(sequence.id)
        return sequence, result.token, extra or None

    def preempt(self, sequence: Sequence) -> None:
        """Put a running sequence back in the queue. Its KV will be computed again."""
        self._move(sequence, "waiting")
        self._free(sequence)
        if sequence.grammar:
            sequence.grammar.release()

    def finish(self, id: SequenceId) -> None:
        """The only way out, at any stage. The caller sends the terminal result."""
        sequence = self.sequences.pop(id, None)
        if sequence:
            self._move(sequence, "finished")
            self._free(sequence)
            sequence.grammar = None
            self.stop_pulling(sequence)
            if not self.sequences:
                self.shares.by_caller.clear()

    # Adapters

    def set_adapters(
        self, live: Iterable[Adapter], lacking: Collection[str] = (), *, keeps_kv: bool = False
    ) -> list[SequenceId]:
        """Make these the adapters that new requests can name. Only with no step in flight.

        The sequences of one that has a new generation cross over to it, as at a commit: their KV
        is computed again, unless `keeps_kv`. Those of one that has been unloaded run to their end.
        `lacking` names the fleet's adapters whose newest generation is not here.

        Returns the sequences that must now end as "moved".
        """
        self.adapters = {adapter.name: adapter for adapter in live}
        moved = []
        crossing = []
        for sequence in self.sequences.values():
            old = sequence.adapter
            if not old:
                continue
            new = self.adapters.get(old.name, old)
            is_other = new.generation != old.generation
            if old.name in lacking or (is_other and sequence.state == "retained"):
                moved.append(sequence.id)
            elif is_other:
                crossing.append((sequence, new))
            else:
                sequence.adapter = new  # it may have a new label
        for sequence, _ in crossing:
            self._forget_handoff(sequence)
            # A half-scored prompt would get scores of two versions under one label.
            if sequence.state == "running" and (sequence.scores_prompt or not keeps_kv):
                self.preempt(sequence)
            sequence.cache_epoch = _NO_CACHE_EPOCH
        for sequence, new in crossing:
            sequence.change_adapter(new)
        return moved

    # Hand-offs from a prefill worker. `backends/stepped/handoff.py` moves the bytes.

    def expect_handoff(self, sequences: list[Sequence], url: str) -> None:
        """The first of one prompt's choices pulls its KV. The others follow, and share it."""
        for sequence in sequences:
            sequence.prefilled_elsewhere = True
        first = sequences[0]
        first.pull_url = url
        first.followers = sequences[1:]

    def stop_pulling(self, sequence: Sequence) -> None:
        """Whatever has not arrived by now is computed here."""
        for follower in sequence.followers:
            self.enqueue(follower)
        sequence.followers = []
        sequence.pull_url = None

    def forget_handoffs(self) -> None:
        """Compute and score here, after all, each handed-off prompt that has no output yet."""
        for sequence in self.sequences.values():
            self._forget_handoff(sequence)

    def _forget_handoff(self, sequence: Sequence) -> None:
        if sequence.prefilled_elsewhere and not sequence.output_len:
            sequence.prefilled_elsewhere = False
            self.stop_pulling(sequence)
            if sequence.state == "running":
                self.preempt(sequence)

    # What a planner of memory extends

    @property
    def free_slots(self) -> int:
        return self._max_num_seqs - len(self.running)

    @property
    def kv_blocks_used(self) -> int:
        return 0

    @property
    def kv_tokens(self) -> int:
        """How many tokens fit at once, in sequences of the longest context."""
        return self.kv_blocks * BLOCK_SIZE

    @property
    def kv_usage(self) -> float:
        """The share that is held of the fullest pool."""
        return self.kv_blocks_used / self.kv_blocks

    @property
    def state_slots_used(self) -> int:
        return 0

    def clear_cache(self) -> None:
        """No later sequence may reuse the KV that exists now."""
        self.cache_epoch += 1

    def drop_all_kv(self) -> None:
        """Nor may the running ones keep theirs."""
        self.clear_cache()

    def _free(self, sequence: Sequence) -> None:
        """The one place where a sequence loses its memory."""
        sequence.computed = 0

    # Inside

    def _move(self, sequence: Sequence, state: State) -> None:
        share = self.shares.by_caller[sequence.caller.name]
        lists = {
            "waiting": (self.waiting, share.waiting),
            "running": (self.running,),
            "retained": (self.retained,),
        }
        for old in lists.get(sequence.state, ()):
            del old[bisect_left(old, sequence.order, key=_ORDER)]
        if sequence.state == "running":
            self.shares.note_stopped(share)
        share.running += state == "running"
        if state == "waiting" and not share.waits_with(sequence.priority):
            self.shares.begin_waiting(share, sequence.priority)
        for new in lists.get(state, ()):
            insort(new, sequence, key=_ORDER)
        share.queued += (state in _QUEUED) - (sequence.state in _QUEUED)
        sequence.state = state
