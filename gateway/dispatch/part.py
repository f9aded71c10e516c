"""The choices of a request that go to one worker: all of them, unless a list of prompts is spread.

A part feeds events to the placement's state machine and carries out the actions that come back.
Links call its `on_` methods as messages arrive, and output goes straight on to its request.
"""

import time
from typing import Protocol

from gateway.dispatch import placement
from gateway.dispatch.failing import failing_alone
from gateway.dispatch.link import WorkerLink
from gateway.dispatch.placement import Phase, Placement, Policy, Situation, Transition
from gateway.dispatch.remote import Origin, RemoteDecode, RemotePrefill, can_hand_off
from gateway.dispatch.timeline import Move, MoveCause, Timeline
from gateway.dispatch.workers import ServedModel, Workers
from gateway.text.choice import Choice
from gateway.valid_request import ValidRequest
from tidegate.protocol.messages import Refusal, Step
from tidegate.protocol.sampling import EndReason, Extra
from tidegate.runtime.errors import ApiError

# A request that fits no worker's free KV blocks would otherwise go round for ever.
_MOST_REQUEUES = 3


class Whole(Protocol):
    """The request, as its parts see it."""

    valid: ValidRequest
    model: ServedModel
    workers: Workers
    policy: Policy
    timeline: Timeline
    unshown: dict[Choice, None]  # an ordered set of the choices that have new output

    def accepts_weights(self, generation: int, version: str) -> bool: ...
    def push_with(self, choice: Choice, step: Step, token: int | None, extra: Extra) -> bool: ...
    def may_be_partial_at_pause(self, choice: Choice) -> bool: ...
    def cut_short(self, choice: Choice, reason: EndReason) -> None: ...
    def flush(self) -> None: ...
    def wake(self) -> None: ...
    def on_part_accepted(self) -> None: ...
    def on_part_finished(self) -> None: ...
    def on_paused(self) -> None: ...
    def fail(self, error: ApiError) -> None: ...
    def fail_after_output(self, error: ApiError) -> None: ...
    def fail_unexpectedly(self) -> None: ...


class Part:
    def __init__(
        self, whole: Whole, valid: ValidRequest, choices: list[Choice], worker: str | None = None
    ) -> None:
        """`valid` has only this part's prompts. `worker` is the one to try first."""
        self.placement = Placement()
        self.flush = whole.flush  # a method would be one more call for every token
        self._whole = whole
        self._workers = whole.workers
        self._unshown = whole.unshown
        self._valid = valid
        self._choices = choices
        self._open_choices = len(choices)
        self._preferred = worker
        self._decode: RemoteDecode | None = None
        self._prefill: RemotePrefill | None = None
        self._generation = 0  # that sampled its last token
        self._move: Move | None = None  # the last, until a worker has gone on with it

    @property
    def links(self) -> list[WorkerLink]:
        return [remote.link for remote in (self._decode, self._prefill) if remote]

    def place_if_unplaced(self) -> None:
        if self.placement.phase is Phase.UNPLACED:
            self._follow(placement.place(self.placement, self._situation(), self._whole.policy))

    def end(self) -> None:
        """Queues the aborts, and awaits nothing."""
        if self.placement.phase is not Phase.ENDED:
            self._become(placement.end(self.placement))
        if self._prefill:
            self._prefill.close()
            self._prefill = None  # it refers back to this part
        self._leave_decoder()

    def on_paused(self) -> None:
        self._whole.on_paused()

    def accepts_step(self, step: Step) -> bool:
        return self._whole.accepts_weights(step.generation, step.version)

    def fail_unexpectedly(self) -> None:
        self._whole.fail_unexpectedly()

    # From the decode worker's link

    def on_accepted(self) -> None:
        try:
            assert self._decode
            if self._move:  # a worker of an older release will say no more of it
                self._move.resumed_at = time.monotonic()
            can_prefill = self.placement.phase is Phase.RESERVING and bool(self._prefill_links())
            epoch = self._decode.link.epoch
            self._follow(placement.decoder_accepted(self.placement, epoch, can_prefill))
        except BaseException:
            self.fail_unexpectedly()

    @failing_alone
    def on_refused(self, refusal: Refusal) -> None:
        assert self._decode
        worker = self._decode.link.id
        self._whole.timeline.workers.remove(worker)
        self._leave_decoder()
        self._follow(placement.decoder_refused(self.placement, worker, refusal))

    def on_output(self, choice: Choice, step: Step, token: int | None, extra: Extra | None) -> None:
        """Runs for every token."""
        try:
            if self._valid.weight_version and not self.accepts_step(step):
                return
            self._generation = step.generation
            if extra and "prefill_seconds" in extra:
                self._note_first_output(extra["prefill_seconds"])
            if step.version != choice.version and token is not None:
                self._begin_span(choice, step.version)
            if extra is None and token is not None:
                choice.push(token)
            elif not self._whole.push_with(choice, step, token, extra or {}):
                return
            self._unshown[choice] = None
            if choice.finish_reason:
                # If a stop string finished it, the worker doesn't know yet.
                self._finished(choice, tell_worker=not extra or "finish" not in extra)
        except BaseException:
            self.fail_unexpectedly()

    @failing_alone
    def on_end(self, choice: Choice, reason: EndReason) -> None:
        if reason == "moved":
            self._move_on("handed_over")
            self._follow(placement.decoder_handed_back(self.placement))
        elif reason == "requeued":
            self._move_on("requeued")
            self._follow(placement.decoder_gave_back(self.placement))
        elif reason == "error":
            message = "the worker failed on this request; its log has the cause"
            self._whole.fail_after_output(ApiError(500, message))
        elif reason == "abort" and not self._whole.may_be_partial_at_pause(choice):
            self.on_paused()  # only a pause makes a worker abort unasked
        else:
            self._whole.cut_short(choice, reason)
            self._finished(choice, tell_worker=False)
            self.flush()

    @failing_alone
    def on_lost(self) -> None:
        self._move_on("lost")
        self._follow(placement.decoder_lost(self.placement, self._whole.policy))

    def on_malformed(self, cause: str) -> None:
        message = f"the worker's message about this request is malformed: {cause}"
        self._whole.fail_after_output(ApiError(500, message))

    def _note_first_output(self, prefill_seconds: float) -> None:
        assert self._decode
        now = time.monotonic()
        self._whole.timeline.note_prefill(prefill_seconds, self._decode.link.id, now)
        if self._move:
            self._move.resumed_at = now
            self._move = None

    def _begin_span(self, choice: Choice, version: str) -> None:
        timeline = self._whole.timeline
        timeline.first_token_at = timeline.first_token_at or time.monotonic()
        if self._prefill:
            self._prefill.close()  # if the pull failed, its blocks are still held
        if choice in self._unshown:
            self.flush()  # a chunk has one label
        choice.begin_span(version)

    def _finished(self, choice: Choice, *, tell_worker: bool) -> None:
        self._open_choices -= 1
        if self._decode:
            self._decode.finish(choice, tell_worker=tell_worker)
        if not self._open_choices:
            self.end()
            self._whole.on_part_finished()

    def _move_on(self, cause: MoveCause) -> None:
        assert self._decode
        self._move = Move(cause, self._decode.link.id, left_at=time.monotonic())
        self._whole.timeline.moves.append(self._move)
        self._leave_decoder()

    # From the prefill worker's link, through RemotePrefill

    @failing_alone
    def on_prefill_accepted(self, epoch: int) -> None:
        self._follow(placement.prefill_accepted(self.placement, epoch))

    @failing_alone
    def on_prefill_refused(self, refusal: Refusal) -> None:
        assert self._prefill
        self._whole.timeline.workers.remove(self._prefill.link.id)
        self._follow(placement.prefill_refused(self.placement, refusal))

    def on_prefill_timed(self, seconds: float, worker: str) -> None:
        self._whole.timeline.note_prefill(seconds, worker, time.monotonic())

    @failing_alone
    def on_prefill_ended(self) -> None:
        self._follow(placement.prefill_ended(self.placement))

    # The state machine's shell

    def _situation(self) -> Situation:
        workers = self._workers
        decoders = workers.serving(self._whole.model.card)
        can_prefill = bool(self._prefill_links())
        all_refused = all(link.id in self.placement.refusals for link in decoders)
        return Situation(
            now=time.monotonic(),
            intent=workers.view.intent,
            decoders=[link.id for link in decoders],
            open_choices=self._open_choices,
            has_tokens=self._has_tokens(),
            can_prefill=can_prefill,
            decode_room=self._decode_room(decoders) if can_prefill else 0,
            why_unready=workers.why_unready() if all_refused else None,
            expects_link=all_refused and any(link.is_reopening for link in workers.links.values()),
        )

    def _decode_room(self, decoders: list[WorkerLink]) -> int:
        # Only a decode worker knows whether a request that has to wait is past its caller's limit.
        if self._valid.caller.max_waiting is not None:
            return self._workers.free_slots(decoders)
        return self._workers.room(decoders)

    def _follow(self, transition: Transition) -> None:
        state, action = transition
        self._become(state)
        match action:
            case placement.StartDecode(decoders, awaits_source):
                if self._preferred in decoders:
                    decoders = [self._preferred]
                self._preferred = None
                links = [self._workers.links[id] for id in decoders]
                self._decode = RemoteDecode(self, links, self._origin(), awaits_source)
                self._whole.timeline.workers.append(self._decode.link.id)
                self._whole.timeline.last_decoder = self._decode.link.id
            case placement.StartPrefill():
                self._prefill = RemotePrefill(self, self._prefill_links(), self._origin())
                self._whole.timeline.workers.append(self._prefill.link.id)
            case placement.GiveSource():
                assert self._decode
                self._decode.give_source(self._prefill)
            case placement.WaitForWorker():
                self._workers.waiting.add(self._whole.wake)
            case placement.Abort():
                self.on_paused()
            case placement.Fail():
                self._whole.fail(self._as_error(action))

    def _become(self, state: Placement) -> None:
        before = self.placement
        self.placement = state
        self._workers.promised += state.promised - before.promised
        if state.phase is Phase.UNPLACED and before.phase is not Phase.UNPLACED:
            self._whole.wake()
        if state.accepted and not before.accepted:
            self._whole.on_part_accepted()

    def _as_error(self, failure: placement.Fail) -> ApiError:
        if not failure.param:
            return ApiError(failure.status, failure.message, code=failure.code)
        callers_names = {"prompt": self._valid.prompt_param, "grammar": self._valid.grammar_param}
        param = callers_names.get(failure.param, failure.param)
        return ApiError(failure.status, f"{param}: {failure.message}", param, failure.code)

    def _origin(self) -> Origin:
        stays = self.placement.requeues >= _MOST_REQUEUES
        return Origin(self._valid, self._choices, self.placement.accepted, self._generation, stays)

    def _has_tokens(self) -> bool:
        return any(choice.tokens for choice in self._choices)

    def _prefill_links(self) -> list[WorkerLink]:
        if not can_hand_off(self._whole.valid) or self._has_tokens():
            return []
        return self._workers.serving(self._whole.model.card, prefill=True)

    def _leave_decoder(self) -> None:
        if self._decode:
            self._decode.close()
            self._decode = None
