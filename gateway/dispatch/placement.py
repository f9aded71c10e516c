"""Where a request is, and where it goes next. A pure state machine: no I/O and no clock.

A request needs a decode worker. If the fleet has prefill workers, one of them computes the prompt
first and hands its KV off. The decode worker is chosen after that ("context-first"), or reserved
before it ("generation-first").

    UNPLACED ──place──▶ SUBMITTED ──────────────accepted─────────────▶ DECODING
      │  ▲                                                              ▲  ▲
      │  │ prefill ended                     accepted, nothing to await │  │ prefill ended
      ├─▶ PREFILLING                                                    │  │
      └──place──▶ RESERVING ────────────────────────────────────────────┘  │
                      └──accepted, prefill begins──▶ RESERVED ─────────────┘

A request that its decode worker refuses, hands back or loses is UNPLACED again, or PREFILLING if
its prompt is still being computed. From any phase it can become ENDED, which is final. The prefill
is tried at most once, and its failure only means that the decode worker computes the prompt.

Each function takes the placement and an event's facts. It returns the next placement, and at most
one action, which assignment.py carries out.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import Literal, NamedTuple

from readiness.records import Intent
from readiness.rules import WAYS_OUT_OF_STALE
from tidegate.protocol.messages import Refusal

# Its worker was lost; is leaving, stale or asleep; had a queue while another had room; or said no.
# Or the gateway has added tokens, from which it must go on.
Departure = Literal["lost", "handed_over", "requeued", "refused", "extended"]
MOVES = ("lost", "handed_over", "requeued")


class Phase(Enum):
    UNPLACED = auto()  # no worker has it
    PREFILLING = auto()  # only a prefill worker has it
    SUBMITTED = auto()  # a decode worker has been asked to run it
    RESERVING = auto()  # a decode worker has been asked to hold it for a hand-off
    RESERVED = auto()  # the decode worker holds it while a prefill worker computes its prompt
    DECODING = auto()
    ENDED = auto()


class Placement(NamedTuple):
    phase: Phase = Phase.UNPLACED
    # The epoch at which a worker first accepted it. From then on its caller has a 200, so a pause
    # holds it, where it would refuse a new request.
    accepted_at: int | None = None
    prefill_tried: bool = False
    promised: int = 0  # choices for which decode workers must keep room during the prefill
    refusals: Mapping[str, Refusal] = {}  # in this search, by worker
    departure: Departure | None = None  # why it left its decode worker, until it has another
    waiting_since: float | None = None  # for any worker at all
    losses: int = 0
    requeues: int = 0

    @property
    def accepted(self) -> bool:
        return self.accepted_at is not None


@dataclass(frozen=True, slots=True)
class Policy:
    context_first: bool
    max_moves: int
    failover_timeout: float


class MissingAdapter(NamedTuple):
    """Why no worker that serves holds a request's adapter. If for neither reason, one soon may."""

    name: str
    is_unloaded: bool = False
    is_lost: bool = False  # every worker has failed to get it


@dataclass(slots=True)
class Situation:
    """The fleet and the request, at a moment when the request needs a worker."""

    now: float
    intent: Intent
    decoders: list[str]  # the ids of those that serve, and hold its adapter if it has one
    open_choices: int
    has_tokens: bool
    can_prefill: bool  # a prefill worker serves, and the request has something to hand off
    decode_room: int  # in choices, less what is promised; needed only if `can_prefill`
    why_unready: str | None  # needed only if no decoder takes it
    expects_link: bool = False  # a decoder's link has just closed, and is being opened again
    missing_adapter: MissingAdapter | None = None


# Actions


@dataclass(slots=True)
class StartDecode:
    """Submit it to the best of these workers."""

    decoders: list[str]
    awaits_handoff: bool


class Do(Enum):
    START_PREFILL = auto()
    SEND_HANDOFF = auto()  # tell the decode worker where the prompt's KV is, or that there is none
    WAIT_FOR_WORKER = auto()  # call `place` again when the fleet changes, and at every heartbeat
    ABORT = auto()  # a pause has ended the request


@dataclass(frozen=True, slots=True)
class Fail:
    status: int
    message: str
    code: str | None = None
    param: str | None = None  # as a worker names it


Action = StartDecode | Do | Fail
Transition = tuple[Placement, Action | None]


# Finding a worker


def place(state: Placement, situation: Situation, policy: Policy) -> Transition:
    """Only while UNPLACED."""
    if state.accepted_at is not None and situation.intent.abort_epoch > state.accepted_at:
        return end(state), Do.ABORT  # a pause aborted everything while it was between workers
    decoders = [id for id in situation.decoders if id not in state.refusals]
    if not decoders:
        return _nobody_takes_it(state, situation, policy)

    will_prefill = situation.can_prefill and not state.prefill_tried
    # Once a prefill worker has accepted a request, no decode worker may refuse it as overload. So
    # if there may be no room, a decode worker is asked first, whatever the policy.
    if will_prefill and policy.context_first and situation.open_choices <= situation.decode_room:
        promised = situation.open_choices
        state = state._replace(phase=Phase.PREFILLING, prefill_tried=True, promised=promised)
        return state, Do.START_PREFILL
    awaits_handoff = will_prefill or (state.prefill_tried and not situation.has_tokens)
    phase = Phase.RESERVING if awaits_handoff else Phase.SUBMITTED
    state = state._replace(phase=phase, promised=0, departure=None)
    return state, StartDecode(decoders, awaits_handoff)


def _nobody_takes_it(state: Placement, situation: Situation, policy: Policy) -> Transition:
    refusals = list(state.refusals.values())
    state = state._replace(refusals={})  # the next search asks everyone again
    missing = situation.missing_adapter
    if missing and missing.is_unloaded:
        message = f"the adapter {missing.name!r} was unloaded before the request could finish"
        return end(state), Fail(404, message, "model_not_found")
    if refusals and all(refusal.code == "invalid" for refusal in refusals):
        message = f"no worker can continue the request: {refusals[0].message}"
        return end(state), Fail(502, message, "worker_lost")

    # A new request is turned away at once, except that a `keep` pause makes it wait. So does a link
    # that is on its way back: workers close theirs to a gateway that has stood still for a lease.
    # And so does an adapter that is on its way to a worker.
    if not state.accepted:
        for code, status in (("caller_limit", 429), ("overloaded", 503)):
            for refusal in refusals:
                if refusal.code == code:
                    return end(state), Fail(status, refusal.message, code)
        pause = situation.intent.pause
        is_expected = situation.expects_link or (missing and not missing.is_lost)
        waits = pause == "keep" or (is_expected and not pause)
        if not waits and missing and not pause:
            return end(state), _nobody_holds(missing)
        if not waits:
            reason = situation.why_unready or "no_workers"
            cause = f" ({refusals[0].message})" if refusals else ""
            advice = f". {WAYS_OUT_OF_STALE}" if reason == "stale_weights" else ""
            return end(state), Fail(503, f"no worker can serve: {reason}{cause}{advice}", reason)

    # A pause may last for any time, so it restarts the clock.
    if situation.intent.pause or state.waiting_since is None:
        return state._replace(waiting_since=situation.now), Do.WAIT_FOR_WORKER
    if situation.now - state.waiting_since < policy.failover_timeout:
        return state, Do.WAIT_FOR_WORKER
    if missing:
        return end(state), _nobody_holds(missing)
    message = f"the request lost its worker, and none came within {policy.failover_timeout:g} s"
    return end(state), Fail(503, message, "no_workers")


def _nobody_holds(adapter: MissingAdapter) -> Fail:
    if adapter.is_lost:
        # The cause has the workers' paths, which are not for every caller.
        message = f"no worker holds the adapter {adapter.name!r}; `tidegate status` says why"
        return Fail(503, message, "adapter_lost")
    return Fail(503, f"no worker that serves holds the adapter {adapter.name!r} yet", "no_workers")


# Events from the decode worker


def decoder_accepted(state: Placement, epoch: int, can_prefill: bool) -> Transition:
    phase = Phase.DECODING
    action: Action | None = None
    if state.phase is Phase.RESERVING:
        action = Do.SEND_HANDOFF
        if can_prefill and not state.prefill_tried:
            phase = Phase.RESERVED
            action = Do.START_PREFILL
    state = state._replace(
        phase=phase,
        accepted_at=epoch if state.accepted_at is None else state.accepted_at,
        prefill_tried=state.prefill_tried or phase is Phase.RESERVED,
        refusals={},
        waiting_since=None,
    )
    return state, action


def decoder_refused(state: Placement, worker: str, refusal: Refusal) -> Transition:
    state = state._replace(refusals={**state.refusals, worker: refusal})
    return _after_refusal(_without_decoder(state, "refused"), refusal)


def decoder_handed_back(state: Placement) -> Transition:
    """It is leaving or stale. That is no fault of the request's, so there is no limit."""
    return _without_decoder(state, "handed_over"), None


def decoder_gave_back(state: Placement) -> Transition:
    """It hadn't started, and another worker has room."""
    return _without_decoder(state, "requeued")._replace(requeues=state.requeues + 1), None


def output_extended(state: Placement) -> Transition:
    return _without_decoder(state, "extended"), None


def decoder_lost(state: Placement, policy: Policy) -> Transition:
    state = _without_decoder(state, "lost")._replace(losses=state.losses + 1)
    if state.losses <= policy.max_moves:
        return state, None
    # The request may be what kills its workers, and must not take down the fleet.
    message = f"the request lost its worker {state.losses} times, which is more than --max-moves"
    return end(state), Fail(502, message, "worker_lost")


def _without_decoder(state: Placement, departure: Departure) -> Placement:
    phase = Phase.PREFILLING if state.phase is Phase.RESERVED else Phase.UNPLACED
    return state._replace(phase=phase, departure=departure)


# Events from the prefill worker


def prefill_accepted(state: Placement, epoch: int) -> Transition:
    return (state if state.accepted else state._replace(accepted_at=epoch)), None


def prefill_refused(state: Placement, refusal: Refusal) -> Transition:
    state, action = _after_refusal(state, refusal)
    return (state, action) if action else prefill_ended(state)


def prefill_ended(state: Placement) -> Transition:
    """It has computed the prompt, or never will. It may lose its blocks later, and end again."""
    if state.phase is Phase.PREFILLING:
        return state._replace(phase=Phase.UNPLACED), None
    if state.phase is Phase.RESERVED:
        return state._replace(phase=Phase.DECODING), Do.SEND_HANDOFF
    return state, None


# Endings


def _after_refusal(state: Placement, refusal: Refusal) -> Transition:
    """End the request if the refusal would be the same from every worker."""
    if refusal.code == "paused":
        return end(state), Do.ABORT if state.accepted else Fail(503, refusal.message, "paused")
    if refusal.code == "invalid" and not state.accepted:
        status = 400 if refusal.param else 500  # with no field to blame, the fault is ours
        return end(state), Fail(status, refusal.message, param=refusal.param)
    return state, None


def end(state: Placement) -> Placement:
    return state._replace(phase=Phase.ENDED, promised=0)
