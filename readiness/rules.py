"""What follows from an intent and its reports: readiness, an update's end, and what to write.

Nobody leads. Each process reads a snapshot, calls `next_write`, and writes the result on condition
that the snapshot is still current. These functions are pure, so all processes agree on the result.
"""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Literal

from readiness.changes import (
    Snapshot,
    end_pause_leases,
    is_behind,
    participants,
    restore,
    roll_back,
)
from readiness.history import ended_preparation, ended_update, new_label, replaced_boot_weights
from readiness.labels import may_take_label, why_taken
from readiness.preparing import advance
from readiness.records import (
    ForeignPart,
    Intent,
    Outcome,
    PastUpdate,
    Preparation,
    Report,
    Update,
    UpdateProgress,
    WeightsId,
)
from readiness.sleep import end_wake, is_waking

WAYS_OUT_OF_STALE = (
    "Unless a worker is still catching up, push the weights again, "
    "or run `tidegate rollout SOURCE` or `tidegate rollout --boot`."
)
_EARLIER = "; before that, in this pause: "

Reason = Literal[
    "starting",
    "no_workers",
    "pausing",
    "paused",
    "resuming",
    "sleeping",
    "waking",
    "updating",
    "stale_weights",
    "draining",
]


# Readiness


def applied(reports: Collection[Report], epoch: int) -> bool:
    return all(report.epoch >= epoch for report in reports)


def paused(intent: Intent, reports: Collection[Report]) -> bool:
    """Whether the pause has taken hold, so that no member will sample until a resume."""
    if not intent.pause or not applied(reports, intent.pause_epoch):
        return False
    return all(report.frozen for report in reports)


def can_decode(report: Report) -> bool:
    return report.state == "serving" and report.role != "prefill"


def keeps_the_fleet_ready(report: Report) -> bool:
    """Whether storing it can't take the last decoder away. A prefill worker never was one."""
    return report.state == "serving"


def may_join(intent: Intent, report: Report) -> bool:
    """Whether a worker without a lease may take one.

    A pause doesn't wait for such a worker, and may have returned already. If the worker joined
    while it still sampled, that would break the pause's promise, so it must freeze first.
    """
    may_have_returned = intent.pause is not None and not intent.finishing
    return report.epoch == intent.epoch and (report.frozen or not may_have_returned)


def why_unready(intent: Intent, reports: Collection[Report]) -> Reason | None:
    if intent.update:
        return "updating"
    if intent.sleep:
        return "waking" if is_waking(intent) else "sleeping"
    if intent.pause:
        return "paused" if paused(intent, reports) else "pausing"
    if not reports:
        return "no_workers"
    if not intent.model or not applied(reports, 1):
        return "starting"
    if not applied(reports, intent.pause_epoch):
        return "resuming"
    if not applied(reports, intent.epoch) or _a_backend_is_joining(intent, reports):
        return "updating"
    if any(can_decode(report) for report in reports):
        return None
    if any(report.state == "stale" and not report.unreachable for report in reports):
        return "stale_weights"
    return "no_workers"


def _a_backend_is_joining(intent: Intent, reports: Collection[Report]) -> bool:
    """A backend that joins a broadcast group itself generates nothing until the group is whole."""
    group = intent.group
    if not group or not group.is_passthrough:
        return False
    return any(report.id in group.members and report.group != group.id for report in reports)


# The end of an update


def end_update(fleet: Snapshot) -> Intent | None:
    """The commit or the rollback that is due, if either is."""
    update = fleet.intent.update
    if not update:
        return None
    reports = participants(fleet)
    progress = _progress_by_worker(reports, update)
    outcome = (
        _failure(update, reports, progress)
        or _result_of_staging(update, reports, progress)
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
        weights=_new_weights(update, progress),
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
        if staged.error and not (is_arriving and _stays_in_step(update, staged)):
            message = f"worker {id}: {staged.error}"
            return Outcome(update.id, "rejected" if staged.rejected else "failed", message)
    return None


def _stays_in_step(update: Update, staged: UpdateProgress) -> bool:
    """Whether a worker with an error still reads all that another server's trainer sends."""
    has_read_all = staged.parts == len(update.parts)
    is_foreign = any(isinstance(part, ForeignPart) for part in update.parts)
    return staged.keeps_receiving or (has_read_all and is_foreign)


def _result_of_staging(
    update: Update, reports: dict[str, Report], progress: dict[str, UpdateProgress]
) -> Outcome | None:
    fingerprints = {id: staged.fingerprint for id, staged in progress.items()}
    if not update.commit or not all(fingerprints.values()):
        return None
    if len(set(fingerprints.values())) > 1:
        message = f"the workers staged different tensors from the same source: {fingerprints}"
        return Outcome(update.id, "rejected", message)
    # A partial update needs the old weights beneath it, which a stale worker lacks.
    complete = any(staged.tensors == staged.total for staged in progress.values())
    if not complete and all(report.state == "stale" for report in reports.values()):
        message = "every worker is stale, so it must cover every tensor"
        return Outcome(update.id, "rejected", message)
    if not may_take_label(fingerprints.values(), update.label_fingerprints):
        return Outcome(update.id, "rejected", why_taken(update.version), version_taken=True)
    return Outcome(update.id, "committed")


def _timeout(update: Update, progress: dict[str, UpdateProgress], now: int) -> Outcome | None:
    last_progress = max(staged.progressed_at for staged in progress.values())
    if now <= max(update.deadline, last_progress + update.timeout):
        return None
    return Outcome(update.id, "timed_out", f"it made no progress for {update.timeout / 1000:g} s")


def _lost_trainer(update: Update, now: int) -> Outcome | None:
    """Once a commit has been asked for, the update needs its trainer no more."""
    if update.commit or not update.lease_until or now <= update.lease_until:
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


def _commit_on_the_hub(update: Update, progress: dict[str, UpdateProgress]) -> str | None:
    """A restart must find these very files after their branch has moved."""
    if update.preparation:
        return update.preparation.revision
    commits = [staged.revision for staged in progress.values() if staged.revision]
    return min(commits) if commits and len(set(update.parts)) == 1 else None


# What to write


@dataclass(frozen=True, slots=True)
class Renewal:
    """A gateway renews the lease of a worker that it has a live link to."""

    report: Report
    may_join: bool


@dataclass(frozen=True, slots=True)
class Write:
    """One atomic write. A new intent deletes the ready key, and needs `revision` to be current."""

    revision: str
    intent: Intent | None = None
    recovering_until: int = 0
    # A member's report is written whatever the revision; a new member's only if it may join.
    report: Report | None = None
    lease_until: int = 0
    may_join: bool = False
    renewals: tuple[Renewal, ...] = ()  # written only if the revision is current
    # If the revision is current: the ready key's new expiry, 0 to delete it, None to leave it.
    ready_until: int | None = None
    whole_part: bytes = b""  # the intent's last part with its list of tensors, to store apart
    # In place of all the above. It needs `revision` to be current, and leaves the ready key alone.
    preparation: Preparation | None = None
    for_history: PastUpdate | None = None  # goes with an intent or a preparation


def write_intent(
    fleet: Snapshot, intent: Intent, whole_part: bytes = b"", sender: str = ""
) -> Write:
    ended = (
        ended_update(fleet, intent)
        or replaced_boot_weights(fleet, intent)
        or new_label(fleet, intent, sender)
    )
    return Write(fleet.revision, intent, whole_part=whole_part, for_history=ended)


def write_preparation(fleet: Snapshot, preparation: Preparation) -> Write:
    ended = ended_preparation(fleet, preparation)
    return Write(fleet.revision, preparation=preparation, for_history=ended)


def next_write(
    fleet: Snapshot,
    known: Intent,
    report: Report | None,
    lease: int,
    trusted: bool,
    linked: Collection[Report] = (),
) -> Write | None:
    """What a process should write, given the newest intent that it knew before it read `fleet`.

    A worker gives its own report, and a gateway those that its live links have brought. Until a
    process trusts Redis to list every member, it only restores the intent and stores reports.
    """
    lease_until = fleet.now + lease
    if is_behind(fleet.intent, known):
        return Write(fleet.revision, intent=restore(fleet, known), recovering_until=lease_until)
    if report and report.id not in fleet.reports and not may_join(fleet.intent, report):
        report = None
    renewed = _reports_to_renew(fleet, linked, lease)
    reports = [report, *renewed] if report else renewed

    # A worker's news may change how the update ends, so that is written first.
    if trusted and not any(fleet.reports.get(each.id) != each for each in reports):
        ended = end_update(fleet) or end_wake(fleet) or end_pause_leases(fleet)
        if ended:
            return write_intent(fleet, ended)
        if preparation := advance(fleet):
            return write_preparation(fleet, preparation)

    ready_until = _ready_until(fleet, reports, lease_until, trusted)
    if not reports and ready_until == fleet.ready_until:
        return None
    return Write(
        fleet.revision,
        report=report,
        lease_until=lease_until,
        may_join=report is not None and may_join(fleet.intent, report),
        renewals=tuple(Renewal(each, may_join(fleet.intent, each)) for each in renewed),
        ready_until=None if ready_until == fleet.ready_until else ready_until,
    )


def _reports_to_renew(fleet: Snapshot, linked: Collection[Report], lease: int) -> list[Report]:
    """A worker with a live link gets traffic, so it must stay a member that pauses wait for."""
    reports = []
    for report in linked:
        stored = fleet.reports.get(report.id)
        if not stored:
            if may_join(fleet.intent, report):
                reports.append(report)
            continue
        running_out = fleet.leases[report.id] - fleet.now < lease / 2
        if report.is_newer_than(stored) and (running_out or report.cut_off):
            reports.append(report)
        elif running_out:
            reports.append(stored)
    return reports


def _ready_until(fleet: Snapshot, renewed: list[Report], lease_until: int, trusted: bool) -> int:
    members = {**fleet.reports, **{report.id: report for report in renewed}}
    if why_unready(fleet.intent, members.values()):
        return 0
    if not trusted:
        return fleet.ready_until
    # If every process dies, nobody deletes the key. So it expires with the last serving worker.
    # After a brief read, the key's present expiry stands for the leases that we don't know.
    leases = {**fleet.leases, **{report.id: lease_until for report in renewed}}
    decoders = [id for id, member in members.items() if can_decode(member)]
    return max(leases.get(id, fleet.ready_until) for id in decoders)
