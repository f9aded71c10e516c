"""The choices of a request that go to one worker: all of them, unless a list of prompts is spread.

An assignment feeds events to the placement's state machine, carries out the actions that come back,
and notes each transition on the request's timeline. No token passes through it.
"""

import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

from gateway.dispatch import placement, routing
from gateway.dispatch.link import Event, Lost, WorkerLink
from gateway.dispatch.output import RequestOutput
from gateway.dispatch.placement import Departure, Do, Fail, Phase, Placement, Situation, Transition
from gateway.dispatch.timeline import Timeline, Visit
from gateway.dispatch.workers import Workers
from gateway.text.choice import Choice
from gateway.valid_request import ValidRequest
from tidegate.protocol.commands import ChoiceStart, HandOff, Submit
from tidegate.protocol.messages import Accepted, Ended, Step, SubmitRefused
from tidegate.protocol.sampling import Extra
from tidegate.protocol.wire import Malformed
from tidegate.runtime.errors import ApiError

# A request that fits no worker's free KV blocks would otherwise go round for ever.
_MOST_REQUEUES = 3
# A decode worker computes a prompt's last block itself.
_BLOCK_TOKENS = 16
_UNPLACED = Placement()

_new_key = itertools.count(1).__next__


@dataclass(slots=True)
class _Attempt:
    """A submit on one worker. Each has fresh keys, so what an earlier one sends is dropped."""

    link: WorkerLink
    key: int
    open_choices: dict[Choice, int]  # with their keys
    visit: Visit

    def close(self) -> None:
        """Synchronous, so no cancellation can come between a request's end and its abort."""
        self.link.withdraw(self.key, list(self.open_choices.values()))


@dataclass(slots=True, eq=False)
class Assignment:
    valid: ValidRequest  # with only the prompts of these choices
    choices: list[Choice]
    preferred_worker: str | None
    workers: Workers
    output: RequestOutput
    timeline: Timeline
    wake: Callable[[], None]  # wakes the request's own task

    placement: Placement = _UNPLACED
    _finished_choices: int = 0
    _decode: _Attempt | None = None
    _prefill: _Attempt | None = None
    # If anything goes wrong with the prefill there is none, and the decode worker does the work.
    _blocks_url: str | None = None
    _blocks_generations: tuple[int, int] = (0, 0)  # of the weights and of the adapter
    _move: Visit | None = None  # the last, until a worker has gone on with it

    @property
    def links(self) -> list[WorkerLink]:
        return [attempt.link for attempt in (self._decode, self._prefill) if attempt]

    def place_if_unplaced(self) -> None:
        if self.placement.phase is Phase.UNPLACED:
            self._follow(placement.place(self.placement, self._situation(), self.workers.policy))

    def end(self) -> None:
        """Queues the aborts, and awaits nothing."""
        if self.placement.phase is not Phase.ENDED:
            self._become(placement.end(self.placement))
        if self._prefill:
            self._prefill.close()
            self._prefill = None
        if self._decode:
            self._decode.close()
            self._decode = None

    # From the decode worker's link

    def _on_decode_event(self, event: Event) -> None:
        try:
            assert self._decode
            link = self._decode.link
            state = self.placement
            match event:
                case Accepted():
                    if self._move:  # in case no output follows
                        self._move.resumed_at = time.monotonic()
                    can_prefill = state.phase is Phase.RESERVING and bool(self._prefill_links())
                    self._follow(placement.decoder_accepted(state, link.epoch, can_prefill))
                case SubmitRefused(_, refusal):
                    self._follow(placement.decoder_refused(state, link.id, refusal))
                case Ended(_, "moved"):
                    self._follow(placement.decoder_handed_back(state))
                case Ended(_, "requeued"):
                    self._follow(placement.decoder_gave_back(state))
                case Ended(key, reason):
                    self.output.on_end(link.choice_of(key), reason)
                case Lost():
                    self._follow(placement.decoder_lost(state, self.workers.policy))
                case Malformed(_, cause):
                    message = f"the worker's message about this request is malformed: {cause}"
                    self.output.fail_after_output(ApiError(500, message))
        except BaseException:
            self.output.fail_unexpectedly()

    # From the prefill worker's link

    def _on_prefill_event(self, event: Event) -> None:
        try:
            assert self._prefill
            link = self._prefill.link
            if isinstance(event, Accepted):
                self._follow(placement.prefill_accepted(self.placement, link.epoch))
                return
            self._prefill.close()
            match event:
                case SubmitRefused(_, refusal):
                    self._prefill.visit.leave("refused")
                    self._follow(placement.prefill_refused(self.placement, refusal))
                case Ended(_, "abort"):
                    self.output.on_paused()
                case Ended():  # its blocks have been pulled or dropped
                    self._follow(placement.prefill_ended(self.placement))
                case Lost() | Malformed():
                    self._blocks_url = None
                    self._follow(placement.prefill_ended(self.placement))
        except BaseException:
            self.output.fail_unexpectedly()

    def on_output(self, choice: Choice, step: Step, token: int | None, extra: Extra | None) -> None:
        """A prefill worker's only output says that it has computed the prompt."""
        try:
            assert self._prefill
            link = self._prefill.link
            if not extra or "error" in extra:
                self._on_prefill_event(Lost())
            elif self.output.accepts_weights(step.generations, step.labels.version):
                self.output.on_prompt_computed(step, extra)
                self._blocks_url = link.blocks_url(self._prefill.open_choices[choice])
                self._blocks_generations = step.generations
                if "prefill_seconds" in extra:
                    self.timeline.note_prefill(extra["prefill_seconds"], link.id)
                self._follow(placement.prefill_ended(self.placement))
        except BaseException:
            self.output.fail_unexpectedly()

    def flush(self) -> None:
        """A prefill worker has no output for the client."""

    # From the request's output

    def on_first_output(self, prefill_seconds: float) -> None:
        assert self._decode
        self.timeline.note_prefill(prefill_seconds, self._decode.link.id)
        if self._move:
            self._move.resumed_at = time.monotonic()
            self._move = None

    def on_span_begun(self) -> None:
        self.timeline.first_token_at = self.timeline.first_token_at or time.monotonic()
        if self._prefill:
            self._prefill.close()  # if the pull failed, its blocks are still held

    def on_tokens_added(self) -> None:
        """By the gateway. Its worker has the rest cached, so it is asked first."""
        assert self._decode
        self.preferred_worker = self._decode.link.id
        self._follow(placement.output_extended(self.placement))

    def on_finished(self, choice: Choice, *, tell_worker: bool) -> None:
        self._finished_choices += 1
        if self._decode:
            key = self._decode.open_choices.pop(choice)
            self._decode.link.end_choices([key], "stop" if tell_worker else None)
        if self._finished_choices == len(self.choices):
            self.end()

    # The state machine's shell

    def _situation(self) -> Situation:
        workers = self.workers
        card = self.output.model.card
        adapter = self.valid.adapter
        decoders = workers.serving(card, adapter)
        can_prefill = bool(self._prefill_links())
        all_refused = all(link.id in self.placement.refusals for link in decoders)
        return Situation(
            now=time.monotonic(),
            intent=workers.view.intent,
            decoders=[link.id for link in decoders],
            open_choices=len(self.choices) - self._finished_choices,
            has_tokens=self._has_tokens(),
            can_prefill=can_prefill,
            decode_room=self._decode_room(decoders) if can_prefill else 0,
            why_unready=workers.why_unready() if all_refused else None,
            expects_link=all_refused and any(link.is_reopening for link in workers.links.values()),
            missing_adapter=workers.why_nobody_holds(adapter, card) if adapter else None,
        )

    def _decode_room(self, decoders: list[WorkerLink]) -> int:
        """How many more choices they can hold, or start at once if the caller's queue is capped."""
        # Only a decode worker knows whether a request that has to wait is past its caller's limit.
        if self.valid.caller.max_waiting is not None:
            rooms = [link.room or 0 for link in decoders]
        else:
            rooms = [link.card.capacity - link.load for link in decoders if link.card]
        return sum(room for room in rooms if room > 0) - self.workers.promised

    def _has_tokens(self) -> bool:
        return any(choice.tokens for choice in self.choices)

    def _prefill_links(self) -> list[WorkerLink]:
        request = self.output.valid
        has_full_block = len(request.prompts) == 1 and len(request.prompts[0]) > _BLOCK_TOKENS
        if not has_full_block or not request.sampling.max_tokens or self._has_tokens():
            return []
        return self.workers.serving(self.output.model.card, request.adapter, prefill=True)

    def _follow(self, transition: Transition) -> None:
        state, action = transition
        self._become(state)
        match action:
            case placement.StartDecode(decoders, awaits_handoff):
                self._start_decode(decoders, "take" if awaits_handoff else None)
            case Do.START_PREFILL:
                self._prefill = self._submit(self._prefill_links(), self.choices[:1], "give")
            case Do.SEND_HANDOFF:
                assert self._decode
                keys = list(self._decode.open_choices.values())
                self._decode.link.send(HandOff(keys, self._blocks_url, *self._blocks_generations))
            case Do.WAIT_FOR_WORKER:
                self.workers.waiting.add(self.wake)
            case Do.ABORT:
                self.output.on_paused()
            case Fail():
                self.output.fail(self._as_error(action))

    def _become(self, state: Placement) -> None:
        before = self.placement
        self.placement = state
        self.workers.promised += state.promised - before.promised
        if state.departure and self._decode:
            self._leave(self._decode, state.departure)
        if state.phase is Phase.UNPLACED and before.phase is not Phase.UNPLACED:
            self.wake()
        if state.accepted and not before.accepted:
            self.output.on_accepted()
            if self.output.show:  # the stream may be able to open
                self.wake()

    def _leave(self, decode: _Attempt, departure: Departure) -> None:
        decode.visit.leave(departure)
        if departure in placement.MOVES:
            self._move = decode.visit
        decode.close()
        self._decode = None

    def _start_decode(self, decoders: list[str], handoff: Literal["take"] | None) -> None:
        if self.preferred_worker in decoders:
            decoders = [self.preferred_worker]
        self.preferred_worker = None
        links = [self.workers.links[id] for id in decoders]
        unfinished = [choice for choice in self.choices if not choice.finish_reason]
        self._decode = self._submit(links, unfinished, handoff)

    def _submit(
        self,
        links: list[WorkerLink],
        choices: list[Choice],
        handoff: Literal["give", "take"] | None,
    ) -> _Attempt:
        """To the best of these workers."""
        request = self.valid
        accepted = self.placement.accepted
        keys = {choice: _new_key() for choice in choices}
        places = {choice.prompt: place for place, choice in enumerate(self.choices[:: request.n])}
        starts = []
        for choice, key in keys.items():
            # With a seed, a prompt gets the same output in a list as alone. Without one, equal
            # prompts in a list get different outputs.
            number = choice.index % request.n if request.seeded else choice.index
            starts.append(ChoiceStart(key, places[choice.prompt], number, choice.tokens[:]))
        submit = Submit(
            key=_new_key(),
            prompts=request.prompts,
            choices=starts,
            sampling=request.sampling,
            priority=request.priority,
            cache_salt=request.cache_salt,
            continuation=accepted,
            generation=max(choice.generation for choice in self.choices) if accepted else 0,
            prefix_hashes=[prefix.hash for prefix in request.prefixes],
            handoff=handoff,
            caller=request.caller,
            no_requeue=self.placement.requeues >= _MOST_REQUEUES,
            images=request.images,
            pooled=request.pooled,
            holds_updates=bool(self.output.vectors and self.output.vectors.holds_updates),
        )
        if request.adapter:
            submit.adapter = request.adapter
            submit.adapter_generation = max(choice.adapter_generation for choice in self.choices)
        link = routing.choose(links, request.prefixes)
        if handoff == "give":
            submit.sampling = replace(
                request.sampling,
                max_tokens=0,
                masks=False,
                logprob_token_ids=[],
                routed_experts_start=None,
            )
            link.submit(submit, choices, self._on_prefill_event, output=self)
        else:
            if request.experts:
                so_far = (choice.routed_experts for choice in choices)
                submit.experts_from = [each.end for each in so_far if each is not None]
            link.submit(submit, choices, self._on_decode_event, self.output)
        visit = Visit(link.id, decodes=handoff != "give")
        self.timeline.visits.append(visit)
        return _Attempt(link, submit.key, keys, visit)

    def _as_error(self, failure: Fail) -> ApiError:
        if not failure.param:
            return ApiError(failure.status, failure.message, code=failure.code)
        callers_names = {"prompt": self.valid.prompt_param, "grammar": self.valid.grammar_param}
        param = callers_names.get(failure.param, failure.param)
        return ApiError(failure.status, f"{param}: {failure.message}", param, failure.code)
