"""A queue that also plans memory: it lends KV blocks to sequences, and fills each step.

A step lets computed tokens catch up with known tokens, which covers prefill, decode and recompute
alike. Between `schedule` and `complete` a step is in flight, and one more may be scheduled behind
it. Sequences may still be added and finished then: steps run in order, so whoever gets a freed
block writes to it after they have. None may be preempted, and the cache may not be cleared.

A sequence gets its memory in `_lend`, more of it in `_grow`, and loses it only in `_free`.

What raises on behalf of one sequence is put in `faults`, and the other sequences go on.
"""

import math
from collections import deque
from collections.abc import Callable

from engine_worker.scheduling.blocks import BlockPool
from engine_worker.scheduling.queue import Output, SequenceQueue
from engine_worker.scheduling.sequence import Request, Sequence
from engine_worker.scheduling.step import BLOCK_SIZE, Chunk, Result, SequenceId

_Step = list[tuple[Sequence, Chunk]]

# A cached prompt takes almost none of a step's tokens, but each of its blocks costs time on the
# event loop. So a step starts no more sequences once the newcomers hold this many blocks.
_BLOCKS_STARTED_PER_STEP = 32_768


class Scheduler(SequenceQueue):
    def __init__(
        self,
        blocks: int,
        max_model_len: int,
        max_num_seqs: int,
        max_batched_tokens: int,
        clock: Callable[[], float] = lambda: 0.0,
    ) -> None:
        # A sequence that didn't fit the pool by itself would block the queue for good.
        super().__init__(blocks, min(max_model_len, blocks * BLOCK_SIZE), max_num_seqs, clock)
        self.pool = BlockPool(blocks)
        self._max_batched_tokens = max_batched_tokens
        self._short_of_blocks = False  # in the last step
        self._in_flight: deque[_Step] = deque()  # the oldest first

        # The backend sees to these, and clears them, between `schedule` and its step's launch.
        self.lost_state: list[SequenceId] = []  # for `Engine.drop_state`
        self.to_pull: list[Sequence] = []  # their new blocks are to be filled by a hand-off
        self.faults: dict[Sequence, Exception] = {}  # their requests are to end

    # Steps

    def schedule(self, only: set[Request] | None = None) -> list[Chunk]:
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
            if sequence.pull_url:
                continue  # its KV is still being pulled
            if only and sequence.request not in only:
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
                if result.error:
                    self.pool.unpublish(sequence.blocks)  # a NaN may have spread to earlier slots
                if result.error or chunk.end == len(sequence.tokens):
                    outputs.append(self.add_result(sequence, result))
            except Exception as error:
                self.faults[sequence] = error
        return outputs

    def abandon_steps(self) -> list[Request]:
        """Take back the steps in flight, which have failed. Returns the requests in them."""
        requests: dict[Request, None] = {}  # an ordered set
        unwritten: set[int] = set()
        while self._in_flight:
            for sequence, chunk in self._in_flight.pop():
                last_block = (chunk.end - 1) // BLOCK_SIZE
                unwritten.update(chunk.blocks[chunk.start // BLOCK_SIZE : last_block + 1])
                if sequence.state == "running":
                    sequence.computed = chunk.start
                    self.lost_state.append(sequence.id)  # unlike KV, it can't be cut back
                    requests[sequence.request] = None
        # Those blocks were published ahead of their steps, and newcomers may have taken them.
        self.clear_cache()
        for sequence in self.running[::-1]:
            if not unwritten.isdisjoint(sequence.blocks[: sequence.computed // BLOCK_SIZE]):
                self.preempt(sequence)
        return list(requests)

    def _awaiting_a_token(self) -> set[Sequence]:
        """Those for which the step in flight samples a token, and which may go on after it."""
        return {
            each
            for each in self.running
            if each.computed == len(each.tokens)
            and each.computed + 1 < self._longest(each)
            and not each.prefill_only
        }

    def _add_newcomers(self, step: _Step, budget: int) -> None:
        started_blocks = 0
        while budget and self.can_start and started_blocks < _BLOCKS_STARTED_PER_STEP:
            sequence = self.shares.next_to_start()
            try:
                if not self._lend(sequence):
                    self._short_of_blocks = True
                    return
                self.start(sequence, pulls_kv=bool(sequence.pull_url))
            except Exception as error:
                self.faults[sequence] = error
                return
            started_blocks += len(sequence.blocks)
            if sequence.pull_url:
                self.to_pull.append(sequence)
            else:
                budget -= self._add_chunk(step, sequence, budget)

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
            sequence.id,
        )
        sequence.last_chunk = len(step)
        step.append((sequence, chunk))
        sequence.computed = end
        self.shares.charge(sequence, end - start)
        # A step always runs to its end, so its blocks can be published before it does. That is how
        # the choices of a prompt, which start in one step, share its prefill.
        if not follows and end // BLOCK_SIZE > sequence.published:
            try:
                self._publish(sequence, end // BLOCK_SIZE)
            except Exception as error:
                self.faults[sequence] = error
        return end - start

    # Memory

    @property
    def free_slots(self) -> int:
        """As many as have KV blocks too, if newcomers take as many as the running sequences."""
        if self._short_of_blocks and self.waiting:
            return 0
        slots = super().free_slots
        used = self.pool.used
        if not (used and self.running):
            return slots
        return min(slots, (self.pool.size - used) * len(self.running) // used)

    @property
    def kv_blocks_used(self) -> int:
        return self.pool.used

    def clear_cache(self) -> None:
        super().clear_cache()
        self.pool.clear_cache()

    def drop_all_kv(self) -> None:
        for sequence in self.running[::-1]:
            self.preempt(sequence)
        self.clear_cache()

    def preempt(self, sequence: Sequence) -> None:
        assert not self._in_flight
        super().preempt(sequence)

    def take_spare_block(self) -> int:
        """Only with no step in flight. The caller gives it back to the pool."""
        while not (blocks := self.pool.take([], 1)):
            self.preempt(max(self.running, key=self.shares.claim))
        return blocks[0]

    def _lend(self, sequence: Sequence) -> bool:
        """Give a sequence the blocks that it needs to start. False if the pool lacks them."""
        sequence.read_prompt()
        # Sampling needs the last token's logits, and scoring a prompt needs those of every token.
        reusable = 0 if sequence.scores_prompt else (len(sequence.tokens) - 1) // BLOCK_SIZE
        cached = self.pool.lookup(sequence.hashes(0, reusable))
        needed = math.ceil(len(sequence.tokens) / BLOCK_SIZE)
        blocks = self.pool.take(cached, needed - len(cached))
        if blocks is None:
            return False
        sequence.blocks = blocks
        sequence.cache_epoch = self.cache_epoch
        sequence.published = len(cached)
        sequence.computed = len(cached) * BLOCK_SIZE
        return True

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

    def _publish(self, sequence: Sequence, full_blocks: int) -> None:
        if sequence.cache_epoch != self.cache_epoch:
            return
        first = sequence.published
        for index, prefix in enumerate(sequence.hashes(first, full_blocks), first):
            self.pool.publish(sequence.blocks[index], prefix)
        sequence.published = full_blocks

    def _free(self, sequence: Sequence) -> None:
        super()._free(sequence)
        if sequence.blocks:
            self.lost_state.append(sequence.id)
            self.pool.free(sequence.blocks)
            sequence.blocks = []  # a new list, since a step in flight may be reading the old one
        if not self.sequences:
            self._short_of_blocks = False
