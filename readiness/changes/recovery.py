"""What to record when Redis has gone back in time.

Redis may restart empty, be restored from a snapshot, or fail over to a replica that lags. A
process that knows no better may then record a change on top of that past. Its intent has the
highest epoch, but would undo what the fleet has done since.
"""

from dataclasses import replace

from readiness.changes.snapshot import Snapshot
from readiness.records import AdapterId, Intent


def undoes(intent: Intent, other: Intent) -> bool:
    """Whether `intent` lacks the model, a commit, an unload, a pause or a resume of `other`."""
    older_weights = _weights_order(intent) < _weights_order(other)
    older_pause = _pause_order(intent) < _pause_order(other)
    return older_weights or older_pause or _has_older_adapters(intent, other)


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
        _with_later_adapters(newer, older),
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


def _has_older_adapters(intent: Intent, other: Intent) -> bool:
    if intent.adapters_epoch < other.adapters_epoch:
        return True
    return intent.adapters is not other.adapters and _latest(intent, other) != intent.adapters


def _with_later_adapters(newer: Intent, older: Intent) -> Intent:
    """The later change says which names there are. Each stands for its latest generation."""
    earlier, later = sorted((older, newer), key=lambda intent: intent.adapters_epoch)
    generations = {adapter.name: adapter.generation for adapter in earlier.adapters}
    loads = [load for load in later.adapter_loads if load.id > generations.get(load.name, 0)]
    return replace(
        newer,
        adapters=_latest(later, earlier),
        adapter_loads=tuple(loads),
        unloaded_adapters=later.unloaded_adapters,
        overridden_modules=later.overridden_modules,
        adapters_epoch=later.adapters_epoch,
    )


def _latest(intent: Intent, other: Intent) -> tuple[AdapterId, ...]:
    """The adapters of `intent`, but those of `other` where it has a later one of that name."""
    others = {adapter.name: adapter for adapter in other.adapters}
    return tuple(
        max(adapter, others.get(adapter.name, adapter), key=lambda each: each.generation)
        for adapter in intent.adapters
    )


def _weights_order(intent: Intent) -> tuple[int, bool]:
    return intent.weights.generation, intent.model is not None


def _pause_order(intent: Intent) -> tuple[int, bool]:
    return intent.pause_epoch, not intent.finishing
