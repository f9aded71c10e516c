"""The one owner of a worker's sequences and their KV blocks.

A step lets computed tokens catch up with known tokens, which covers prefill, decode and recompute
alike. Between `schedule` and `complete` a step is in flight, and only `add`, `release`,
`stop_receiving` and `finish` may be called.
Blocks freed meanwhile are safe, since nothing reuses them before the next `schedule`.
"""

from bisect import bisect_left, insort
from dataclasses import dataclass
from operator import attrgetter

from engine_worker.scheduling.blocks import BlockPool
from engine_worker.scheduling.sequence import Place, Sequence, SequenceId
from engine_worker.scheduling.step import BLOCK_SIZE, Chunk, Result
from tidegate.protocol.sampling import EndReason, Extra

Output = tuple[Sequence, int | None, Extra | None]
_ORDER = attrgetter("order")


@dataclass(slots=True)
class Totals:
    prefilled_tokens: int = 0  # computed, so without cache hits and with recomputation
    generated_tokens: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    preemptions: int = 0


class Scheduler:
    def __init__(
        self, blocks: int, max_model_len: int, max_num_seqs: int, max_batched_tokens: int
    ) -> None:
        self.pool = BlockPool(blocks)
        # A lone sequence always fits, so the queue always moves.
        self.max_model_len = min(max_model_len, blocks * BLOCK_SIZE)
        self.sequences: dict[SequenceId, Sequence] = {}
        self.waiting: list[Sequence] = []  # both in `order`
        self.running: list[Sequence] = []
        self.retained: list[Sequence] = []
        self.to_receive: list[
            Sequence
        ] = []  # running, with blocks to fill; whoever pulls takes them away
        self.totals = Totals()
        self._max_num_seqs = max_num_seqs
        self._max_batched_tokens = max_batched_tokens
        self._arrivals = 0
        self._in_flight: list[tuple[Sequence, Chunk]] = []

    def add(self, sequence: Sequence) -> None:
        self._arrivals += 1
        sequence.order = (sequence.priority, self._arrivals)
        self.sequences[sequence.id] = sequence

    def release(self, sequence: Sequence) -> None:
        if sequence.place == "held":
            self._move(sequence, "waiting")

    def finish(self, id: SequenceId) -> Sequence | None:
        """The only way out, at any stage. Whoever gets the sequence back sends its terminal result."""
        sequence = self.sequences.pop(id, None)
        if sequence:
            self._move(sequence, "finished")
            self._free(sequence)
            self.stop_receiving(sequence)
        return sequence

    def stop_receiving(self, sequence: Sequence) -> None:
        """Whatever has not arrived by now is computed here."""
        followers, sequence.followers, sequence.source = sequence.followers, [], None
        for follower in followers:
            self.release(follower)

    def forget_handoff(self, sequence: Sequence) -> None:
        """Compute and score its prompt here after all. Only between steps."""
        sequence.handed_over = False
        self.stop_receiving(sequence)
        if sequence.place == "running":
            self._preempt(sequence)

    @property
    def queued(self) -> int:
        return len(self.sequences) - len(self.running) - len(self.retained)

    def preempt_all(self) -> None:
        while self.running:
            self._preempt(self.running[-1])

    def schedule(self) -> list[Chunk]:
        preempted = self._grow_running()
        budget = self._max_batched_tokens
        # Decodes go first, so that a long prompt slows running streams but never stops them.
        prefilling = []
        for sequence in self.running:
            if sequence.source:
                continue
            if sequence.computed < len(sequence.tokens) - 1:
                prefilling.append(sequence)
            elif budget:
                budget -= self._plan(sequence, 1)
        for sequence in prefilling:
            if budget:
                budget -= self._plan(sequence, budget)
        while budget and self.waiting and len(self.running) < self._max_num_seqs:
            sequence = self.waiting[0]
            if (preempted and self.running) or not self._start(sequence):
                break
            if sequence.source:
                self.to_receive.append(sequence)
            else:
                budget -= self._plan(sequence, budget)
        return [chunk for _, chunk in self._in_flight]

    def complete(self, results: list[Result]) -> list[Output]:
        outputs = []
        in_flight, self._in_flight = self._in_flight, []
        for (sequence, chunk), result in zip(in_flight, results, strict=True):
            if (
                chunk.start < sequence.prompt_len
                or not chunk.samples
                or chunk.end - chunk.start > 1
            ):
                self.totals.prefilled_tokens += chunk.end - chunk.start
            self.totals.generated_tokens += result.token is not None
            if sequence.place != "running":
                continue  # finished while the step was in flight
            if result.prompt_scores:
                sequence.prompt_scores[chunk.start :] = result.prompt_scores
            if result.error or chunk.end == len(sequence.tokens):
                outputs.append(self._advance(sequence, result))
        return outputs

    def _advance(self, sequence: Sequence, result: Result) -> Output:
        extra: Extra = {}
        if result.error:
            self.pool.unpublish(sequence.blocks)  # a NaN may have spread to earlier positions
            self.finish(sequence.id)
            return sequence, None, {"finish": "error", "error": result.error}
        tokens, sampling = sequence.tokens, sequence.sampling
        if len(tokens) == sequence.prompt_len:
            extra["cached_tokens"] = sequence.cached_tokens or 0
            if sequence.scores_prompt:
                extra["prompt_scores"], sequence.prompt_scores = sequence.prompt_scores, []
        if sequence.retains:
            self._move(sequence, "retained")
            return sequence, None, extra
        if result.token is not None:
            tokens.append(result.token)
        if result.score:
            extra["score"] = result.score
        reason: EndReason | None = None
        if result.token in sampling.stop_token_ids:
            reason = "stop"
        elif (
            len(tokens) - sequence.prompt_len >= sampling.max_tokens
            or len(tokens) >= self.max_model_len
        ):
            reason = "length"
        if reason:
            extra["finish"] = reason
            self.finish(sequence.id)
        return sequence, result.token, extra or None

    def _grow_running(self) -> bool:
        """Give each running sequence room for its newest token. Returns whether that cost a preemption."""
        preempted = False
        for sequence in [s for s in self.running if len(s.tokens) > len(s.blocks) * BLOCK_SIZE]:
            while sequence.place == "running":
                if block := self.pool.take([], 1):
                    sequence.blocks += block
                    break
                self._preempt(self.running[-1])
                self.totals.preemptions += 1
                preempted = True
        return preempted

    def _start(self, sequence: Sequence) -> bool:
        # The last token is always computed, for its logits; scoring a prompt needs all of them.
        reusable = 0 if sequence.scores_prompt else (len(sequence.tokens) - 1) // BLOCK_SIZE
        cached = self.pool.lookup(sequence.hashes(0, reusable))
        blocks = self.pool.take(cached, -(-len(sequence.tokens) // BLOCK_SIZE) - len(cached))
        if blocks is None:
            return False
        sequence.blocks, sequence.cache_epoch, sequence.published = (
            blocks,
            self.pool.cache_epoch,
            len(cached),
        )
        sequence.computed = len(cached) * BLOCK_SIZE
        if sequence.cached_tokens is None:
            sequence.cached_tokens = min(sequence.computed, sequence.prompt_len)
            if not sequence.source:  # else the prefill worker has counted this prompt
                self.totals.prompt_tokens += sequence.prompt_len
                self.totals.cached_tokens += sequence.cached_tokens
        self._move(sequence, "running")
        return True

    def _plan(self, sequence: Sequence, budget: int) -> int:
        tokens, sampling, start = sequence.tokens, sequence.sampling, sequence.computed
        end = sequence.computed = min(len(tokens), start + budget)
        samples = end == len(tokens) and sampling.max_tokens > 0
        chunk = Chunk(
            tokens,
            sequence.prompt_len,
            start,
            end,
            sequence.blocks,
            sampling,
            sequence.choice,
            samples,
        )
        chunk.scores_prompt, chunk.grammar = sequence.scores_prompt, sequence.grammar
        self._in_flight.append((sequence, chunk))
        # A step always runs to its end, so its blocks are published now. That is how the n choices
        # of a prompt, which start in one step, share its prefill.
        full = end // BLOCK_SIZE
        if full > sequence.published and sequence.cache_epoch == self.pool.cache_epoch:
            for index, prefix in enumerate(
                sequence.hashes(sequence.published, full), sequence.published
            ):
                self.pool.publish(sequence.blocks[index], prefix)
            sequence.published = full
        return end - start

    def _preempt(self, sequence: Sequence) -> None:
        self._move(sequence, "waiting")
        self._free(sequence)

    def _free(self, sequence: Sequence) -> None:
        self.pool.release(sequence.blocks)
        # A new list, since the step in flight may be reading the old one.
        sequence.blocks, sequence.computed = [], 0

    def _move(self, sequence: Sequence, place: Place) -> None:
        queues = {"waiting": self.waiting, "running": self.running, "retained": self.retained}
        if (queue := queues.get(sequence.place)) is not None:
            del queue[bisect_left(queue, sequence.order, key=_ORDER)]
        if (queue := queues.get(place)) is not None:
            insort(queue, sequence, key=_ORDER)
        sequence.place = place
