"""Ending an update without a commit, and what that does to its trainer's groups.

Other servers' trainers form a group once, and their broadcasts carry no name or checksum. If one
were left unread, every later part would get the tensors of the part before it. So its group breaks.
"""

from dataclasses import replace

from readiness.changes.snapshot import Snapshot
from readiness.records import Group, Intent, Outcome, Rival, Update


def roll_back(fleet: Snapshot, outcome: Outcome) -> Intent:
    update = fleet.intent.update
    assert update
    outcome = replace(outcome, lost_a_training_step=update.is_training_step)
    intent = fleet.changed(update=None, outcome=outcome)
    if outcome.result == "timed_out" and not update.commit:
        # Its trainer may only be slow, and hears nothing of this until its next call.
        rival = Rival(update.id, fleet.now + update.timeout, update.sent_by)
        intent = replace(intent, rival=rival)
    for part in update.broadcasts(first=_parts_received(fleet, update)):
        cause = f"a broadcast was cut short: {outcome.message}"
        intent = _with_broken_group(intent, part.group_name, cause)
    return intent


def miss_part(fleet: Snapshot, group_name: str | None, cause: str) -> Intent:
    """A part was refused before any worker had heard of it, but its trainer may have sent it."""
    group = fleet.intent.group_named(group_name)
    if not group or not group.queues_broadcasts:
        return fleet.intent
    update = fleet.intent.update
    if update and _is_sent_through(update, group):
        intent = roll_back(fleet, Outcome(update.id, "cancelled", f"a part was refused: {cause}"))
    else:
        intent = fleet.changed()
    return _with_broken_group(intent, group_name, f"a part was refused unread: {cause}")


def _parts_received(fleet: Snapshot, update: Update) -> int:
    progress = [report.progress_of(update.id) for report in fleet.participants().values()]
    return min((each.parts if each else 0 for each in progress), default=0)


def _is_sent_through(update: Update, group: Group) -> bool:
    """Only SGLang's groups have names, and only our own client renews its update."""
    if update.commit or update.renew_by:
        return False
    return update.is_training_step == bool(group.name)


def _with_broken_group(intent: Intent, name: str | None, cause: str) -> Intent:
    group = intent.group_named(name)
    if not group or not group.queues_broadcasts or group.broken:
        return intent
    broken = replace(group, broken=cause)
    if name is None:
        return replace(intent, group=broken)
    named_groups = tuple(broken if each is group else each for each in intent.named_groups)
    return replace(intent, named_groups=named_groups)
