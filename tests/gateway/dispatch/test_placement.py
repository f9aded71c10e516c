"""The placement's decisions, case by case. The state machine beside this checks their sequences."""

from dataclasses import replace

import pytest

from gateway.dispatch import placement
from gateway.dispatch.placement import Do, Phase, Placement, Policy, Situation
from readiness.records import Intent
from tidegate.protocol.messages import Refusal

POLICY = Policy(context_first=True, max_moves=1, failover_timeout=60)
IDLE = Situation(
    now=0,
    intent=Intent(epoch=5),
    decoders=["a", "b"],
    open_choices=2,
    has_tokens=False,
    can_prefill=False,
    decode_room=10,
    why_unready=None,
)
SPLIT = replace(IDLE, can_prefill=True)
EMPTY = replace(IDLE, decoders=[])
ACCEPTED = Placement(accepted_at=5)


@pytest.mark.parametrize(
    ("situation", "context_first", "phase"),
    [
        (IDLE, True, Phase.SUBMITTED),
        (SPLIT, True, Phase.PREFILLING),
        (SPLIT, False, Phase.RESERVING),
        (replace(SPLIT, decode_room=1), True, Phase.RESERVING),
    ],
)
def test_the_first_worker_asked(situation, context_first, phase):
    policy = replace(POLICY, context_first=context_first)
    state, _ = placement.place(Placement(), situation, policy)
    assert (state.phase, state.promised) == (phase, 2 if phase is Phase.PREFILLING else 0)


def test_a_request_is_turned_away_only_when_every_worker_is_full():
    state, _ = placement.place(Placement(), IDLE, POLICY)
    state, _ = placement.decoder_refused(state, "a", Refusal("overloaded", "full"))
    state, action = placement.place(state, IDLE, POLICY)
    assert action == placement.StartDecode(["b"], awaits_handoff=False)
    state, _ = placement.decoder_refused(state, "b", Refusal("unavailable", "stale"))
    assert placement.place(state, IDLE, POLICY)[1] == placement.Fail(503, "full", "overloaded")


@pytest.mark.parametrize(("pause", "waits"), [(None, False), ("wait", False), ("keep", True)])
def test_with_no_worker_a_new_request_waits_only_under_keep(pause, waits):
    _, action = placement.place(Placement(), replace(EMPTY, intent=Intent(pause=pause)), POLICY)
    assert (action == Do.WAIT_FOR_WORKER) == waits


def test_a_new_request_waits_for_a_link_only_while_that_is_expected():
    state, action = placement.place(Placement(), replace(EMPTY, expects_link=True), POLICY)
    assert action == Do.WAIT_FOR_WORKER
    assert placement.place(state, EMPTY, POLICY)[1].code == "no_workers"
    paused = replace(EMPTY, expects_link=True, intent=Intent(pause="abort"), why_unready="paused")
    assert placement.place(state, paused, POLICY)[1].code == "paused"


def test_a_pause_stops_the_failover_clock():
    state, _ = placement.place(ACCEPTED, EMPTY, POLICY)
    paused = replace(EMPTY, now=1000, intent=Intent(pause="wait"))
    state, _ = placement.place(state, paused, POLICY)
    assert placement.place(state, replace(EMPTY, now=1059), POLICY)[1] == Do.WAIT_FOR_WORKER
    assert placement.place(state, replace(EMPTY, now=1060), POLICY)[1].code == "no_workers"


def test_each_outage_gets_the_whole_timeout():
    state, _ = placement.place(ACCEPTED, EMPTY, POLICY)
    state, _ = placement.place(state, replace(IDLE, now=59), POLICY)
    state, _ = placement.decoder_accepted(state, epoch=5, can_prefill=False)
    state, _ = placement.decoder_lost(state, POLICY)
    assert placement.place(state, replace(EMPTY, now=100), POLICY)[1] == Do.WAIT_FOR_WORKER


def test_an_abort_pause_that_came_and_went_ends_a_request_between_workers():
    resumed = replace(IDLE, intent=Intent(epoch=7, abort_epoch=6))
    assert placement.place(ACCEPTED, resumed, POLICY)[1] == Do.ABORT
    assert placement.place(Placement(), resumed, POLICY)[0].phase is Phase.SUBMITTED
