"""What the table of a member's states promises, whatever events come."""

from dataclasses import replace
from typing import get_args

from engine_worker.membership.states import Event, States

EVENTS = set(get_args(Event))


def reachable(start, events):
    found = [start]
    for states in found:
        for event in events:
            following = replace(states)
            following.handle(event)
            if following not in found:
                found.append(following)
    return found


def test_a_frozen_member_runs_within_a_pause_only_after_reading_its_report_back():
    within_a_pause = EVENTS - {"no_pause"}
    frozen = States(pause="frozen")
    unread = reachable(frozen, within_a_pause - {"report_read_back"})
    assert {states.pause for states in unread} == {"frozen", "thawing"}
    assert "running" in {states.pause for states in reachable(frozen, within_a_pause)}


def test_the_end_of_a_pause_lets_a_member_run_from_any_state():
    for states in reachable(States(), EVENTS):
        states.handle("no_pause")
        assert states.pause == "running"


def test_an_exiting_member_never_returns_to_routing():
    for states in reachable(States(), EVENTS):
        states.handle("exit")
        assert {later.routing for later in reachable(states, EVENTS)} == {"exiting"}
