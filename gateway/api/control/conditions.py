"""When a control call may return, as pure functions of a snapshot.

Each is False while the call must go on waiting, and raises if it never can succeed.
"""

from readiness import rules
from readiness.changes import Snapshot, sleep
from readiness.records import AdapterLoad, Intent, Update
from readiness.refusals import Conflict, Impossible, Incomplete, NotCommitted


def is_applied(recorded: Intent, fleet: Snapshot) -> bool:
    return rules.applied(fleet.reports.values(), recorded.epoch)


def pause_or_resume_holds(recorded: Intent, fleet: Snapshot) -> bool:
    if fleet.intent.pause != recorded.pause:
        raise Conflict("a later pause or resume took this one's place")
    if recorded.pause:
        return rules.paused(fleet.intent, fleet.reports.values())
    return is_applied(recorded, fleet)


def sleep_or_wake_holds(recorded: Intent, fleet: Snapshot) -> bool:
    intent = fleet.intent
    if intent.memory != recorded.memory:
        raise Conflict("a later sleep or wake took this one's place")
    if not all(sleep.has_followed(intent, report) for report in fleet.reports.values()):
        return False
    for id, report in fleet.reports.items():
        if report.memory.error:
            message = f"worker {id} could not follow, and keeps trying: {report.memory.error}"
            raise Incomplete(message)
    return not sleep.is_waking(intent)


def group_has_formed(recorded: Intent, name: str | None, fleet: Snapshot) -> bool:
    group = recorded.group_named(name)
    if not group or fleet.intent.group_named(name) != group:
        raise Conflict("a later group took this one's place")
    if recorded.update and fleet.intent.outcome != recorded.outcome:
        raise Conflict("the update ended while the group formed")
    for id in group.members:
        report = fleet.reports.get(id)
        if not report:
            message = f"worker {id} left the fleet while the group formed"
            raise Conflict(message, "group_changed")
        joined = report.joined(group)
        if joined and joined.error:
            raise Impossible(f"worker {id}: {joined.error}")
    all_joined = all(fleet.reports[id].joined(group) for id in group.members)
    return all_joined and is_applied(recorded, fleet)


def parts_are_staged(update: Update, fleet: Snapshot) -> bool:
    if not _is_open(update.id, fleet):
        return update_has_committed(update.id, fleet)
    progress = [report.progress_of(update.id) for report in fleet.participants().values()]
    staged = [each and not each.error and each.parts >= len(update.parts) for each in progress]
    return bool(staged) and all(staged)


def update_has_committed(update_id: int, fleet: Snapshot) -> bool:
    """On every member. A rollback is raised only when every member has rolled back."""
    intent = fleet.intent
    is_followed = rules.applied(fleet.reports.values(), intent.epoch_for_readiness)
    if _is_open(update_id, fleet) or not is_followed:
        return False
    if intent.weights.generation == update_id:
        return True
    outcome = intent.outcome
    if not outcome or outcome.update != update_id:
        raise Conflict(f"update {update_id} has ended, and a later one has taken its place")
    effect = "the old weights serve on"
    if all_are_stale(fleet):
        effect = "every worker is stale until it holds complete weights"
    message = f"the update was rolled back, and {effect}: {outcome.message}"
    raise NotCommitted(message, "version_taken" if outcome.version_taken else outcome.result)


def load_has_ended(load: AdapterLoad, fleet: Snapshot) -> bool:
    """A trainer may send one load to each gateway. The last then stands for them all."""
    asked = (load.name, load.source, load.upload, load.version)
    still_open = fleet.intent.adapter_loads
    return all((each.name, each.source, each.upload, each.version) != asked for each in still_open)


def all_are_stale(fleet: Snapshot) -> bool:
    reports = fleet.reports.values()
    return bool(reports) and all(report.state == "stale" for report in reports)


def _is_open(update_id: int, fleet: Snapshot) -> bool:
    return fleet.intent.update is not None and fleet.intent.update.id == update_id
