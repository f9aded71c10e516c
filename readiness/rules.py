"""What follows from an intent and its reports: readiness, and what to write.

Nobody leads. Each process reads a snapshot, calls `next_write`, and writes the result on condition
that the snapshot is still current. These functions are pure, so all processes agree on the result.
"""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

from readiness.changes import Snapshot, preparations
from readiness.changes.adapters import end_load
from readiness.changes.outcomes import end_update
from readiness.changes.pauses import end_unrenewed_holds
from readiness.changes.recovery import is_behind, restore
from readiness.changes.sleep import end_wake, is_waking
from readiness.history import entry_for_intent, entry_for_preparation
from readiness.records import Intent, PastUpdate, Preparation, Report

WAYS_OUT_OF_STALE = (
    "Unless a worker is still catching up, push the weights again, "
    "or run `tidegate rollout SOURCE` or `tidegate rollout --boot`."
)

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


def _is_ready(report: Report) -> bool:
    """Whether the fleet's readiness can rest on it."""
    return can_decode(report) and not (report.adapters and report.adapters.is_starting)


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
    if not applied(reports, intent.epoch_for_readiness) or _a_backend_is_joining(intent, reports):
        return "updating"
    if any(_is_ready(report) for report in reports):
        return None
    if any(can_decode(report) for report in reports):
        return "starting"
    if any(report.state == "stale" and not report.unreachable for report in reports):
        return "stale_weights"
    return "no_workers"


def _a_backend_is_joining(intent: Intent, reports: Collection[Report]) -> bool:
    """A backend that joins a broadcast group itself generates nothing until the group is whole."""
    group = intent.group
    if not group or not group.is_passthrough:
        return False
    return any(report.id in group.members and report.group != group.id for report in reports)


# What to write


@dataclass(frozen=True, slots=True)
class Renewal:
    """A gateway renews the lease of a worker that it has a live link to."""

    report: Report
    may_join: bool


@dataclass(frozen=True, slots=True)
class Write:
    """One atomic write. A new intent needs `revision` to be current."""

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
    keeps_ready_key: bool = False  # otherwise a new intent deletes it
    # In place of all the above. It needs `revision` to be current, and leaves the ready key alone.
    preparation: Preparation | None = None
    for_history: PastUpdate | None = None  # goes with an intent or a preparation


def write_intent(
    fleet: Snapshot, intent: Intent, whole_part: bytes = b"", sender: str = ""
) -> Write:
    entry = entry_for_intent(fleet, intent, sender)
    return Write(
        fleet.revision,
        intent,
        whole_part=whole_part,
        keeps_ready_key=intent.epoch_for_readiness < intent.epoch,
        for_history=entry,
    )


def write_preparation(fleet: Snapshot, preparation: Preparation) -> Write:
    entry = entry_for_preparation(fleet, preparation)
    return Write(fleet.revision, preparation=preparation, for_history=entry)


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

    # A worker's new report may change how the update ends, so that is written first.
    if trusted and not any(fleet.reports.get(each.id) != each for each in reports):
        ended = (
            end_update(fleet) or end_wake(fleet) or end_unrenewed_holds(fleet) or end_load(fleet)
        )
        if ended:
            return write_intent(fleet, ended)
        if preparation := preparations.advance(fleet):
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
    decoders = [id for id, member in members.items() if _is_ready(member)]
    return max(leases.get(id, fleet.ready_until) for id in decoders)
