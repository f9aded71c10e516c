"""The broadcast groups through which trainers send weights."""

from dataclasses import replace

from readiness.changes.rollback import roll_back
from readiness.changes.snapshot import Snapshot
from readiness.records import Broadcast, ForeignPart, Group, Intent, Outcome, PassthroughPart
from readiness.refusals import Conflict, Impossible, Unavailable

_MOST_NAMED_GROUPS = 64  # each costs every worker a process


def set_group(fleet: Snapshot, request: Group, update_id: int | None = None) -> Intent:
    """`request` is the group as its trainer asks for it, with no id or members yet."""
    if update_id is not None:
        # A trainer whose update was superseded would take the workers out of its successor's group.
        fleet.open_update(update_id)
    name = request.name
    update = fleet.intent.update
    # Parts with no id that came through the old group and the new one could be two trainers'.
    may_mix = update and update.has_part_without_id and (update_id is None or update.rival)
    if request.protocol or may_mix:
        fleet = _without_update_from(fleet, name)
    reports = fleet.participants()
    members = tuple(sorted(reports))
    if not members:
        raise Unavailable("the fleet has no workers")
    ranks: tuple[int, ...] = ()
    if request.raw:
        ranks = tuple(reports[id].vllm_ranks for id in members)
        if not all(ranks):
            message = "a worker that can't take a transfer in place has joined the fleet"
            raise Conflict(message, "group_changed")
        _check_world_size(request, sum(ranks), "ranks")
    else:
        _check_world_size(request, len(members), "workers")
    group = replace(request, id=fleet.next_epoch, members=members, ranks=ranks)
    if name is None:
        return fleet.changed(group=group)
    others = [each for each in fleet.intent.named_groups if _is_in_use(fleet, each, besides=name)]
    if len(others) >= _MOST_NAMED_GROUPS:
        raise Impossible(f"group_name: the fleet is in {len(others)} groups, which is the limit")
    return fleet.changed(named_groups=(*others, group))


def leave_group(fleet: Snapshot, name: str | None) -> Intent:
    intent = fleet.intent
    if not intent.group_named(name):
        return intent
    if name is None:
        return fleet.changed(group=None)
    return fleet.changed(
        named_groups=tuple(each for each in intent.named_groups if each.name != name)
    )


def whole_group(fleet: Snapshot, name: str | None = None) -> Group | None:
    """The group, if exactly the update's participants are in it."""
    group = fleet.intent.group_named(name)
    if group and set(group.members) == set(fleet.participants()) and not why_broken(fleet, group):
        return group
    return None


def why_broken(fleet: Snapshot, group: Group) -> str | None:
    if group.broken:
        return group.broken
    for id in group.members:
        if id not in fleet.reports:
            return f"worker {id} has left the fleet"
        joined = fleet.reports[id].joined(group)
        if not joined or joined.error:
            return f"worker {id}: {joined.error if joined else 'it has not joined yet'}"
    return None


def check_group_can_carry(fleet: Snapshot, part: Broadcast, group_id: int | None) -> None:
    group = whole_group(fleet, part.group_name)
    if not group:
        broken = fleet.intent.group_named(part.group_name)
        cause = broken and why_broken(fleet, broken)
        message = "no broadcast group holds exactly this update's workers"
        message += f" ({cause})" if cause else ""
        route = "/init_weights_update_group" if part.group_name else "/init_weight_transfer_engine"
        raise Conflict(f"{message}; call {route}", "group_changed")
    if group_id not in (None, group.id):
        raise Conflict(f"group {group.id} took the place of {group_id}", "group_changed")
    part_format = (isinstance(part, PassthroughPart), isinstance(part, ForeignPart))
    if part_format != (group.is_passthrough, group.protocol is not None):
        raise Conflict("a group of another format took this one's place", "group_changed")


def _is_in_use(fleet: Snapshot, group: Group, besides: str) -> bool:
    """One that is still forming is. Each trainer may bring new names, so the rest must go."""
    tries = [report.joined(group) for id, report in fleet.reports.items() if id in group.members]
    has_failed = group.broken or any(joined and joined.error for joined in tries)
    return group.name != besides and len(tries) == len(group.members) and not has_failed


def _without_update_from(fleet: Snapshot, group_name: str | None) -> Snapshot:
    """A trainer that forms its group anew has started over, so its half-sent update is void."""
    update = fleet.intent.update
    if not update or update.commit:
        return fleet
    sent = [part for part in update.broadcasts() if part.group_name == group_name]
    if not any(isinstance(part, ForeignPart) or update.has_part_without_id for part in sent):
        return fleet
    outcome = Outcome(update.id, "cancelled", "its trainer formed a new group")
    return replace(fleet, intent=roll_back(fleet, outcome))


def _check_world_size(request: Group, count: int, unit: str) -> None:
    if request.world_size != request.rank_offset + count:
        message = (
            f"world_size must be rank_offset ({request.rank_offset}) "
            f"plus the fleet's {count} {unit}, not {request.world_size}"
        )
        raise Impossible(message, "world_size_mismatch")
