"""Pausing and resuming.

Several callers may want the fleet's one pause, so each has a hold on it. A resume ends them all.
A missed renewal ends only its own hold, and the pause goes on while any other is left.
"""

from dataclasses import replace

from readiness.changes.snapshot import Snapshot
from readiness.records import Intent, PauseHold, PauseMode
from readiness.refusals import Conflict

_MOST_HOLDS = 32  # of each kind, renewed and not


def pause(
    fleet: Snapshot,
    mode: PauseMode,
    clear_cache: bool,
    sender: str = "",
    renew_within: int | None = None,
) -> Intent:
    """A call that will renew gets a hold of its own, since two callers may have one name."""
    holds = holds_of(fleet.intent)
    if renew_within or not any(_is_plain_hold_of(sender, hold) for hold in holds):
        renew_by = fleet.now + renew_within if renew_within else 0
        holds = _with_hold(holds, PauseHold(fleet.next_epoch, sender, renew_by))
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
    if fleet.intent.finishing and fleet.all_frozen():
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


# Holds and their renewal


def holds_of(intent: Intent) -> tuple[PauseHold, ...]:
    """The oldest first."""
    if not intent.pause:
        return ()
    if intent.holds_epoch == intent.pause_epoch and intent.holds:
        return intent.holds
    # 2a532b9 records no holds, so its pause is one that lasts until a resume.
    is_sleep = intent.sleep is not None and not intent.sleep.paused
    return (PauseHold(intent.pause_epoch, is_sleep=is_sleep),)


def with_holds(intent: Intent, holds: tuple[PauseHold, ...]) -> Intent:
    return replace(intent, holds=holds, holds_epoch=intent.pause_epoch)


def renew_pause(fleet: Snapshot, pause_id: int, renew_within: int) -> Intent:
    holds = holds_of(fleet.intent)
    own = next((hold for hold in holds if hold.id == pause_id and hold.renew_by), None)
    if not own:
        message = f"pause {pause_id} is no longer held: its lease ran out, or someone has resumed"
        raise Conflict(message, "pause_ended")
    renewed = replace(own, renew_by=fleet.now + renew_within)
    return fleet.changed(holds=tuple(renewed if hold == own else hold for hold in holds))


def release_pause(fleet: Snapshot, pause_id: int) -> Intent:
    holds = holds_of(fleet.intent)
    own = [hold for hold in holds if hold.id == pause_id and hold.renew_by]
    return _without_holds(fleet, own) if own else fleet.intent


def end_unrenewed_holds(fleet: Snapshot) -> Intent | None:
    ended = [hold for hold in holds_of(fleet.intent) if 0 < hold.renew_by < fleet.now]
    return _without_holds(fleet, ended) if ended else None


def _is_plain_hold_of(sender: str, hold: PauseHold) -> bool:
    return hold.sent_by == sender and not hold.renew_by and not hold.is_sleep


def _without_holds(fleet: Snapshot, ended: list[PauseHold]) -> Intent:
    left = tuple(hold for hold in holds_of(fleet.intent) if hold not in ended)
    if all(hold.is_sleep for hold in left):
        return resume(fleet)
    return fleet.changed(holds=left)


def _with_hold(holds: tuple[PauseHold, ...], new: PauseHold) -> tuple[PauseHold, ...]:
    alike = [hold for hold in holds if bool(hold.renew_by) == bool(new.renew_by)]
    if len(alike) < _MOST_HOLDS:
        return (*holds, new)
    if new.renew_by:
        raise Conflict(f"the pause is held under {_MOST_HOLDS} leases, which is the limit")
    return holds  # those that need no renewal all end together, so only a name is lost
