"""A queue that also plans memory: it lends blocks and slots to sequences, and fills each step.

A step lets computed tokens catch up with known tokens, which covers prefill, decode and recompute
alike. Between `schedule` and `complete` a step is in flight, and one more may be scheduled behind
it. Sequences may still be added and finished then: steps run in order, so whoever gets a freed
block writes to it after they have. None may be preempted, and the cache may not be cleared.

This file decides who gets memory and when. `pools.py` knows what each needs.

What raises on behalf of one sequence is put in `faults`, and the other sequences go on.
"""

from collections import Counter, deque
from collections.abc import Callable

from engine_worker.scheduling.awaited_images import AwaitedImages
from engine_worker.scheduling.experts import ExpertStore
from engine_worker.scheduling.images import StepImages
from engine_worker.scheduling.plan import MemoryPlan
from engine_worker.scheduling.pools import Pools, Spare
from engine_worker.scheduling.queue import Output, SequenceQueue
from engine_worker.scheduling.sequence import Request, Sequence
from engine_worker.scheduling.step import BLOCK_SIZE, Chunk, Image, Result, blocks_for
from engine_worker.scheduling.turns import AdapterTurns

_Step = list[tuple[Sequence, Chunk]]

# A cached prompt takes almost none of a step's tokens, but each of its blocks costs time on the
# event loop. So a step starts no more sequences once the newcomers hold this many blocks.
_BLOCKS_STARTED_PER_STEP = 32_768


class Scheduler(SequenceQueue):
    def __init__(
        self,
        memory: MemoryPlan,
        max_model_len: int,
        max_num_seqs: int,
        max_batched_tokens: int,
        clock: Callable[[], float] = lambda: 0.0,
        is_encoded: Callable[[Image], bool] | None = None,
        max_loras: int = 1,
        experts: ExpertStore | None = None,
    ) -> None:
        """With `is_encoded`, a sequence gets no chunk while it lacks an image."""
        # A sequence that didn't fit the pools by itself would block the queue for good.
        context = min(max_model_len, memory.longest_context)
        super().__init__(memory.blocks, context, memory.most_running(max_num_seqs), clock)
        self.pools = Pools(memory)
        self.experts = experts
        self._memory = memory
        self._max_batched_tokens = max_batched_tokens
        self._short_of_blocks = False  # in the last step
        self._in_flight: deque[_Step] = deque()  # the oldest first
        self._images = StepImages()  # of the step that is scheduled last
        self._turns = AdapterTurns(max_loras)
        self.awaited = AwaitedImages(is_encoded)  # as of the last `schedule`

        # The backend sees to these, and clears them, between `schedule` and its step's launch.
        self.to_pull: list[Sequence] = []  # their new blocks are to be filled by a hand-off
        self.faults: dict[Sequence, Exception] = {}  # their requests are to end

    # Steps

    def schedule(self, only: set[Request] | None = None) -> list[Chunk]:
        """The next step. It is empty if there is no work, or if a step in flight must end first.

        With `only`, it has none but those requests' sequences that were in a step that raised.
        """
        awaiting = self._awaiting_a_token()
        if any(sequence.grammar for sequence in awaiting):
            return []  # a grammar needs each token on the host
        preempted = False
        for sequence in self.pools.in_need(self.running, awaiting):
            while sequence.state == "running" and not self.pools.grow(sequence):
                if self._in_flight:
                    return []
                self.preempt(max(self.running, key=self.shares.claim))
                self.totals.preemptions += 1
                preempted = True
        step: _Step = []
        self._images = StepImages()
        budget = self._max_batched_tokens

        # Decodes go first, so that a long prompt slows running streams but never stops them.
        prefilling = []
        for sequence in self._turns.choose(self._able_to_step(only)):
            uncomputed = len(sequence.tokens) - sequence.computed
            if uncomputed > 1:
                prefilling.append(sequence)
            elif budget and (uncomputed or sequence in awaiting):
                budget -= self._add_chunk(step, sequence, 1)
        for sequence in prefilling:
            if budget > 0:
                budget -= self._add_chunk(step, sequence, budget)

        self._short_of_blocks = preempted
        if only:
            self._restart_for_trial(step, budget, only)
        # After a preemption, a newcomer would only take the blocks that the others are short of.
        elif not (preempted and self.running):
            self._add_newcomers(step, budget)
        if step:
            self._in_flight.append(step)
            self._images.note_the_rest(self.sequences.values())
        return [chunk for _, chunk in step]

    def note_launch(self) -> dict[Request, str]:
        """Take what the newest step wrote without an image out of the cache.

        Returns the requests that needed such an image, with the cause. They must end before the
        next `complete` or `schedule`.
        """
        failed = {}
        for sequence, position, cause in self._images.spoiled():
            if position is not None:
                self.pools.unpublish(sequence, position // BLOCK_SIZE)
            if sequence.state != "finished":
                failed[sequence.request] = cause
        self._images = StepImages()
        return failed

    def complete(self, results: list[Result]) -> list[Output]:
        """Take in the results of the oldest step in flight."""
        outputs = []
        states = self.pools.states
        step = self._in_flight.popleft()
        if self.experts:
            self.experts.write_step(zip((chunk for _, chunk in step), results, strict=True))
        for (sequence, chunk), result in zip(step, results, strict=True):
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
                if states:
                    states.complete(sequence, chunk, may_publish=self._may_publish(sequence))
                if result.prompt_scores:
                    sequence.prompt_scores[chunk.start :] = result.prompt_scores
                if result.error:
                    self.pools.unpublish(sequence)  # a NaN may have spread to earlier positions
                if result.error or chunk.end == len(sequence.tokens):
                    output = self.add_result(sequence, result)
                    if self.experts and sequence.experts_from is not None:
                        output = self.experts.with_unsent(output, chunk.blocks)
                    outputs.append(output)
            except Exception as error:
                self.faults[sequence] = error
        return outputs

    def abandon_steps(self) -> list[Request]:
        """Take back the steps in flight, which have failed.

        Returns the requests in them, even those that have ended since, as one may be the cause.
        """
        requests: dict[Request, None] = {}  # an ordered set
        chunks = []
        while self._in_flight:
            if self.experts:
                self.experts.end_step()
            for sequence, chunk in self._in_flight.pop():
                chunks.append(chunk)
                requests[sequence.request] = None
                if sequence.state != "running":
                    continue
                sequence.computed = chunk.start
                # If it starts again, a decode is part of a prefill, which may not fail as it did.
                sequence.failed_at = max(sequence.failed_at, chunk.end + chunk.samples)
        # Their blocks were published ahead of the steps, and newcomers may have taken them.
        self.clear_cache()
        for sequence in self.pools.spoiled_by(chunks, self.running[::-1]):
            self.preempt(sequence)
        return list(requests)

    def behind_their_failure(self, requests: set[Request]) -> list[Sequence]:
        """Their sequences that are not yet past the step that raised."""
        known = (self.sequences.get(id) for request in requests for id in request.ids)
        return [each for each in known if each and each.computed < each.failed_at]

    def _able_to_step(self, only: set[Request] | None) -> list[Sequence]:
        """The running sequences that wait neither for an image nor for their KV to be pulled."""
        able = [each for each in self.awaited.set_aside(self.running) if not each.pull_url]
        return [each for each in able if each.request in only] if only else able

    def _awaiting_a_token(self) -> set[Sequence]:
        """Those for which the step in flight samples a token, and which may go on after it."""
        return {
            each
            for each in self.running
            if each.computed == len(each.tokens)
            and each.computed + 1 < each.longest
            and not each.prefill_only
        }

    def _add_newcomers(self, step: _Step, budget: int) -> None:
        """One whose state another is about to compute lets others pass, but keeps its place.

        That is how the choices of a prompt share its prefill, if the model has states. One that
        would only wait for the tower behind another keeps no place, since that may take minutes.
        """
        if not (budget > 0 and self.can_start):
            return
        to_come = self._copies_to_come(self.running)
        passed: Counter[str] = Counter()  # by caller
        blocks = 0
        places = self._max_num_seqs - len(self.running)
        for _ in range(len(self.waiting)):
            if not places or budget <= 0 or blocks >= _BLOCKS_STARTED_PER_STEP:
                return
            sequence = self.shares.next_to_start(passed)
            if not sequence:
                return
            try:
                sequence.read_prompt()
                blocks += blocks_for(len(sequence.tokens))
                if self._would_queue_for_tower(sequence):
                    passed[sequence.caller.name] += 1
                    continue
                places -= 1
                may_wait = to_come and not sequence.pull_url
                if may_wait and not to_come.isdisjoint(sequence.reusable_hashes()):
                    passed[sequence.caller.name] += 1
                    continue
                if not self._start_with_memory(sequence):
                    return
                if self.awaited.note(sequence):
                    continue
                to_come |= self._copies_to_come([sequence])
            except Exception as error:
                self.faults[sequence] = error
                return
            if not sequence.pull_url and self._turns.join(sequence):
                budget -= self._add_chunk(step, sequence, budget)

    def _restart_for_trial(self, step: _Step, budget: int, requests: set[Request]) -> None:
        """One that lacks an image leaves the trial, which would hold up everyone for the tower."""
        for sequence in sorted(self.behind_their_failure(requests), key=self.shares.claim):
            if sequence.state != "waiting":
                continue
            if budget <= 0:
                return
            try:
                if not self._start_ahead_of_others(sequence, requests):
                    return
            except Exception as error:
                self.faults[sequence] = error
                return
            if not self.awaited.note(sequence) and self._turns.join(sequence):
                budget -= self._add_chunk(step, sequence, budget)

    def _start_ahead_of_others(self, sequence: Sequence, on_trial: set[Request]) -> bool:
        """Other requests give way. If a trial couldn't start, its culprit would go unnoticed."""
        share = self.shares.by_caller[sequence.caller.name]
        while not (self.can_start and share.allowance and self._start_with_memory(sequence)):
            others = [each for each in self.running if each.request not in on_trial]
            if not others:
                return False
            self.preempt(max(others, key=self.shares.claim))
        return True

    def _would_queue_for_tower(self, sequence: Sequence) -> bool:
        if not (self.awaited.lacking and sequence.images) or sequence.pull_url:
            return False
        cached = len(self.pools.main.lookup(sequence.reusable_hashes())) * BLOCK_SIZE
        return self.awaited.first_lacking(sequence, cached) is not None

    def _start_with_memory(self, sequence: Sequence) -> bool:
        if not self.pools.lend(sequence):
            self._short_of_blocks = True
            return False
        sequence.cache_epoch = self.cache_epoch
        self.start(sequence, pulls_kv=bool(sequence.pull_url))
        self._images.note_newcomer(sequence)
        if sequence.pull_url:
            self.to_pull.append(sequence)
        return True

    def _copies_to_come(self, running: list[Sequence]) -> set[bytes]:
        states = self.pools.states
        if not states:
            return set()
        under_way = (each for each in running if each not in self.awaited.lacking)
        return set().union(*map(states.copies_to_come, filter(self._may_publish, under_way)))

    def _add_chunk(self, step: _Step, sequence: Sequence, budget: int) -> int:
        """Returns how many tokens of the budget it took, which for an image may be more."""
        start = sequence.computed
        follows = start == len(sequence.tokens)
        length = len(sequence.tokens) + follows
        end = start + budget if start + budget < length else length
        if length - start > 1:
            end = self.pools.fit(sequence, end)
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
            sequence.images,
            sequence.window_blocks,
            sequence.adapter,
        )
        if self.pools.states:
            self.pools.states.direct(sequence, chunk)
        if sequence.images:
            self._images.note_chunk(sequence, chunk)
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
        by_memory = self.pools.room_beside(len(self.running)) if self.running else []
        return min([super().free_slots, *by_memory])

    @property
    def kv_blocks_used(self) -> int:
        return self.pools.main.used

    @property
    def kv_tokens(self) -> int:
        return self._memory.tokens_that_fit(self.max_model_len)

    @property
    def kv_usage(self) -> float:
        return self.pools.usage

    @property
    def state_slots_used(self) -> int:
        return self.pools.states.pool.used if self.pools.states else 0

    def clear_cache(self) -> None:
        super().clear_cache()
        for pool in self.pools.all:
            pool.clear_cache()

    def drop_all_kv(self) -> None:
        for sequence in self.running[::-1]:
            self.preempt(sequence)
        self.clear_cache()

    def preempt(self, sequence: Sequence) -> None:
        assert not self._in_flight
        super().preempt(sequence)

    def stop_pulling(self, sequence: Sequence) -> None:
        was_pulling = sequence.pull_url and sequence.state == "running"
        super().stop_pulling(sequence)
        if not was_pulling or self.pools.can_rewind:
            return
        if sequence.computed < sequence.reusable_blocks * BLOCK_SIZE:
            # It has no window or state to go on from there. It is in no step that is in flight.
            super().preempt(sequence)
        elif self.pools.states and self._may_publish(sequence):
            self.pools.states.publish_received(sequence)

    def receive_experts(self, blocks: list[int], data: memoryview) -> None:
        assert self.experts
        self.experts.write_blocks(blocks, data, steps_in_flight=len(self._in_flight))

    def take_spare(self) -> Spare:
        """Only with no step in flight. The caller gives it back to the pools."""
        while not (spare := self.pools.take_spare()):
            self.preempt(max(self.running, key=self.shares.claim))
        return spare

    def _may_publish(self, sequence: Sequence) -> bool:
        return sequence.cache_epoch == self.cache_epoch

    def _publish(self, sequence: Sequence, full_blocks: int) -> None:
        if self._may_publish(sequence):
            self.pools.publish(sequence, full_blocks)

    def _free(self, sequence: Sequence) -> None:
        super()._free(sequence)
        self.pools.free(sequence)
        self.awaited.forget(sequence)
        if not self.sequences:
            self._short_of_blocks = False
