"""What to record when Redis has gone back in time.

Redis may restart empty, be restored from a snapshot, or fail over to a replica that lags. A
process that knows no better may then record a change on top of that past. Its intent has the
highest epoch, but would undo what the fleet has done since.
"""

from dataclasses import replace

from readiness.changes.snapshot import Snapshot
from readiness.records import Intent


def undoes(intent: Intent, other: Intent) -> bool:
    """Whether `intent` lacks the model, a commit, a pause or a resume that `other` has."""
    older_weights = _weights_order(intent) < _weights_order(other)
    return older_weights or _pause_order(intent) < _pause_order(other)


def is_behind(intent: Intent, known: Intent) -> bool:
    return intent.epoch < known.epoch or undoes(intent, known)


def restore(fleet: Snapshot, known: Intent) -> Intent:
    """What Redis should hold, now that it is behind an intent that a process knows."""
    stored = fleet.intent
    if known.epoch > stored.epoch and not undoes(known, stored):
        return known
    older, newer = sorted((known, stored), key=lambda intent: intent.epoch)
    of_weights = max(newer, older, key=_weights_order)
    of_pause = max(newer, older, key=_pause_order)
    # On a tie, the side with the later weights knows that this update was committed.
    outcomes = [each.outcome for each in (of_weights, newer, older) if each.outcome]
    outcome = max(outcomes, key=lambda each: each.update, default=None)
    last_ended = max(outcome.update if outcome else 0, of_weights.weights.generation)
    return replace(
        newer,
        epoch=max(fleet.next_epoch, known.epoch + 1),
        model=of_weights.model,
        weights=of_weights.weights,
        previous_weights=of_weights.previous_weights,
        pause=of_pause.pause,
        pause_epoch=of_pause.pause_epoch,
        finishing=of_pause.finishing,
        sleep=of_pause.sleep,
        holds=of_pause.holds,
        holds_epoch=of_pause.holds_epoch,
        update=newer.update if newer.update and newer.update.id > last_ended else None,
        outcome=outcome,
        abort_epoch=max(newer.abort_epoch, older.abort_epoch),
        recompute_epoch=max(newer.recompute_epoch, older.recompute_epoch),
        reset_epoch=max(newer.reset_epoch, older.reset_epoch),
    )


def _weights_order(intent: Intent) -> tuple[int, bool]:
    return intent.weights.generation, intent.model is not None


def _pause_order(intent: Intent) -> tuple[int, bool]:
    return intent.pause_epoch, not intent.finishing
