"""Tells a call whose reply was lost from one that an agent has read, and then asked for again.

A client that retries sends the same body, one attempt at a time, and does nothing else between
them. Any sign of something else keeps the call: its agent may have acted on it.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate

from gateway.api.stored.episode_records import Call

Numbered = tuple[int, Call]  # from 1, in the order in which they were recorded


def retried_among(calls: Sequence[Call]) -> set[Call]:
    """`calls` are all of an episode's, in the order in which they were recorded."""
    parents = {call.parent for call in calls}
    # If the agent went on from one choice of a reply, it has had the others too.
    continued = {_sending(call) for call in calls if call.name in parents}
    # By a number of calls: when the last of those began.
    last_start = [0, *accumulate((call.began_after for call in calls), max)]
    attempts: dict[object, list[Numbered]] = defaultdict(list)
    for number, call in enumerate(calls, start=1):
        attempts[call.body_digest, call.facts.get("choice")].append((number, call))

    retried = set()
    for same_body in attempts.values():
        went_on_from_last = _sending(same_body[-1][1]) in continued
        for number, call, again in _sent_again_after_its_end(same_body):
            did_more_meanwhile = last_start[again.began_after] >= number
            wants_another = again.is_first_attempt and not went_on_from_last
            if not (did_more_meanwhile or wants_another or _sending(call) in continued):
                retried.add(call)
    return retried


def _sending(call: Call) -> tuple[str, int]:
    """The choices of one reply share this."""
    return call.body_digest, call.began_after


def _sent_again_after_its_end(same_body: list[Numbered]) -> Iterator[tuple[int, Call, Call]]:
    """Each call that overlapped with none of the others, and the next to begin."""
    again = same_body[-1][1]
    for place in reversed(range(len(same_body) - 1)):
        number, call = same_body[place]
        end_before = same_body[place - 1][0] if place else 0
        if end_before <= call.began_after and number <= again.began_after:
            yield number, call, again
        if call.began_after <= again.began_after:
            again = call
