"""What follows from an intent and its reports: readiness, an update's next step, and what to write.

Nobody leads. Each process reads a snapshot, calls `plan`, and writes the result on condition that the
snapshot is still current. Since these functions are pure, all processes agree on the result.
"""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Literal

from readiness.changes import Snapshot, participants
from readiness.records import Intent, Outcome, Report, Update, WeightsId

Reason = Literal[
    "starting",
    "no_workers",
    "pausing",
    "paused",
    "resuming",
    "updating",
    "stale_weights",
    "draining",
]


def applied(reports: Collection[Report], epoch: int) -> bool:
    return all(report.epoch >= epoch for report in reports)


def paused(intent: Intent, reports: Collection[Report]) -> bool:
    """Whether the pause has taken hold, so that no member will sample until a resume."""
    return (
        bool(intent.pause)
        and applied(reports, intent.pause_epoch)
        and all(r.frozen for r in reports)
    )


def can_decode(report: Report) -> bool:
    return report.state == "serving" and report.role != "prefill"


def may_join(intent: Intent, report: Report) -> bool:
    """A pause may have returned without this worker, so it joins only when frozen too."""
    return report.epoch == intent.epoch and (report.frozen or not intent.pause)


def why_unready(intent: Intent, reports: Collection[Report]) -> Reason | None:
    if intent.update:
        return "updating"
    if intent.pause:
        return "paused" if paused(intent, reports) else "pausing"
    if not reports:
        return "no_workers"
    if not intent.model or not applied(reports, 1):
        return "starting"
    if not applied(reports, intent.pause_epoch):
        return "resuming"
    if not applied(reports, intent.epoch):
        return "updating"
    group = intent.group
    if group and group.raw and any(r.id in group.members and r.group != group.id for r in reports):
        return "updating"  # vLLM's engine does nothing else while it joins a group
    if any(map(can_decode, reports)):
        return None
    return "stale_weights" if any(report.state == "stale" for report in reports) else "no_workers"


def end_update(fleet: Snapshot) -> Intent | None:
    """The commit or the rollback that is due, if either is."""
    update = fleet.intent.update
    if not update:
        return None
    outcome, fingerprint = _verdict(update, participants(fleet), fleet.now)
    if not outcome and (lost := _lost_in_broadcast(fleet, update)):
        outcome = Outcome(update.id, "failed", f"worker {lost} left in the middle of a broadcast")
    if not outcome:
        return None
    if outcome.result != "committed":
        return fleet.changed(update=None, outcome=outcome)
    paths = tuple(part.path for part in update.parts if part.path)
    sources = paths if len(paths) == len(update.parts) and not update.partial else ()
    weights = WeightsId(update.id, update.version or f"update-{update.id}", fingerprint, sources)
    return fleet.changed(update=None, outcome=outcome, weights=weights)


def _lost_in_broadcast(fleet: Snapshot, update: Update) -> str | None:
    """A broadcast needs every rank, so without one the others would wait until the deadline."""
    group, stagings = (
        fleet.intent.group,
        [report.staging for report in participants(fleet).values()],
    )
    staged = min(
        staging.parts if staging and staging.update == update.id else 0 for staging in stagings
    )
    if group and any(part.path is None for part in update.parts[staged:]):
        return next((id for id in group.members if id not in fleet.reports), None)
    return None


def _verdict(update: Update, reports: dict[str, Report], now: int) -> tuple[Outcome | None, str]:
    if not reports:
        return Outcome(update.id, "failed", "every worker that it began with has left"), ""
    stagings = {
        id: r.staging for id, r in reports.items() if r.staging and r.staging.update == update.id
    }
    for id, staging in sorted(stagings.items()):
        if staging.error:
            result: Literal["rejected", "failed"] = "rejected" if staging.rejected else "failed"
            return Outcome(update.id, result, f"worker {id}: {staging.error}"), ""
    fingerprints = {
        id: staging.fingerprint for id, staging in stagings.items() if staging.fingerprint
    }
    if update.commit and len(fingerprints) == len(reports):
        if len(set(fingerprints.values())) > 1:
            message = f"the workers staged different tensors from the same source: {fingerprints}"
            return Outcome(update.id, "rejected", message), ""
        if not any(
            s.tensors == s.total or reports[id].state != "stale" for id, s in stagings.items()
        ):
            return Outcome(
                update.id, "rejected", "every worker is stale, so it must cover every tensor"
            ), ""
        return Outcome(update.id, "committed"), next(iter(fingerprints.values()))
    if now > max([update.deadline, *(s.progressed_at + update.timeout for s in stagings.values())]):
        return Outcome(
            update.id, "timed_out", f"it made no progress for {update.timeout / 1000:g} s"
        ), ""
    return None, ""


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
    # If the revision is current: the ready key's new expiry, 0 to delete it, None to leave it.
    ready_until: int | None = None


def next_write(
    fleet: Snapshot, known: Intent, report: Report | None, lease: int, trusted: bool
) -> Write | None:
    """What a process should write, given the newest intent that it knew before reading `fleet`.

    Until a process trusts Redis to know every member, it only writes back and reports.
    """
    if known.epoch > fleet.intent.epoch:
        return Write(fleet.revision, intent=known, recovering_until=fleet.now + lease)
    write = Write(fleet.revision)
    if report and (report.id in fleet.reports or may_join(fleet.intent, report)):
        until = fleet.now + lease
        write = replace(
            write, report=report, lease_until=until, may_join=may_join(fleet.intent, report)
        )
        if trusted and fleet.reports.get(report.id) == report and (ended := end_update(fleet)):
            return Write(fleet.revision, intent=ended)
        reports, leases = {**fleet.reports, report.id: report}, {**fleet.leases, report.id: until}
        fleet = replace(fleet, reports=reports, leases=leases)
    elif trusted and (ended := end_update(fleet)):
        return Write(fleet.revision, intent=ended)
    if why_unready(fleet.intent, fleet.reports.values()):
        ready_until = 0
    elif trusted:
        # The key outlives no worker that justifies it, even if every process dies.
        ready_until = max(
            fleet.leases[id] for id, member in fleet.reports.items() if can_decode(member)
        )
    else:
        ready_until = fleet.ready_until
    if ready_until != fleet.ready_until:
        return replace(write, ready_until=ready_until)
    return write if write.report else None
