"""Keeping two trainers' tensors apart when their calls carry no update's id.

A start that takes another's place may come from a restarted trainer or from a second one, and
nothing tells which. If the first is alive, it sends its parts into whichever update is open. So
until its own update would have timed out, calls with no id must prove to have one sender.
"""

from dataclasses import replace

from readiness.changes.snapshot import Snapshot
from readiness.records import Broadcast, CheckpointPart, Intent, Part, Rival, Update
from readiness.refusals import Conflict


def with_rival(intent: Intent, displaced: Update) -> Intent:
    return replace(intent, rival=Rival(displaced.id, displaced.deadline, displaced.sent_by))


def live_rival(fleet: Snapshot) -> Rival | None:
    rival = fleet.intent.rival
    return rival if rival and fleet.now <= rival.until else None


def check_part(fleet: Snapshot, update: Update, part: Part, *, has_id: bool) -> None:
    if not update.rival or not update.parts:
        return
    if has_id and not update.has_part_without_id:
        return
    both_lack_ids = update.has_part_without_id and not has_id
    if not both_lack_ids or not _have_one_sender(fleet, update.rival, (*update.parts, part)):
        raise _refusal(update, "this part comes from the trainer that sent the earlier ones")


def check_finish(update: Update, *, has_id: bool, partial: bool) -> None:
    """Whoever sends any other finish, it commits a whole model or nothing."""
    if update.rival and partial and not has_id:
        raise _refusal(update, "this partial finish comes from the trainer that sent the parts")


def _have_one_sender(fleet: Snapshot, rival: Rival, parts: tuple[Part, ...]) -> bool:
    """A group carries only its own trainer's tensors, and forming it anew ends the update."""
    if any(isinstance(part, CheckpointPart) for part in parts):
        return len(set(parts)) == 1
    names = {part.group_name for part in parts if isinstance(part, Broadcast)}
    if len(names) == 1:
        return True
    # A trainer with a group for each pipeline stage forms them all before it starts.
    groups = map(fleet.intent.group_named, names)
    return all(group and group.id > rival.update for group in groups)


def _refusal(update: Update, claim: str) -> Conflict:
    assert update.rival
    starter = f" by {update.rival.sent_by}" if update.rival.sent_by else ""
    message = (
        f"an earlier start{starter} was never finished, so nothing shows that {claim}; "
        "send the start's update_id with every call, or, if the earlier trainer has died, "
        "POST /cancel_weight_update and start again"
    )
    return Conflict(message, "update_id_required")
