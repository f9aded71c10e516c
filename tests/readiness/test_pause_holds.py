"""A pause's missed renewal lifts nothing that anyone else has asked for."""

from dataclasses import replace
from functools import partial

from hypothesis import given, settings
from hypothesis import strategies as st

from readiness.changes import Snapshot, pauses, sleep
from readiness.records import Intent

RENEW_WITHIN = 1000


def pause_by_the_last_release(fleet):
    """It keeps the fields that it doesn't know as they are."""
    paused = pauses.pause(fleet, "keep", True)
    return replace(paused, holds=fleet.intent.holds, holds_epoch=fleet.intent.holds_epoch)


CALLS = {
    "renewed pause": lambda fleet: pauses.pause(fleet, "keep", True, "trainer", RENEW_WITHIN),
    "pause": lambda fleet: pauses.pause(fleet, "keep", True, "trainer"),
    "old pause": pause_by_the_last_release,
    "resume": pauses.resume,
    "sleep": lambda fleet: sleep.fall_asleep(fleet, None, True, 1, "trainer"),
    "wake": partial(sleep.wake_up, kv_cache=True, weights=True, resumes=True),
    "wake memory": partial(sleep.wake_up, kv_cache=True, weights=True, resumes=False),
    "end wake": lambda fleet: sleep.end_wake(fleet) or fleet.intent,
}


def state_once_renewals_are_missed(calls):
    fleet = Snapshot(Intent(epoch=1), {}, now=10)
    for name in calls:
        fleet = replace(fleet, intent=CALLS[name](fleet))
    fleet = replace(fleet, now=fleet.now + 2 * RENEW_WITHIN)
    fleet = replace(fleet, intent=pauses.end_unrenewed_holds(fleet) or fleet.intent)
    intent = sleep.end_wake(fleet) or fleet.intent
    return intent.pause, intent.sleep


def test_two_renewed_holds_under_one_name_end_apart():
    fleet = Snapshot(Intent(epoch=1), {}, now=10)
    for renew_within in (100 * RENEW_WITHIN, RENEW_WITHIN):
        fleet = replace(fleet, intent=pauses.pause(fleet, "keep", True, "curl", renew_within))
    assert pauses.end_unrenewed_holds(replace(fleet, now=2 * RENEW_WITHIN)).pause == "keep"


@settings(max_examples=500, deadline=None)
@given(st.lists(st.sampled_from(sorted(CALLS)), max_size=8))
def test_a_missed_renewal_leaves_the_fleet_as_if_that_pause_had_never_been(calls):
    others = [name for name in calls if name != "renewed pause"]
    assert state_once_renewals_are_missed(calls) == state_once_renewals_are_missed(others)
