"""Preparing for an update.

Readiness is withdrawn for the whole of an update, so its slow part is done beforehand: each worker
fetches, stages and checks the checkpoint. Nothing that a client sees depends on that, so the record
lies outside the intent, and losing it costs only time.
"""

from collections.abc import Sequence
from dataclasses import replace

from readiness.changes import labels
from readiness.changes.snapshot import Snapshot, open_preparation
from readiness.changes.updates import prepared_update
from readiness.records import (
    Intent,
    PastUpdate,
    Preparation,
    Report,
    Tower,
    UpdateProgress,
    WeightsId,
)
from readiness.refusals import Conflict, NotCommitted, Unavailable

# Beginning and ending


def begin(
    fleet: Snapshot,
    paths: tuple[str, ...],
    revision: str | None = None,
    fingerprint: str | None = None,
    sender: str = "",
    tower: Tower | None = None,
) -> Preparation:
    """It takes the place of any other. A call that is repeated joins the work under way."""
    _check_possible(fleet)
    current = open_preparation(fleet.preparation, fleet.intent)
    if current and not is_complete(fleet, current):
        is_same = (current.paths, current.fingerprint, current.tower) == (paths, fingerprint, tower)
        if is_same and revision == current.asked_revision:
            return current
    last_id = fleet.preparation.id if fleet.preparation else 0
    return Preparation(
        id=max(fleet.now, last_id + 1),
        after_update=fleet.intent.last_update,
        paths=paths,
        revision=revision,
        asked_revision=revision,
        fingerprint=fingerprint,
        tower=tower,
        sent_by=sender,
    )


def previous_weights(intent: Intent) -> WeightsId:
    """Those that a rollback would return to."""
    previous = intent.previous_weights
    if not previous:
        cause = "the fleet has had no update"
        if intent.weights.generation and not intent.is_as_booted:
            # The stored record of an update by c9fa9be has none.
            cause = "the previous weights were not recorded"
        raise Conflict(f"there is nothing to roll back to: {cause}", "no_previous_weights")
    if not previous.sources_or_boot:
        message = (
            f"can't roll back to {previous.version!r}: those weights were pushed, or came in a "
            "partial update, and no worker holds them any more; push them again"
        )
        raise Conflict(message, "no_previous_weights")
    return previous


def cancel(fleet: Snapshot) -> Preparation | None:
    current = open_preparation(fleet.preparation, fleet.intent)
    return current and replace(current, result="cancelled", message="it was cancelled")


def end_as_unchanged(fleet: Snapshot, preparation: Preparation) -> Preparation:
    current = as_it_stands(fleet, preparation)
    return replace(current, result="unchanged", message="the fleet has these weights already")


def _check_possible(fleet: Snapshot) -> None:
    intent = fleet.intent
    if intent.update:
        raise Conflict(f"update {intent.update.id} is in progress", "updating")
    if intent.sleep and intent.sleep.level:
        raise Conflict("the weights are asleep; call /wake_up?tags=weights first", "sleeping")
    if not fleet.reports or not intent.model:
        raise Unavailable("the fleet has no workers", "no_workers")


# Following the workers


def advance(fleet: Snapshot) -> Preparation | None:
    """What the workers' reports make of the open preparation, if they change it."""
    current = open_preparation(fleet.preparation, fleet.intent)
    if not current:
        return None
    progress = _progress_by_worker(fleet, current)
    for id, staged in progress.items():
        if staged.error:
            result = "rejected" if staged.rejected else "failed"
            return replace(current, result=result, message=f"worker {id}: {staged.error}")
    # A branch on the hub may move at any time, so the first worker's answer holds for all.
    for staged in progress.values():
        if not current.pinned and staged.revision is not None:
            return replace(current, pinned=True, revision=staged.revision or None)
    if message := disagreement(progress):
        return replace(current, result="rejected", message=message)
    return None


def disagreement(progress: dict[str, UpdateProgress]) -> str | None:
    """Among the workers that have finished staging."""
    of_text = {id: each.fingerprint for id, each in progress.items() if each.fingerprint}
    towers = {id: each.vision_fingerprint for id, each in progress.items()}
    of_towers = {id: tower for id, tower in towers.items() if tower is not None}
    for fingerprints in (of_text, of_towers):
        if len(set(fingerprints.values())) > 1:
            return f"the workers staged different tensors from the same source: {fingerprints}"
    return None


def is_complete(fleet: Snapshot, preparation: Preparation) -> bool:
    """Whether an update would wait for no worker that could have prepared."""
    done = _prepared(fleet, preparation)
    waiting = [report for id, report in fleet.reports.items() if id not in done]
    # Workers that are cut off can't hear of it. Others must be there to serve while they catch up.
    if any(fleet.reports[id].role != "prefill" for id in done):
        waiting = [report for report in waiting if not report.cut_off]
    return bool(fleet.reports) and not disagreement(done) and all(map(_cannot_catch_up, waiting))


def is_lost(fleet: Snapshot, preparation: Preparation) -> bool:
    """Whether Redis has forgotten it."""
    is_open = open_preparation(preparation, fleet.intent) is not None
    return is_open and (not fleet.preparation or fleet.preparation.id < preparation.id)


def as_it_stands(fleet: Snapshot, preparation: Preparation) -> Preparation:
    """A caller's preparation in a later snapshot. Raises if it can't succeed any more."""
    if is_lost(fleet, preparation):
        return preparation
    stored = fleet.preparation
    if not stored or preparation.after_update != fleet.intent.last_update:
        raise Conflict("the preparation gave way to an update", "superseded")
    if stored.id != preparation.id:
        raise Conflict("a later preparation took this one's place", "superseded")
    if stored.result:
        message = f"the weights were not prepared, and nothing has changed: {stored.message}"
        raise NotCommitted(message, stored.result)
    return stored


def _cannot_catch_up(report: Report) -> bool:
    """It needs its staging buffers to keep trying. One that only lacks a link can prepare."""
    return report.state == "stale" and report.error is not None and not report.unreachable


def _progress_by_worker(fleet: Snapshot, preparation: Preparation) -> dict[str, UpdateProgress]:
    return {
        id: report.preparing
        for id, report in sorted(fleet.reports.items())
        if report.preparing and report.preparing.update == preparation.id
    }


def _prepared(fleet: Snapshot, preparation: Preparation) -> dict[str, UpdateProgress]:
    """Of the workers that have finished."""
    progress = _progress_by_worker(fleet, preparation)
    return {id: each for id, each in progress.items() if each.fingerprint}


# The update


def changes_nothing(fleet: Snapshot, preparation: Preparation, version: str | None) -> bool:
    """Whether the fleet has the prepared tensors already, from that source and under that label."""
    live = fleet.intent.weights
    prepared = _prepared(fleet, preparation).values()
    same_tensors = {each.fingerprint for each in prepared} == {live.source_fingerprint}
    towers = {each.vision_fingerprint for each in prepared} - {None, ""}
    if preparation.tower:
        same_tensors &= preparation.tower == live.tower
    elif towers:
        same_tensors &= bool(live.tower and live.tower.fingerprint and live.tower.matches(*towers))
    return same_tensors and _came_from(live, preparation) and version in (None, live.version)


def taken_up(fleet: Snapshot, preparation: Preparation, version: str | None) -> Preparation | None:
    """The preparation as it is stored, if another call has rolled it out under that label."""
    stored = fleet.preparation
    if not stored or stored.id != preparation.id:
        return None
    if update := fleet.intent.update:
        is_its_update = update.preparation is not None and update.preparation.id == stored.id
        return stored if is_its_update and version in (None, update.version) else None
    live = fleet.intent.weights
    has_ended = live.generation > stored.after_update or stored.result == "unchanged"
    is_live = has_ended and _came_from(live, stored)
    return stored if is_live and version in (None, live.version) else None


def _came_from(weights: WeightsId, preparation: Preparation) -> bool:
    return (weights.sources_or_boot, weights.revision) == (preparation.paths, preparation.revision)


def commit(
    fleet: Snapshot,
    timeout: int,
    preparation: Preparation,
    version: str | None,
    history: Sequence[PastUpdate] | None = None,
) -> Intent:
    """Begin the update. If a worker has joined that must first prepare, the intent stays as it is.

    Workers that can't prepare are left out, and get the result from a peer. With a `history`,
    the label must not name other weights.
    """
    current = as_it_stands(fleet, preparation)
    if is_lost(fleet, preparation) or not is_complete(fleet, current):
        return fleet.intent
    update = prepared_update(fleet, timeout, current, version)
    update = labels.guard_label(update, fleet.intent, history)
    prepared = _prepared(fleet, current)
    if not labels.may_take_label(update, fleet.intent, prepared.values()):
        raise labels.taken(version)
    members = tuple(prepared) or update.members
    return fleet.changed(update=replace(update, members=members))
