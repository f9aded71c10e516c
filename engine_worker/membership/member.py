"""A worker's side of the intent: what it admits, when it freezes, and what it reports. No I/O.

`adopt` takes effect at once, even while a step is in flight. `settle` applies an intent only with
none in flight, and only it moves the applied epoch, so a report never promises more than the engine
has done.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace
from enum import Enum, auto

from engine_worker.membership.memory import Memory
from engine_worker.membership.queues import movable, queue_refusal
from engine_worker.scheduling.scheduler import Scheduler
from engine_worker.scheduling.sequence import Sequence, SequenceId, Siblings
from readiness.changes import Snapshot
from readiness.records import Depth, Intent, Model, Report, WeightsId, WorkerState
from tidegate.protocol.commands import Submit
from tidegate.protocol.messages import Refusal
from tidegate.protocol.prompts import UnreadPrompt
from tidegate.protocol.sampling import EndReason


class _Thaw(Enum):
    """A frozen worker may sample again within a `wait` pause, but only if that can't return first.

    So it reports that it isn't frozen, and waits until it reads that report back from Redis.
    """

    NONE = auto()
    REPORTED = auto()
    READ_BACK = auto()


class Member:
    def __init__(
        self,
        scheduler: Scheduler,
        model: Model,
        boot_fingerprint: str,
        max_waiting: int,
        on_end: Callable[[Sequence, EndReason, str], None],
        sleep_obstacle: str | None = None,
    ) -> None:
        """`on_end` is told of each sequence that `end` ends, and of the stage that it was in."""
        self.scheduler = scheduler
        self.model = model
        self.intent = Intent()
        self.weights = WeightsId(fingerprint=boot_fingerprint)  # the live ones, and their label
        self.applied = 0  # the epoch of the last `settle`
        self.frozen = False
        self.draining = False  # it is about to exit
        self.drained = False  # an operator has taken it out of routing
        self.memory = Memory(sleep_obstacle)
        self._settled_intent: Intent | None = None
        self._absent_at = 0  # when Redis last showed this worker without a lease
        self._max_waiting = max_waiting
        self._on_end = on_end
        self._recomputed = 0
        self._stale = True
        self._awaiting_resume: dict[SequenceId, Sequence] = {}
        # Those of them that have lost their worker during a `wait` pause, and may yet finish here.
        self._to_finish: set[SequenceId] = set()
        self._thaw = _Thaw.NONE

    @property
    def current(self) -> bool:
        """Whether the live weights are those of the newest intent."""
        return self.intent.model == self.model and self.weights.same_tensors(self.intent.weights)

    @property
    def needs_weights(self) -> bool:
        is_stale = self.intent.model == self.model and not self.current
        return is_stale and self.may_catch_up and not self.draining

    @property
    def may_catch_up(self) -> bool:
        """Not before the fleet wakes: until then, its trainer is likely to send other weights."""
        return self.has_staging and not self.memory.wanted(self.intent)

    @property
    def has_staging(self) -> bool:
        return max(self.memory.depth, self.memory.wanted(self.intent)) <= Depth.NO_KV_CACHE

    @property
    def why_no_staging(self) -> str | None:
        """None if the staging buffers are there, or on their way back."""
        if self.memory.wanted(self.intent) > Depth.NO_KV_CACHE:
            return "the weights are asleep"
        if not self.has_staging and self.memory.has_failed_at(self.intent):
            return f"it could not wake: {self.memory.error}"
        return None

    @property
    def may_sample(self) -> bool:
        if self.frozen or self._stale or self.memory.depth:
            return False
        return self._thaw is _Thaw.NONE

    @property
    def is_steady(self) -> bool:
        """Whether `settle` and `take_due_depth` would leave the batch and the engine alone."""
        if self.intent is not self._settled_intent or self.intent.pause:
            return False
        return self.may_sample and self.current and self.memory.next_depth(self.intent) is None

    @property
    def keeps_kv(self) -> bool:
        """Whether it is frozen by a `keep` pause whose caller asked not to clear the cache."""
        intent = self.intent
        asked = intent.pause == "keep" and intent.recompute_epoch < intent.pause_epoch
        # A commit that it hears of together with the pause was made before that returned.
        return asked and self.frozen and self.applied >= intent.pause_epoch

    @property
    def room(self) -> int:
        """As `Scheduler.room`, for a worker that may take no requests."""
        if self.intent.pause or self._stale:
            return 0
        if self.draining or self.drained:
            return -len(self.scheduler.waiting)
        return self.scheduler.room

    # Following the intent

    def adopt(self, intent: Intent) -> None:
        previous = self.intent
        self.intent = intent
        if intent.abort_epoch > previous.epoch:
            self.end(list(self.scheduler.sequences), "abort")

    def note_snapshot(self, own_report: Report, fleet: Snapshot, trusted: bool) -> bool:
        """Returns whether there is something new to settle."""
        stored = fleet.reports.get(own_report.id)
        if not stored:
            self._absent_at = fleet.now
        if self._thaw is _Thaw.REPORTED and trusted and stored == own_report and not stored.frozen:
            self._thaw = _Thaw.READ_BACK
        return self.memory.note_time(fleet.now) or not stored or self._thaw is _Thaw.READ_BACK

    def committed(self, weights: WeightsId) -> None:
        """The engine's tensors have been replaced, so running sequences are computed again."""
        self.weights = weights
        if self.keeps_kv:
            self.scheduler.pool.clear_cache()
            self.scheduler.restart_scoring()
        else:
            self.scheduler.drop_all_kv()
        self.scheduler.forget_handoffs()

    def settle(self, *, can_report: bool = True) -> None:
        # A sleep can end without this worker's memory, if it failed to get that back.
        self._stale = not self.current or (self.memory.depth > 0 and not self.intent.sleep)
        if self.current:
            self.weights = self.intent.weights  # takes up the label
        if not self.intent.pause:
            self._resume(list(self._awaiting_resume))
        elif self._has_moved_requests_to_finish() and (can_report or self.may_sample):
            self._finish_moved_requests()
        elif self._thaw is not _Thaw.NONE or not self._may_finish_first():
            self.frozen = True
            self._thaw = _Thaw.NONE
        # Neither a stale worker nor one that leaves while frozen will finish what it holds.
        if self._stale or (self.draining and self.frozen):
            self.end(list(self.scheduler.sequences), "moved")
        self._clear_cache_if_asked()
        self.applied = self.intent.epoch
        self._settled_intent = self.intent

    def report(self, identity: Report) -> Report:
        """As of the last `settle`, so that a commit that is due doesn't look like a missed one."""
        fleet_knows_weights = not self._stale or self.weights.generation > 0
        return replace(
            identity,
            state=self._state(),
            epoch=self.applied,
            frozen=self.frozen,
            memory=self.memory.report(),
            generation=self.weights.generation if fleet_knows_weights else None,
            version=self.weights.version,
        )

    def _state(self) -> WorkerState:
        if self._stale:
            return "stale"
        return "draining" if self.draining or self.drained else "serving"

    def _resume(self, ids: list[SequenceId]) -> None:
        self.frozen = False
        self._thaw = _Thaw.NONE
        for id in ids:
            self.scheduler.enqueue(self._awaiting_resume.pop(id))
        self._to_finish.clear()

    def _has_moved_requests_to_finish(self) -> bool:
        return bool(self._to_finish) and self.intent.finishing and not self._stale

    def _finish_moved_requests(self) -> None:
        if self.frozen:
            self.frozen = False
            self._thaw = _Thaw.REPORTED
        elif self._thaw is not _Thaw.REPORTED:
            self._resume(list(self._to_finish))
            # They fill the cache again, so if this pause clears it, that must be done anew.
            self._recomputed = min(self._recomputed, self.intent.pause_epoch - 1)

    def _may_finish_first(self) -> bool:
        """Whether a `wait` pause still has requests to wait for."""
        if self.intent.pause != "wait" or self._stale:
            return False
        # While this worker had no lease, the pause may have returned without waiting for it.
        if not self.intent.finishing and self.intent.pause_epoch <= self._absent_at:
            return False
        # A prompt to hand off would only wait for the resume, and may lack blocks until then.
        will_decode = any(not sequence.prefill_only for sequence in self.scheduler.waiting)
        return bool(self.scheduler.running) or will_decode

    def _clear_cache_if_asked(self) -> None:
        scheduler = self.scheduler
        # Under `wait`, the requests that are still finishing would fill the cache again.
        still_finishing = bool(self.intent.pause) and not self.frozen
        if self.intent.recompute_epoch > self._recomputed and not still_finishing:
            self._recomputed = self.intent.recompute_epoch
            scheduler.drop_all_kv()
        if self.intent.reset_epoch > self.applied:
            scheduler.pool.clear_cache()
        cache_epoch = scheduler.pool.cache_epoch
        outdated = [each.id for each in scheduler.retained if each.cache_epoch != cache_epoch]
        self.end(outdated, "moved")

    # Sleep

    def take_due_depth(self, *, staging_in_use: bool) -> Depth | None:
        """The next change of memory, right after `settle`. `memory.end_change` must follow."""
        depth = self.memory.next_depth(self.intent)
        if depth is None:
            return None
        if depth > self.memory.depth:
            may_sample_again = not self.frozen or self.intent.finishing
            if may_sample_again or (staging_in_use and depth > Depth.NO_KV_CACHE):
                return None
            self.scheduler.drop_all_kv()
            self.end([each.id for each in self.scheduler.retained], "moved")
        if depth == Depth.NO_WEIGHTS:
            self.committed(WeightsId(fingerprint="dropped"))
            self.settle()
        self.memory.begin_change(depth, self.intent)
        return depth

    # Requests

    def refusal(self, submit: Submit, already_held: int = 0) -> Refusal | None:
        pause = self.intent.pause
        if pause == "abort" or (pause == "wait" and not submit.continuation):
            return Refusal("paused", "the fleet is paused")
        is_behind = self._stale or submit.generation > self.intent.weights.generation
        if is_behind or self.draining or self.drained:
            return Refusal("unavailable", "the worker is stale or draining")
        context = self.scheduler.max_model_len
        longest = max(
            len(submit.prompts[each.prompt]) + len(each.output) for each in submit.choices
        )
        room_needed = 1 if submit.sampling.max_tokens else 0
        if longest + room_needed > context:
            message = f"{longest} tokens leave no room in this worker's context of {context}"
            return Refusal("invalid", message, "prompt")
        if submit.continuation:
            return None
        return queue_refusal(self.scheduler, submit, self._max_waiting, already_held)

    def hold(self, link: str, submit: Submit, now: float) -> list[Sequence]:
        """Own a request's choices, so that an abort finds them, without running them yet."""
        sequences = []
        siblings = Siblings([(link, start.key) for start in submit.choices], submit.stays)
        prompt_hashes: list[list[bytes]] = [[] for _ in submit.prompts]
        for start in submit.choices:
            prompt = submit.prompts[start.prompt]
            tokens, unread = _tokens_or_unread(prompt, start.output)
            sequence = Sequence(
                id=(link, start.key),
                tokens=tokens,
                unread=unread,
                prompt_len=len(prompt),
                sampling=submit.sampling,
                choice=start.choice,
                caller=submit.caller,
                priority=submit.priority if submit.caller.may_jump else 0,
                own_priority=submit.priority,
                siblings=siblings,
                cache_salt=submit.cache_salt,
                arrived_at=now,
                prefill_only=submit.handoff == "give",
                prompt_hashes=prompt_hashes[start.prompt],
            )
            self.scheduler.add(sequence)
            sequences.append(sequence)
        return sequences

    def admit(self, sequences: list[Sequence], *, moved: bool = False) -> None:
        """Let held sequences run, now or after the pause. `moved` ones began on another worker."""
        for sequence in sequences:
            if self.intent.pause and sequence.state == "held":
                self._awaiting_resume[sequence.id] = sequence
                if moved:
                    self._to_finish.add(sequence.id)
            else:
                self.scheduler.enqueue(sequence)

    def take_over(self, ids: list[SequenceId], source: str | None, generation: int) -> None:
        """Admit the choices of a prompt that has been to a prefill worker."""
        sequences = [self.scheduler.sequences[id] for id in ids if id in self.scheduler.sequences]
        if sequences and source and generation == self.weights.generation:
            self.scheduler.expect_handoff(sequences, source)
            self.admit(sequences[:1])
        else:
            self.admit(sequences)

    def give_back(self, link: str, choices: int) -> None:
        if self.room < 0:
            is_leaving = self.draining or self.drained
            wanted = min(choices, -self.room)
            self.end(movable(self.scheduler, link, wanted, is_leaving=is_leaving), "requeued")

    def end(self, ids: Iterable[SequenceId], reason: EndReason) -> None:
        """Unknown ids are ignored: an abort may cross its choice's last token."""
        for id in ids:
            sequence = self.scheduler.sequences.get(id)
            if sequence:
                stage = sequence.stage
                self._awaiting_resume.pop(id, None)
                self._to_finish.discard(id)
                self.scheduler.finish(id)
                self._on_end(sequence, reason, stage)


def _tokens_or_unread(
    prompt: list[int] | UnreadPrompt, output: list[int]
) -> tuple[list[int], UnreadPrompt | None]:
    if isinstance(prompt, UnreadPrompt):
        if not output:
            return [], prompt
        prompt = prompt.read()
    return (prompt + output if output else prompt), None
