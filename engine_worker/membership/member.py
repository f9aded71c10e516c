"""A worker's side of the intent: what it admits, when it freezes, and what it reports.

`adopt` takes effect at once, even while a step is in flight. `settle` runs between steps, and only
it moves the applied epoch, so a report never promises more than the engine has done.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace

from engine_worker.scheduling.scheduler import Scheduler
from engine_worker.scheduling.sequence import Sequence, SequenceId
from readiness.records import Intent, Model, Report, WeightsId
from tidegate.protocol.commands import Submit
from tidegate.protocol.messages import Refusal
from tidegate.protocol.sampling import EndReason


class Member:
    def __init__(
        self,
        scheduler: Scheduler,
        model: Model,
        boot_fingerprint: str,
        max_waiting: int,
        on_end: Callable[[Sequence, EndReason, str], None],
    ) -> None:
        self.scheduler = scheduler
        self.model = model
        self.intent = Intent()
        self.weights = WeightsId(fingerprint=boot_fingerprint)  # the live ones, and their label
        self.applied = 0
        self.frozen = False
        self.draining = False
        # When Redis last showed this worker without a lease. A pause from before then may have returned
        # without it, so it must freeze rather than go on to drain.
        self.absent_at = 0
        self._max_waiting = max_waiting
        self._on_end = on_end
        self._recomputed = 0
        self._stale = True
        self._parked: dict[
            SequenceId, Sequence
        ] = {}  # admitted during a pause, they wait for its end

    def holds(self, weights: WeightsId) -> bool:
        return (self.weights.generation, self.weights.fingerprint) == (
            weights.generation,
            weights.fingerprint,
        )

    @property
    def current(self) -> bool:
        """Whether the live weights are those of the newest intent."""
        return self.intent.model == self.model and self.holds(self.intent.weights)

    @property
    def may_sample(self) -> bool:
        return not self.frozen and not self._stale

    def report(self, base: Report) -> Report:
        """As of the last `settle`, so that a commit that is due doesn't look like a missed one."""
        known = not self._stale or self.weights.generation > 0
        return replace(
            base,
            state="stale" if self._stale else "draining" if self.draining else "serving",
            epoch=self.applied,
            frozen=self.frozen,
            generation=self.weights.generation if known else None,
            version=self.weights.version,
        )

    def adopt(self, intent: Intent) -> None:
        previous, self.intent = self.intent, intent
        if intent.abort_epoch > previous.epoch:
            self.end(list(self.scheduler.sequences), "abort")

    def committed(self, weights: WeightsId) -> None:
        self.weights = weights
        self.scheduler.pool.clear_cache()
        for sequence in self.scheduler.sequences.values():
            if sequence.handed_over and not sequence.output_len:
                self.scheduler.forget_handoff(sequence)

    def settle(self) -> None:
        intent, scheduler = self.intent, self.scheduler
        self._stale = not self.current
        if self.current:
            self.weights = intent.weights
        if not intent.pause:
            self.frozen = False
            while self._parked:
                scheduler.release(self._parked.popitem()[1])
        elif (
            intent.pause != "wait"
            or intent.pause_epoch <= self.absent_at
            or self._stale
            # A prompt to hand off would only wait for the resume, and may lack blocks until then.
            or not (
                scheduler.running or any(not sequence.retains for sequence in scheduler.waiting)
            )
        ):
            self.frozen = True
        # A frozen worker can't finish what it holds, so one that is leaving gives it back.
        if self._stale or (self.draining and self.frozen):
            self.end(list(scheduler.sequences), "moved")
        # Under `wait`, the requests that are finishing would fill the cache again.
        if intent.recompute_epoch > self._recomputed and (self.frozen or not intent.pause):
            self._recomputed = intent.recompute_epoch
            scheduler.preempt_all()
            scheduler.pool.clear_cache()
        if intent.reset_epoch > self.applied:
            scheduler.pool.clear_cache()
        self.end(
            [s.id for s in scheduler.retained if s.cache_epoch != scheduler.pool.cache_epoch],
            "moved",
        )
        self.applied = intent.epoch

    def refusal(self, submit: Submit, already_held: int = 0) -> Refusal | None:
        scheduler, pause = self.scheduler, self.intent.pause
        if pause == "abort" or (pause == "wait" and not submit.continuation):
            return Refusal("paused", "the fleet is paused")
        if self._stale or self.draining or submit.generation > self.intent.weights.generation:
            return Refusal("unavailable", "the worker is stale or shutting down")
        longest = max(
            len(submit.prompts[choice.prompt]) + len(choice.output) for choice in submit.choices
        )
        if longest + bool(submit.sampling.max_tokens) > scheduler.max_model_len:
            message = f"{longest} tokens leave no room in this worker's context of {scheduler.max_model_len}"
            return Refusal("invalid", message, "prompt")
        waiting = scheduler.queued - already_held
        if waiting + len(submit.choices) > self._max_waiting and not submit.continuation:
            return Refusal(
                "overloaded", f"the queue is at its limit of {self._max_waiting} choices"
            )
        return None

    def hold(self, link: str, submit: Submit, now: float) -> list[Sequence]:
        """Own a request's choices, so that an abort finds them, without running them yet."""
        sequences = []
        for start in submit.choices:
            prompt = submit.prompts[start.prompt]
            sequence = Sequence(
                (link, start.key), prompt + start.output, len(prompt), submit.sampling, start.choice
            )
            sequence.priority, sequence.cache_salt, sequence.arrived_at = (
                submit.priority,
                submit.cache_salt,
                now,
            )
            sequence.retains = submit.handoff == "give"
            self.scheduler.add(sequence)
            sequences.append(sequence)
        return sequences

    def admit(self, sequences: list[Sequence]) -> None:
        for sequence in sequences:
            if self.intent.pause and sequence.place == "held":
                self._parked[sequence.id] = sequence
            else:
                self.scheduler.release(sequence)

    def take_over(self, ids: list[SequenceId], source: str | None, generation: int) -> None:
        """Let the choices of one prompt go on, the first by pulling the KV that the others then share."""
        sequences = [sequence for id in ids if (sequence := self.scheduler.sequences.get(id))]
        if source and sequences and generation == self.weights.generation:
            for sequence in sequences:
                sequence.handed_over = True
            sequences[0].source, sequences[0].followers = source, sequences[1:]
            del sequences[1:]
        self.admit(sequences)

    def end(self, ids: Iterable[SequenceId], reason: EndReason) -> None:
        for id in ids:
            if sequence := self.scheduler.sequences.get(id):
                stage = sequence.stage
                self._parked.pop(id, None)
                self.scheduler.finish(id)
                self._on_end(sequence, reason, stage)
