"""A worker's side of the intent: what it admits, when it freezes, and what it reports. No I/O.

`adopt` takes effect at once, even while a step is in flight. `settle` applies an intent only with
none in flight, and only it moves the applied epoch. `states.py` has the states and their theory.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace

from engine_worker.membership import admission
from engine_worker.membership.memory import Memory
from engine_worker.membership.states import Event, States
from engine_worker.scheduling.queue import SequenceQueue
from engine_worker.scheduling.sequence import Sequence
from engine_worker.scheduling.step import SequenceId
from engine_worker.updates.held_adapters import HeldAdapters
from readiness.changes import Snapshot
from readiness.records import Intent, MemoryState, Model, Report, WeightsId, WorkerState
from tidegate.protocol.commands import Submit
from tidegate.protocol.messages import Refusal
from tidegate.protocol.sampling import EndReason


class Member:
    def __init__(
        self,
        queue: SequenceQueue,
        model: Model,
        boot_fingerprint: str,
        max_waiting: int,
        on_end: Callable[[Sequence, EndReason, str], None],
        sleep_obstacle: str | None = None,
        adapters: HeldAdapters | None = None,
    ) -> None:
        """`on_end` is told of each sequence that `end` ends, and of the stage that it was in."""
        self.queue = queue
        self.model = model
        self.intent = Intent()
        self.weights = WeightsId(fingerprint=boot_fingerprint)  # the live ones, and their label
        self.states = States()
        self.memory = Memory(sleep_obstacle)
        self.adapters = adapters  # None if it takes none
        self._max_waiting = max_waiting
        self._on_end = on_end
        self._settled_intent = Intent()
        self._recomputed_epoch = 0  # of the last request to drop all KV that it has met
        self._absent_at = 0  # when Redis last showed this worker without a lease
        self._awaiting_resume: dict[SequenceId, Sequence] = {}
        # Those of them that have lost their worker during a `wait` pause, and may yet finish here.
        self._to_finish: set[SequenceId] = set()

    @property
    def applied(self) -> int:
        """The epoch of the last `settle`."""
        return self._settled_intent.epoch

    @property
    def frozen(self) -> bool:
        return self.states.pause == "frozen"

    @property
    def current(self) -> bool:
        """Whether the live weights are those of the newest intent."""
        return self.intent.model == self.model and self.weights.same_tensors(self.intent.weights)

    @property
    def needs_weights(self) -> bool:
        is_behind = self.intent.model == self.model and not self.current
        return is_behind and self.may_catch_up and self.states.routing != "exiting"

    @property
    def may_catch_up(self) -> bool:
        """Not before the fleet wakes: until then, its trainer is likely to send other weights."""
        return self.has_staging and not self.memory.wanted(self.intent)

    @property
    def has_staging(self) -> bool:
        return max(self.memory.state, self.memory.wanted(self.intent)) <= MemoryState.NO_KV_CACHE

    @property
    def why_no_staging(self) -> str | None:
        """None if the staging buffers are there, or on their way back."""
        if self.memory.wanted(self.intent) > MemoryState.NO_KV_CACHE:
            return "the weights are asleep"
        if not self.has_staging and self.memory.has_failed_at(self.intent):
            return f"it could not wake: {self.memory.error}"
        return None

    @property
    def may_sample(self) -> bool:
        states = self.states
        return states.pause == "running" and states.weights == "fresh" and not self.memory.state

    @property
    def is_steady(self) -> bool:
        """Whether `settle` and `take_due_memory` would leave the batch and the engine alone."""
        if self.intent is not self._settled_intent or self.intent.pause or self.has_adapter_news:
            return False
        return self.may_sample and self.current and self.memory.next_state(self.intent) is None

    @property
    def has_adapter_news(self) -> bool:
        return self.adapters is not None and self.adapters.has_news

    @property
    def keeps_kv(self) -> bool:
        """Whether it is frozen by a `keep` pause whose caller asked not to clear the cache."""
        intent = self.intent
        asked = intent.pause == "keep" and intent.recompute_epoch < intent.pause_epoch
        # A commit that it hears of together with the pause was made before that returned.
        return asked and self.frozen and self.applied >= intent.pause_epoch

    @property
    def room(self) -> int:
        """As `SequenceQueue.room`, for a worker that may take no requests."""
        if self.intent.pause or self.states.weights == "stale":
            return 0
        if self.states.routing != "routed":
            return -len(self.queue.waiting)
        return self.queue.room

    # Following the intent

    def adopt(self, intent: Intent, *, drained: bool = False) -> None:
        self.states.handle("drain" if drained else "undrain")
        previous = self.intent
        self.intent = intent
        if intent.abort_epoch > previous.epoch:
            self.end(list(self.queue.sequences), "abort")

    def note_snapshot(self, own_report: Report, fleet: Snapshot, trusted: bool) -> bool:
        """Returns whether there is something new to settle."""
        stored = fleet.reports.get(own_report.id)
        if not stored:
            self._absent_at = fleet.now
        if trusted and stored == own_report and not stored.frozen:
            self.states.handle("report_read_back")
        return self.memory.note_time(fleet.now) or not stored or self.states.pause == "thawed"

    def committed(self, weights: WeightsId) -> None:
        """The engine's tensors have been replaced, so running sequences are computed again."""
        self.weights = weights
        if self.keeps_kv:
            self.queue.clear_cache()
            # A half-scored prompt would get scores of two versions under one label.
            for sequence in self.queue.running[::-1]:
                if sequence.scores_prompt:
                    self.queue.preempt(sequence)
        else:
            self.queue.drop_all_kv()
        self.queue.forget_handoffs()

    def settle(self, *, can_report: bool = True) -> None:
        if self.intent is not self._settled_intent or self.has_adapter_news:
            self._settle_adapters()
        states = self.states
        current = self.current
        if current:
            self.weights = self.intent.weights  # takes up the label
        # A sleep can end without this worker's memory, if it failed to get that back.
        lacks_memory = self.memory.state > 0 and not self.intent.sleep
        states.handle("caught_up" if current and not lacks_memory else "fell_behind")

        event = self._pause_event(can_report)
        states.handle(event)
        if event == "no_pause":
            self._resume(list(self._awaiting_resume))
        elif event == "moved_work" and states.pause == "running":
            self._resume(list(self._to_finish))
            # They fill the cache again, so if this pause clears it, that must be done anew.
            self._recomputed_epoch = min(self._recomputed_epoch, self.intent.pause_epoch - 1)

        # Neither a stale worker nor one that leaves while frozen will finish what it holds.
        if states.weights == "stale" or (states.routing == "exiting" and self.frozen):
            self.end(list(self.queue.sequences), "moved")
        self._clear_cache_if_asked()
        self._settled_intent = self.intent

    def report(self, identity: Report) -> Report:
        """As of the last `settle`, so that a commit that is due doesn't look like a missed one."""
        fleet_knows_weights = self.states.weights == "fresh" or self.weights.generation > 0
        return replace(
            identity,
            state=self._reported_state(),
            epoch=self.applied,
            frozen=self.frozen,
            memory=self.memory.report(),
            generation=self.weights.generation if fleet_knows_weights else None,
            version=self.weights.version,
            adapters=self.adapters.report(self.intent) if self.adapters else None,
        )

    def _settle_adapters(self) -> None:
        """An old generation goes even if the new one is missing. Its requests then move."""
        if self.adapters:
            live = self.adapters.settle(self.intent)
            lacking = {each.name for each in self.intent.adapters} - {each.name for each in live}
            self.end(self.queue.set_adapters(live, lacking, keeps_kv=self.keeps_kv), "moved")

    def _reported_state(self) -> WorkerState:
        if self.states.weights == "stale":
            return "stale"
        return "serving" if self.states.routing == "routed" else "draining"

    def _pause_event(self, can_report: bool) -> Event:
        intent = self.intent
        if not intent.pause:
            return "no_pause"
        if self.states.weights == "stale":
            return "no_work"
        if self._to_finish and intent.finishing and (can_report or self.may_sample):
            return "moved_work"
        if intent.pause != "wait":
            return "no_work"
        # While this worker had no lease, the pause may have returned without waiting for it.
        if not intent.finishing and intent.pause_epoch <= self._absent_at:
            return "no_work"
        # A prompt to hand off would only wait for the resume, and may lack blocks until then.
        will_decode = any(not sequence.prefill_only for sequence in self.queue.waiting)
        return "own_work" if self.queue.running or will_decode else "no_work"

    def _resume(self, ids: list[SequenceId]) -> None:
        for id in ids:
            self.queue.enqueue(self._awaiting_resume.pop(id))
        self._to_finish.clear()

    def _clear_cache_if_asked(self) -> None:
        queue = self.queue
        # Under `wait`, the requests that are still finishing would fill the cache again.
        still_finishing = bool(self.intent.pause) and not self.frozen
        if self.intent.recompute_epoch > self._recomputed_epoch and not still_finishing:
            self._recomputed_epoch = self.intent.recompute_epoch
            queue.drop_all_kv()
        if self.intent.reset_epoch > self.applied:
            queue.clear_cache()
        outdated = [each.id for each in queue.retained if each.cache_epoch != queue.cache_epoch]
        self.end(outdated, "moved")

    # Sleep

    def take_due_memory(self, *, staging_in_use: bool) -> MemoryState | None:
        """The next change of memory, right after `settle`. `memory.end_change` must follow."""
        target = self.memory.next_state(self.intent)
        if target is None:
            return None
        if target > self.memory.state:
            may_sample_again = not self.frozen or self.intent.finishing
            if may_sample_again or (staging_in_use and target > MemoryState.NO_KV_CACHE):
                return None
            self.queue.drop_all_kv()
            self.end([each.id for each in self.queue.retained], "moved")
        if target == MemoryState.NO_WEIGHTS:
            self.committed(WeightsId(fingerprint="dropped"))
            self.settle()
        self.memory.begin_change(target, self.intent)
        return target

    # Requests

    def refusal(self, submit: Submit, already_held: int = 0) -> Refusal | None:
        pause = self.intent.pause
        if pause == "abort" or (pause == "wait" and not submit.continuation):
            return Refusal("paused", "the fleet is paused")
        is_behind = submit.generation > self.intent.weights.generation
        if is_behind or self._reported_state() != "serving":
            return Refusal("unavailable", "the worker is stale or draining")
        return admission.refusal(self.queue, submit, self._max_waiting, already_held)

    def hold(self, link: str, submit: Submit, now: float) -> list[Sequence]:
        """Own a request's choices, so that an abort finds them, without running them yet."""
        sequences = admission.sequences_of(link, submit, now, self.queue.adapters)
        for sequence in sequences:
            self.queue.add(sequence)
        return sequences

    def admit(self, sequences: list[Sequence], *, moved: bool = False) -> None:
        """Let held sequences run, now or after the pause. `moved` ones began on another worker."""
        for sequence in sequences:
            if self.intent.pause and sequence.state == "held":
                self._awaiting_resume[sequence.id] = sequence
                if moved:
                    self._to_finish.add(sequence.id)
            else:
                self.queue.enqueue(sequence)

    def take_over(self, ids: list[SequenceId], url: str | None, generation: int) -> None:
        """Admit the choices of a prompt that has been to a prefill worker."""
        sequences = [self.queue.sequences[id] for id in ids if id in self.queue.sequences]
        if sequences and url and generation == self.weights.generation:
            self.queue.expect_handoff(sequences, url)
            self.admit(sequences[:1])
        else:
            self.admit(sequences)

    def give_back(self, link: str, choices: int) -> None:
        if self.room < 0:
            is_leaving = self.states.routing != "routed"
            wanted = min(choices, -self.room)
            ids = admission.movable(self.queue, link, wanted, is_leaving=is_leaving)
            self.end(ids, "requeued")

    def end(self, ids: Iterable[SequenceId], reason: EndReason) -> None:
        """Unknown ids are ignored: an abort may cross its choice's last token."""
        for id in ids:
            sequence = self.queue.sequences.get(id)
            if sequence:
                stage = sequence.stage
                self._awaiting_resume.pop(id, None)
                self._to_finish.discard(id)
                self.queue.finish(id)
                self._on_end(sequence, reason, stage)
