"""Pausing and resuming.

Several callers may want the fleet's one pause, so each has a hold on it. A resume ends them all.
The end of a lease ends only its own hold, and the pause goes on while any other is left.
"""

from dataclasses import replace

from readiness.changes.snapshot import Refused, Snapshot, all_frozen
from readiness.records import Intent, PauseHold, PauseMode

_MOST_HOLDS = 32  # of each kind, with a lease and without


def pause(
    fleet: Snapshot, mode: PauseMode, clear_cache: bool, sender: str = "", lease: int | None = None
) -> Intent:
    """Each call with a lease gets a hold of its own, since two callers may have one name."""
    holds = holds_of(fleet.intent)
    if lease or not any(_is_plain_hold_of(sender, hold) for hold in holds):
        lease_until = fleet.now + lease if lease else 0
        holds = _with_hold(holds, PauseHold(fleet.next_epoch, sender, lease_until))
    return with_holds(begin_pause(fleet, mode, clear_cache), holds)


def begin_pause(fleet: Snapshot, mode: PauseMode, clear_cache: bool) -> Intent:
    """The caller must add the holds."""
    intent = fleet.intent
    epoch = fleet.next_epoch
    # Once a pause may have returned, nothing is sampled until a resume, whatever pause follows.
    may_have_returned = intent.pause is not None and not intent.finishing
    return fleet.changed(
        pause=mode,
        pause_epoch=epoch,
        finishing=mode == "wait" and not may_have_returned,
        abort_epoch=epoch if mode == "abort" else intent.abort_epoch,
        recompute_epoch=epoch if clear_cache else intent.recompute_epoch,
        sleep=intent.sleep and replace(intent.sleep, paused=True),
    )


def abort_and_pause(fleet: Snapshot, sender: str = "") -> Intent:
    """Unlike after an `abort` pause, new requests wait."""
    paused = pause(fleet, "keep", clear_cache=True, sender=sender)
    return replace(paused, abort_epoch=fleet.next_epoch)


def close_wait_pause(fleet: Snapshot) -> Intent:
    """If every member is frozen, forbid them to take up any more requests."""
    if fleet.intent.finishing and all_frozen(fleet):
        return fleet.changed(finishing=False)
    return fleet.intent


def resume(fleet: Snapshot) -> Intent:
    intent = fleet.intent
    if not intent.pause:
        return intent
    if intent.sleep:
        # Trainers pause and resume around an update, and only then wake the KV cache.
        sleep = replace(intent.sleep, paused=False)
        asleep = fleet.changed(sleep=sleep, pause_epoch=fleet.next_epoch)
        return with_holds(asleep, tuple(hold for hold in holds_of(intent) if hold.is_sleep))
    return fleet.changed(pause=None, pause_epoch=fleet.next_epoch, finishing=False, holds=())


def reset_prefix_cache(fleet: Snapshot, recompute: bool = False) -> Intent:
    """With `recompute`, running requests lose their KV too."""
    recompute_epoch = fleet.next_epoch if recompute else fleet.intent.recompute_epoch
    return fleet.changed(reset_epoch=fleet.next_epoch, recompute_epoch=recompute_epoch)


# Holds and their leases


def holds_of(intent: Intent) -> tuple[PauseHold, ...]:
    """The oldest first."""
    if not intent.pause:
        return ()
    if intent.holds_epoch == intent.pause_epoch and intent.holds:
        return intent.holds
    # A release that knows nothing of holds has paused since, for someone who took no lease.
    is_sleep = intent.sleep is not None and not intent.sleep.paused
    return (PauseHold(intent.pause_epoch, is_sleep=is_sleep),)


def with_holds(intent: Intent, holds: tuple[PauseHold, ...]) -> Intent:
    return replace(intent, holds=holds, holds_epoch=intent.pause_epoch)


def renew_pause(fleet: Snapshot, pause_id: int, lease: int) -> Intent:
    holds = holds_of(fleet.intent)
    own = next((hold for hold in holds if hold.id == pause_id and hold.lease_until), None)
    if not own:
        message = f"pause {pause_id} is no longer held: its lease ran out, or someone has resumed"
        raise Refused(409, message, "pause_ended")
    return fleet.changed(holds=_with_lease(holds, own, fleet.now + lease))


def release_pause(fleet: Snapshot, pause_id: int) -> Intent:
    holds = holds_of(fleet.intent)
    own = [hold for hold in holds if hold.id == pause_id and hold.lease_until]
    return _without_holds(fleet, own) if own else fleet.intent


def end_pause_leases(fleet: Snapshot) -> Intent | None:
    ended = [hold for hold in holds_of(fleet.intent) if 0 < hold.lease_until < fleet.now]
    return _without_holds(fleet, ended) if ended else None


def _is_plain_hold_of(sender: str, hold: PauseHold) -> bool:
    return hold.sent_by == sender and not hold.lease_until and not hold.is_sleep


def _without_holds(fleet: Snapshot, ended: list[PauseHold]) -> Intent:
    left = tuple(hold for hold in holds_of(fleet.intent) if hold not in ended)
    if all(hold.is_sleep for hold in left):
        return resume(fleet)
    return fleet.changed(holds=left)


def _with_lease(
    holds: tuple[PauseHold, ...], own: PauseHold, lease_until: int
) -> tuple[PauseHold, ...]:
    return tuple(replace(hold, lease_until=lease_until) if hold == own else hold for hold in holds)


def _with_hold(holds: tuple[PauseHold, ...], new: PauseHold) -> tuple[PauseHold, ...]:
    alike = [hold for hold in holds if bool(hold.lease_until) == bool(new.lease_until)]
    if len(alike) < _MOST_HOLDS:
        return (*holds, new)
    if new.lease_until:
        raise Refused(409, f"the pause is held under {_MOST_HOLDS} leases, which is the limit")
    return holds  # those without a lease all end together, so only a name is lost
