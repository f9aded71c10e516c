"""How an update ends. Whichever process sees first that its end is due records it."""

from dataclasses import replace

from readiness.changes.labels import may_take_label, why_taken
from readiness.changes.preparations import disagreement
from readiness.changes.rollback import roll_back
from readiness.changes.snapshot import Snapshot
from readiness.records import (
    ForeignPart,
    Intent,
    Outcome,
    Report,
    Tower,
    Update,
    UpdateProgress,
    WeightsId,
)

_EARLIER = "; before that, in this pause: "


def end_update(fleet: Snapshot) -> Intent | None:
    """The commit or the rollback that is due, if either is."""
    update = fleet.intent.update
    if not update:
        return None
    reports = fleet.participants()
    progress = _progress_by_worker(reports, update)
    outcome = (
        _failure(update, reports, progress)
        or _result_of_staging(fleet.intent, update, reports, progress)
        or _timeout(update, progress, fleet.now)
        or _lost_trainer(update, fleet.now)
        or _broken_broadcast(fleet, update, progress)
    )
    if not outcome:
        return None
    if outcome.result != "committed":
        return roll_back(fleet, _with_earlier_cause(fleet.intent, outcome))
    return fleet.changed(
        update=None,
        outcome=outcome,
        weights=_with_tower(_new_weights(update, progress), fleet.intent.weights, update, progress),
        previous_weights=fleet.intent.weights,
    )


def _with_earlier_cause(intent: Intent, outcome: Outcome) -> Outcome:
    """The rest of a training step fails for want of the buckets that were rolled back."""
    earlier = intent.outcome
    if not intent.pause or not earlier or not earlier.lost_a_training_step:
        return outcome
    if earlier.update < intent.pause_epoch:
        return outcome
    first_cause = earlier.message.rpartition(_EARLIER)[2]
    return replace(outcome, message=f"{outcome.message}{_EARLIER}{first_cause}")


def _progress_by_worker(reports: dict[str, Report], update: Update) -> dict[str, UpdateProgress]:
    """A worker that has not begun counts as having made no progress."""
    return {
        id: report.progress_of(update.id) or UpdateProgress(update.id)
        for id, report in reports.items()
    }


def _failure(
    update: Update, reports: dict[str, Report], progress: dict[str, UpdateProgress]
) -> Outcome | None:
    if not reports:
        return Outcome(update.id, "failed", "every worker that it began with has left")
    # A trainer sends the whole of a part before it reads the reply. If the rollback came first, it
    # would wait for the workers that had not received it all, for ever.
    is_arriving = any(staged.parts < len(update.parts) for staged in progress.values())
    for id, staged in sorted(progress.items()):
        if staged.error and not (is_arriving and _keeps_in_step(update, staged)):
            message = f"worker {id}: {staged.error}"
            return Outcome(update.id, "rejected" if staged.rejected else "failed", message)
    return None


def _keeps_in_step(update: Update, staged: UpdateProgress) -> bool:
    """Whether a worker with an error still reads all that another server's trainer sends."""
    has_read_all = staged.parts == len(update.parts)
    is_foreign = any(isinstance(part, ForeignPart) for part in update.parts)
    return staged.keeps_receiving or (has_read_all and is_foreign)


def _result_of_staging(
    intent: Intent, update: Update, reports: dict[str, Report], progress: dict[str, UpdateProgress]
) -> Outcome | None:
    if not update.commit or not all(staged.fingerprint for staged in progress.values()):
        return None
    if message := disagreement(progress):
        return Outcome(update.id, "rejected", message)
    # A partial update needs the old weights beneath it, which a stale worker lacks.
    complete = any(staged.tensors == staged.total for staged in progress.values())
    if not complete and all(report.state == "stale" for report in reports.values()):
        message = "every worker is stale, so it must cover every tensor"
        return Outcome(update.id, "rejected", message)
    if not may_take_label(update, intent, progress.values()):
        return Outcome(update.id, "rejected", why_taken(update.version), version_taken=True)
    return Outcome(update.id, "committed")


def _timeout(update: Update, progress: dict[str, UpdateProgress], now: int) -> Outcome | None:
    last_progress = max(staged.progressed_at for staged in progress.values())
    if now <= max(update.deadline, last_progress + update.timeout):
        return None
    return Outcome(update.id, "timed_out", f"it made no progress for {update.timeout / 1000:g} s")


def _lost_trainer(update: Update, now: int) -> Outcome | None:
    """Once a commit has been asked for, the update needs its trainer no more."""
    if update.commit or not update.renew_by or now <= update.renew_by:
        return None
    return Outcome(update.id, "timed_out", "its trainer stopped renewing it")


def _broken_broadcast(
    fleet: Snapshot, update: Update, progress: dict[str, UpdateProgress]
) -> Outcome | None:
    """A broadcast needs every rank, so without one the others would wait until the deadline."""
    staged_everywhere = min(staged.parts for staged in progress.values())
    names = {part.group_name for part in update.broadcasts(first=staged_everywhere)}
    groups = filter(None, map(fleet.intent.group_named, names))
    gone = [id for group in groups for id in group.members if id not in fleet.reports]
    if not gone:
        return None
    return Outcome(update.id, "failed", f"worker {min(gone)} left in the middle of a broadcast")


def _new_weights(update: Update, progress: dict[str, UpdateProgress]) -> WeightsId:
    (fingerprint,) = {staged.fingerprint for staged in progress.values() if staged.fingerprint}
    rebuildable = not update.broadcasts() and not update.partial
    return WeightsId(
        generation=update.id,
        version=update.version or f"update-{update.id}",
        fingerprint=fingerprint,
        sources=update.paths if rebuildable else (),
        revision=_commit_on_the_hub(update, progress),
        shard_stamps=max(staged.shard_stamps for staged in progress.values()),
    )


def _with_tower(
    new: WeightsId, old: WeightsId, update: Update, progress: dict[str, UpdateProgress]
) -> WeightsId:
    staged = {each.vision_fingerprint for each in progress.values()} - {None}
    if update.preparation and update.preparation.tower:
        return replace(new, tower=update.preparation.tower)
    if not staged:
        return new
    if fingerprint := max(filter(None, staged), default=None):
        return replace(new, tower=Tower(fingerprint, new.folders, new.revision))
    return replace(new, tower=old.tower_or_source, kept_tower=True)


def _commit_on_the_hub(update: Update, progress: dict[str, UpdateProgress]) -> str | None:
    """A restart must find these very files after their branch has moved."""
    if update.preparation:
        return update.preparation.revision
    commits = [staged.revision for staged in progress.values() if staged.revision]
    return min(commits) if commits and len(set(update.parts)) == 1 else None
