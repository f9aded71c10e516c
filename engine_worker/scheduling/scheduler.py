"""The one owner of a worker's sequences and their KV blocks.

A step lets computed tokens catch up with known tokens, which covers prefill, decode and recompute
alike. Between `schedule` and `complete` a step is in flight, and one more may be scheduled behind
it. Sequences may still be added and finished then: steps run in order, so whoever gets a freed
block writes to it after they have. None may be preempted, and the cache may not be cleared.

What raises on behalf of one sequence is put in `faults`, and the other sequences go on.
"""

import contextlib
import math
from bisect import bisect_left, insort
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter

from engine_worker.scheduling.blocks import BlockPool
from engine_worker.scheduling.sequence import Sequence, SequenceId, Siblings, State
from engine_worker.scheduling.shares import Shares
from engine_worker.scheduling.step import BLOCK_SIZE, Chunk, Grammar, Result
from tidegate.protocol.sampling import Extra

Output = tuple[Sequence, int | None, Extra | None]
_Step = list[tuple[Sequence, Chunk]]

_ORDER = attrgetter("order")
_QUEUED = ("held", "waiting")
# A cached prompt takes almost none of a step's tokens, but each of its blocks costs time on the
# event loop. So a step starts no more sequences once the newcomers hold this many blocks.
_BLOCKS_STARTED_PER_STEP = 32_768


@dataclass(slots=True)
class Totals:
    prefilled_tokens: int = 0  # computed, so without cache hits and with recomputation
    generated_tokens: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    preemptions: int = 0


class Scheduler:
    def __init__(
        self,
        blocks: int,
        max_model_len: int,
        max_num_seqs: int,
        max_batched_tokens: int,
        clock: Callable[[], float] = lambda: 0.0,
    ) -> None:
        self.pool = BlockPool(blocks)
        # A sequence that didn't fit the pool by itself would block the queue for good.
        self.max_model_len = min(max_model_len, blocks * BLOCK_SIZE)
        self.sequences: dict[SequenceId, Sequence] = {}
        # Each of these is sorted by `Sequence.order`.
        self.waiting: list[Sequence] = []
        self.running: list[Sequence] = []
        self.retained: list[Sequence] = []
        self.totals = Totals()
        self.shares = Shares()
        # The backend ends these sequences' requests, and clears this, before it schedules again.
        self.faults: dict[Sequence, Exception] = {}
        self._clock = clock
        self._short_of_blocks = False  # in the last step
        self._max_num_seqs = max_num_seqs
        self._max_batched_tokens = max_batched_tokens
        self._arrivals = 0
        self._in_flight: deque[_Step] = deque()  # the oldest first
        self._to_pull: list[Sequence] = []

    @property
    def queued(self) -> int:
        """Sequences that are held or waiting."""
        return len(self.sequences) - len(self.running) - len(self.retained)

    @property
    def can_start(self) -> bool:
        """Whether a sequence waits, and the batch has a slot for it."""
        return bool(self.waiting) and len(self.running) < self._max_num_seqs

    @property
    def free_slots(self) -> int:
        """As many as have KV blocks too, if newcomers take as many as the running sequences."""
        if self._short_of_blocks and self.waiting:
            return 0
        slots = self._max_num_seqs - len(self.running)
        used = self.pool.used
        if not (used and self.running):
            return slots
        return min(slots, (self.pool.size - used) * len(self.running) // used)

    @property
    def room(self) -> int:
        """How many more sequences could start at once. Below zero, it is the backlog."""
        return self.free_slots - self.queued

    # In and out

    def add(self, sequence: Sequence) -> None:
        self._arrivals += 1
        sequence.order = (sequence.priority, sequence.own_priority, self._arrivals)
        self.shares.of(sequence.caller).queued += 1
        self.sequences[sequence.id] = sequence

    def constrain(self, sequence: Sequence, grammar: Grammar) -> None:
        sequence.grammar = grammar

    def enqueue(self, sequence: Sequence) -> None:
        if sequence.state == "held":
            self._move(sequence, "waiting")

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
                self._short_of_blocks = False

    def preempt(self, sequence: Sequence) -> None:
        """Put a running sequence back in the queue. Its KV will be computed again."""
        assert not self._in_flight
        self._move(sequence, "waiting")
        self._free(sequence)
        if sequence.grammar:
            sequence.grammar.release()

    def drop_all_kv(self) -> None:
        for sequence in self.running[::-1]:
            if sequence.blocks:
                self.preempt(sequence)
        self.pool.clear_cache()

    def restart_scoring(self) -> None:
        """After a commit, a half-scored prompt would get scores of two versions under one label."""
        for sequence in self.running[::-1]:
            if sequence.scores_prompt:
                self.preempt(sequence)

    # Steps

    def schedule(self, only: set[Siblings] | None = None) -> list[Chunk]:
        """The next step. It is empty if there is no work, or if a step in flight must end first.

        With `only`, it has none but those requests' running sequences.
        """
        awaiting = self._awaiting_a_token()
        full = [
            each
            for each in self.running
            if len(each.tokens) + (each in awaiting) > len(each.blocks) * BLOCK_SIZE
        ]
        if self._in_flight and len(full) > self.pool.size - self.pool.used:
            return []
        if any(sequence.needs_history for sequence in awaiting):
            return []
        preempted = self._grow(full)
        step: _Step = []
        budget = self._max_batched_tokens

        # Decodes go first, so that a long prompt slows running streams but never stops them.
        prefilling = []
        for sequence in self.running:
            if sequence.source:
                continue  # its KV is still being pulled
            if only and sequence.siblings not in only:
                continue
            uncomputed = len(sequence.tokens) - sequence.computed
            if uncomputed > 1:
                prefilling.append(sequence)
            elif budget and (uncomputed or sequence in awaiting):
                budget -= self._add_chunk(step, sequence, 1)
        for sequence in prefilling:
            if budget:
                budget -= self._add_chunk(step, sequence, budget)

        self._short_of_blocks = preempted
        # After a preemption, a newcomer would only take the blocks that the others are short of.
        if not only and not (preempted and self.running):
            self._add_newcomers(step, budget)
        if step:
            self._in_flight.append(step)
        return [chunk for _, chunk in step]

    def complete(self, results: list[Result]) -> list[Output]:
        """Take in the results of the oldest step in flight."""
        outputs = []
        for (sequence, chunk), result in zip(self._in_flight.popleft(), results, strict=True):
            if sequence.state != "running" and sequence.has_stopped:
                continue  # this chunk was scheduled before its stop token was known
            length = chunk.end - chunk.start
            decoded = length == 1 and chunk.samples and chunk.start >= sequence.prompt_len
            if not decoded:
                self.totals.prefilled_tokens += length
            if result.token is not None:
                self.totals.generated_tokens += 1
            if sequence.state != "running":
                continue  # it was finished while the step was in flight
            try:
                if chunk.follows is not None and chunk.end % BLOCK_SIZE == 0:
                    self._publish(sequence, chunk.end // BLOCK_SIZE)  # its last token is known now
                if result.prompt_scores:
                    sequence.prompt_scores[chunk.start :] = result.prompt_scores
                if result.error or chunk.end == len(sequence.tokens):
                    outputs.append(self._advance(sequence, result))
            except Exception as error:
                self.faults[sequence] = error
        return outputs

    def abandon_steps(self) -> list[Siblings]:
        """Take back the steps in flight, which have failed. Returns the requests in them."""
        requests: dict[Siblings, None] = {}  # an ordered set
        unwritten: set[int] = set()
        while self._in_flight:
            for sequence, chunk in self._in_flight.pop():
                last_block = (chunk.end - 1) // BLOCK_SIZE
                unwritten.update(chunk.blocks[chunk.start // BLOCK_SIZE : last_block + 1])
                if sequence.state == "running":
                    sequence.computed = chunk.start
                    requests[sequence.siblings] = None
        # Those blocks were published ahead of their steps, and newcomers may have taken them.
        self.pool.clear_cache()
        for sequence in self.running[::-1]:
            if not unwritten.isdisjoint(sequence.blocks[: sequence.computed // BLOCK_SIZE]):
                self.preempt(sequence)
        return list(requests)

    def take_spare_block(self) -> int:
        """Only with no step in flight. The caller gives it back to the pool."""
        while not (blocks := self.pool.take([], 1)):
            self.preempt(max(self.running, key=self.shares.claim))
        return blocks[0]

    # In place of steps, for a backend whose server holds the KV

    def start_without_blocks(self) -> Sequence:
        """Run the next waiting sequence. Only while `can_start`."""
        sequence = self.shares.next_to_start()
        with contextlib.suppress(ValueError):  # its prompt stays empty, which the server refuses
            sequence.read_prompt()
        self._move(sequence, "running")
        self.stop_pulling(sequence)
        if sequence.cached_tokens is None:
            sequence.tokens = sequence.tokens.copy()  # its output is its own
            sequence.cached_tokens = 0
            self.totals.prompt_tokens += sequence.prompt_len
        self.totals.prefilled_tokens += len(sequence.tokens)
        self._charge(sequence, len(sequence.tokens))
        return sequence

    def add_result(self, sequence: Sequence, result: Result) -> Output:
        sequence.computed = len(sequence.tokens)
        self._charge(sequence, 1)
        return self._advance(sequence, result)

    # Hand-offs from a prefill worker

    def expect_handoff(self, sequences: list[Sequence], source: str) -> None:
        """The first of one prompt's choices pulls its KV. The others follow, and share it."""
        for sequence in sequences:
            sequence.prefilled_elsewhere = True
        first = sequences[0]
        first.source = source
        first.followers = sequences[1:]

    def take_started_pulls(self) -> list[Sequence]:
        """The sequences to which `schedule` has given blocks that are to be filled by a pull."""
        started = self._to_pull
        self._to_pull = []
        return started

    def pulled(self, sequence: Sequence, blocks: int) -> None:
        """The sequence's next blocks have been filled."""
        sequence.computed += blocks * BLOCK_SIZE

    def stop_pulling(self, sequence: Sequence) -> None:
        """Whatever has not arrived by now is computed here."""
        for follower in sequence.followers:
            self.enqueue(follower)
        sequence.followers = []
        sequence.source = None

    def forget_handoffs(self) -> None:
        """Compute and score here, after all, each handed-off prompt that has no output yet."""
        for sequence in self.sequences.values():
            if sequence.prefilled_elsewhere and not sequence.output_len:
                sequence.prefilled_elsewhere = False
                self.stop_pulling(sequence)
                if sequence.state == "running":
                    self.preempt(sequence)

    # Inside

    def _awaiting_a_token(self) -> set[Sequence]:
        """Those for which the step in flight samples a token, and which may go on after it."""
        return {
            each
            for each in self.running
            if each.computed == len(each.tokens)
            and each.computed + 1 < self._longest(each)
            and not each.prefill_only
        }

    def _longest(self, sequence: Sequence) -> int:
        return min(sequence.prompt_len + sequence.sampling.max_tokens, self.max_model_len)

    def _grow(self, full: list[Sequence]) -> bool:
        """Give each of these a block for its newest token. True if that cost a preemption."""
        preempted = False
        for sequence in full:
            while sequence.state == "running":
                block = self.pool.take([], 1)
                if block:
                    sequence.blocks += block
                    break
                self.preempt(max(self.running, key=self.shares.claim))
                self.totals.preemptions += 1
                preempted = True
        return preempted

    def _add_newcomers(self, step: _Step, budget: int) -> None:
        started_blocks = 0
        while budget and self.can_start and started_blocks < _BLOCKS_STARTED_PER_STEP:
            sequence = self.shares.next_to_start()
            try:
                has_started = self._start(sequence)
            except Exception as error:
                self.faults[sequence] = error
                return
            if not has_started:
                self._short_of_blocks = True
                return
            started_blocks += len(sequence.blocks)
            if sequence.source:
                self._to_pull.append(sequence)
            else:
                budget -= self._add_chunk(step, sequence, budget)

    def _start(self, sequence: Sequence) -> bool:
        """False if the pool lacks the blocks."""
        sequence.read_prompt()
        # Sampling needs the last token's logits, and scoring a prompt needs those of every token.
        reusable = 0 if sequence.scores_prompt else (len(sequence.tokens) - 1) // BLOCK_SIZE
        cached = self.pool.lookup(sequence.hashes(0, reusable))
        needed = math.ceil(len(sequence.tokens) / BLOCK_SIZE)
        blocks = self.pool.take(cached, needed - len(cached))
        if blocks is None:
            return False
        sequence.blocks = blocks
        sequence.cache_epoch = self.pool.cache_epoch
        sequence.published = len(cached)
        sequence.computed = len(cached) * BLOCK_SIZE
        if sequence.cached_tokens is None:
            sequence.tokens = sequence.tokens.copy()  # its output is its own
            sequence.cached_tokens = min(sequence.computed, sequence.prompt_len)
            if not sequence.source:  # else the prefill worker has counted this prompt
                self.totals.prompt_tokens += sequence.prompt_len
                self.totals.cached_tokens += sequence.cached_tokens
        self._move(sequence, "running")
        return True

    def _add_chunk(self, step: _Step, sequence: Sequence, budget: int) -> int:
        """Returns how many tokens of the budget it took."""
        start = sequence.computed
        follows = start == len(sequence.tokens)
        length = len(sequence.tokens) + follows
        end = start + budget if start + budget < length else length
        samples = end == length and sequence.sampling.max_tokens > 0
        # This runs for every token, and keyword arguments would double its cost.
        chunk = Chunk(
            sequence.tokens,
            sequence.prompt_len,
            start,
            end,
            sequence.blocks,
            sequence.sampling,
            sequence.choice,
            samples,
            not follows and sequence.scores_prompt,
            sequence.grammar,
            sequence.last_chunk if follows else None,
        )
        sequence.last_chunk = len(step)
        step.append((sequence, chunk))
        sequence.computed = end
        self._charge(sequence, end - start)
        # A step always runs to its end, so its blocks can be published before it does. That is how
        # the choices of a prompt, which start in one step, share its prefill.
        if not follows and end // BLOCK_SIZE > sequence.published:
            try:
                self._publish(sequence, end // BLOCK_SIZE)
            except Exception as error:
                self.faults[sequence] = error
        return end - start

    def _charge(self, sequence: Sequence, tokens: int) -> None:
        share = self.shares.by_caller[sequence.caller.name]
        share.used += tokens / share.weight

    def _publish(self, sequence: Sequence, full_blocks: int) -> None:
        if sequence.cache_epoch != self.pool.cache_epoch:
            return
        first = sequence.published
        for index, prefix in enumerate(sequence.hashes(first, full_blocks), first):
            self.pool.publish(sequence.blocks[index], prefix)
        sequence.published = full_blocks

    def _advance(self, sequence: Sequence, result: Result) -> Output:
        if result.error:
            self.pool.unpublish(sequence.blocks)  # a NaN may have spread to earlier positions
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
        elif len(sequence.tokens) >= self._longest(sequence):
            extra["finish"] = "length"
        if "finish" in extra:
            self.finish(sequence.id)
        return sequence, result.token, extra or None

    def _free(self, sequence: Sequence) -> None:
        self.pool.free(sequence.blocks)
        sequence.blocks = []  # a new list, since a step in flight may be reading the old one
        sequence.computed = 0

    def _move(self, sequence: Sequence, state: State) -> None:
        share = self.shares.by_caller[sequence.caller.name]
        lists = {
            "waiting": (self.waiting, share.waiting),
            "running": (self.running,),
            "retained": (self.retained,),
        }
        for old in lists.get(sequence.state, ()):
            del old[bisect_left(old, sequence.order, key=_ORDER)]
        if state == "waiting" and not share.waits_with(sequence.priority):
            self.shares.begin_waiting(share, sequence.priority)
        for new in lists.get(state, ()):
            insort(new, sequence, key=_ORDER)
        share.queued += (state in _QUEUED) - (sequence.state in _QUEUED)
        if state == "running" and sequence.started_at is None:
            sequence.started_at = self._clock()
            sequence.siblings.started = True
        sequence.state = state
