"""The choices of a request that go to one worker: all of them, unless a list of prompts is spread.

An assignment feeds events to the placement's state machine, carries out the actions that come back,
and notes each transition on the request's timeline. No token passes through it.
"""

import time
from collections.abc import Callable

from gateway.dispatch import placement
from gateway.dispatch.link import WorkerLink
from gateway.dispatch.output import RequestOutput, failing_alone
from gateway.dispatch.placement import Departure, Phase, Placement, Situation, Transition
from gateway.dispatch.remote import Origin, RemoteDecode, RemotePrefill, can_hand_off
from gateway.dispatch.timeline import Move, Timeline
from gateway.dispatch.workers import Workers
from gateway.text.choice import Choice
from gateway.valid_request import ValidRequest
from tidegate.protocol.messages import Refusal
from tidegate.protocol.sampling import EndReason
from tidegate.runtime.errors import ApiError

# A request that fits no worker's free KV blocks would otherwise go round for ever.
_MOST_REQUEUES = 3


class Assignment:
    def __init__(
        self,
        valid: ValidRequest,
        choices: list[Choice],
        preferred_worker: str | None,
        workers: Workers,
        output: RequestOutput,
        timeline: Timeline,
        wake: Callable[[], None],
    ) -> None:
        """`valid` has only the prompts of these choices. `wake` wakes the request's own task."""
        self.placement = Placement()
        self._valid = valid
        self._choices = choices
        self._open_choices = len(choices)
        self._preferred = preferred_worker
        self._workers = workers
        self._output = output
        self._timeline = timeline
        self._wake = wake
        self._decode: RemoteDecode | None = None
        self._prefill: RemotePrefill | None = None
        self._move: Move | None = None  # the last, until a worker has gone on with it

    @property
    def links(self) -> list[WorkerLink]:
        return [remote.link for remote in (self._decode, self._prefill) if remote]

    def place_if_unplaced(self) -> None:
        if self.placement.phase is Phase.UNPLACED:
            self._follow(placement.place(self.placement, self._situation(), self._workers.policy))

    def end(self) -> None:
        """Queues the aborts, and awaits nothing."""
        if self.placement.phase is not Phase.ENDED:
            self._become(placement.end(self.placement))
        if self._prefill:
            self._prefill.close()
            self._prefill = None  # it refers back to this assignment
        if self._decode:
            self._decode.close()
            self._decode = None

    def fail_unexpectedly(self) -> None:
        self._output.fail_unexpectedly()

    # From the decode worker's link

    def on_accepted(self) -> None:
        try:
            assert self._decode
            if self._move:  # in case no output follows
                self._move.resumed_at = time.monotonic()
            can_prefill = self.placement.phase is Phase.RESERVING and bool(self._prefill_links())
            epoch = self._decode.link.epoch
            self._follow(placement.decoder_accepted(self.placement, epoch, can_prefill))
        except BaseException:
            self.fail_unexpectedly()

    @failing_alone
    def on_refused(self, refusal: Refusal) -> None:
        assert self._decode
        self._follow(placement.decoder_refused(self.placement, self._decode.link.id, refusal))

    @failing_alone
    def on_end(self, choice: Choice, reason: EndReason) -> None:
        if reason == "moved":
            self._follow(placement.decoder_handed_back(self.placement))
        elif reason == "requeued":
            self._follow(placement.decoder_gave_back(self.placement))
        else:
            self._output.on_end(choice, reason)

    @failing_alone
    def on_lost(self) -> None:
        self._follow(placement.decoder_lost(self.placement, self._workers.policy))

    def on_malformed(self, cause: str) -> None:
        message = f"the worker's message about this request is malformed: {cause}"
        self._output.fail_after_output(ApiError(500, message))

    # From the request's output

    def on_first_output(self, prefill_seconds: float) -> None:
        assert self._decode
        self._timeline.note_prefill(prefill_seconds, self._decode.link.id)
        if self._move:
            self._move.resumed_at = time.monotonic()
            self._move = None

    def on_span_begun(self) -> None:
        self._timeline.note_token()
        if self._prefill:
            self._prefill.close()  # if the pull failed, its blocks are still held

    def on_finished(self, choice: Choice, *, tell_worker: bool) -> None:
        self._open_choices -= 1
        if self._decode:
            self._decode.finish(choice, tell_worker=tell_worker)
        if not self._open_choices:
            self.end()

    # From the prefill worker's link, through RemotePrefill

    @failing_alone
    def on_prefill_accepted(self, epoch: int) -> None:
        self._follow(placement.prefill_accepted(self.placement, epoch))

    @failing_alone
    def on_prefill_refused(self, worker: str, refusal: Refusal) -> None:
        self._timeline.note_refused(worker)
        self._follow(placement.prefill_refused(self.placement, refusal))

    @failing_alone
    def on_prefill_ended(self, worker: str, seconds: float | None = None) -> None:
        if seconds is not None:
            self._timeline.note_prefill(seconds, worker)
        self._follow(placement.prefill_ended(self.placement))

    # The state machine's shell

    def _situation(self) -> Situation:
        workers = self._workers
        decoders = workers.serving(self._output.model.card)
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
            return self._workers.room_to_start(decoders)
        return self._workers.room_to_hold(decoders)

    def _follow(self, transition: Transition) -> None:
        state, action = transition
        self._become(state)
        match action:
            case placement.StartDecode(decoders, awaits_handoff):
                if self._preferred in decoders:
                    decoders = [self._preferred]
                self._preferred = None
                links = [self._workers.links[id] for id in decoders]
                self._decode = RemoteDecode(self, links, self._origin(), awaits_handoff)
                self._timeline.note_sent(self._decode.link.id, decodes=True)
            case placement.StartPrefill():
                self._prefill = RemotePrefill(self, self._prefill_links(), self._origin())
                self._timeline.note_sent(self._prefill.link.id, decodes=False)
            case placement.SendHandOff():
                assert self._decode
                self._decode.send_handoff(self._prefill)
            case placement.WaitForWorker():
                self._workers.waiting.add(self._wake)
            case placement.Abort():
                self._output.on_paused()
            case placement.Fail():
                self._output.fail(self._as_error(action))

    def _become(self, state: Placement) -> None:
        before = self.placement
        self.placement = state
        self._workers.promised += state.promised - before.promised
        if state.departure and self._decode:
            self._leave(self._decode, state.departure)
        if state.phase is Phase.UNPLACED and before.phase is not Phase.UNPLACED:
            self._wake()
        if state.accepted and not before.accepted:
            self._output.on_accepted()
            if self._output.show:  # the stream may be able to open
                self._wake()

    def _leave(self, decode: RemoteDecode, departure: Departure) -> None:
        if departure == "refused":
            self._timeline.note_refused(decode.link.id)
        else:
            self._move = self._timeline.note_move(departure, decode.link.id)
        decode.close()
        self._decode = None

    def _as_error(self, failure: placement.Fail) -> ApiError:
        if not failure.param:
            return ApiError(failure.status, failure.message, code=failure.code)
        callers_names = {"prompt": self._valid.prompt_param, "grammar": self._valid.grammar_param}
        param = callers_names.get(failure.param, failure.param)
        return ApiError(failure.status, f"{param}: {failure.message}", param, failure.code)

    def _origin(self) -> Origin:
        no_requeue = self.placement.requeues >= _MOST_REQUEUES
        return Origin(self._valid, self._choices, self._output, self.placement.accepted, no_requeue)

    def _has_tokens(self) -> bool:
        return any(choice.tokens for choice in self._choices)

    def _prefill_links(self) -> list[WorkerLink]:
        if not can_hand_off(self._output.valid) or self._has_tokens():
            return []
        return self._workers.serving(self._output.model.card, prefill=True)
