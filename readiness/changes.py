"""Every way the intent can change, as pure functions from a snapshot to the next intent.

A function returns the snapshot's own intent when there is nothing to record, and raises `Refused`
when the change is not allowed now. Nothing is ever queued.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from readiness.records import (
    Group,
    Intent,
    Model,
    Outcome,
    Part,
    PauseMode,
    Report,
    Update,
    WeightsId,
)


@dataclass(frozen=True, slots=True)
class Snapshot:
    """One atomic read of a fleet."""

    intent: Intent
    reports: Mapping[str, Report]  # of the members: those whose lease is live
    now: int
    leases: Mapping[str, int] = field(default_factory=dict)  # when each ends
    revision: str = ""  # changes whenever the intent or a report does
    ready_until: int = 0  # when the ready key expires; 0 while it is absent
    recovering_until: int = 0  # Redis was found behind, so until then members may be missing

    @property
    def next_epoch(self) -> int:
        # The clock keeps an epoch from being used twice after Redis loses data.
        return max(self.intent.epoch + 1, self.now)

    def changed(self, **fields: Any) -> Intent:
        return replace(self.intent, epoch=self.next_epoch, **fields)


class Refused(Exception):
    def __init__(self, status: int, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.message, self.code = status, message, code


def claim_fleet(fleet: Snapshot, model: Model, fingerprint: str) -> Intent:
    """A starting worker names the fleet's model and boot weights, unless that would displace any."""
    intent = fleet.intent
    same = intent.model == model and intent.weights.fingerprint == fingerprint
    held = any(report.generation == intent.weights.generation for report in fleet.reports.values())
    if same or held or intent.weights.generation or intent.update:
        return intent
    return fleet.changed(model=model, weights=WeightsId(fingerprint=fingerprint))


def pause(fleet: Snapshot, mode: PauseMode, clear_cache: bool) -> Intent:
    intent, epoch = fleet.intent, fleet.next_epoch
    return fleet.changed(
        pause=mode,
        pause_epoch=epoch,
        abort_epoch=epoch if mode == "abort" else intent.abort_epoch,
        recompute_epoch=epoch if clear_cache else intent.recompute_epoch,
    )


def resume(fleet: Snapshot) -> Intent:
    return (
        fleet.changed(pause=None, pause_epoch=fleet.next_epoch)
        if fleet.intent.pause
        else fleet.intent
    )


def reset_prefix_cache(fleet: Snapshot) -> Intent:
    return fleet.changed(reset_epoch=fleet.next_epoch)


def relabel(fleet: Snapshot, version: str) -> Intent:
    weights = fleet.intent.weights
    return (
        fleet.intent
        if weights.version == version
        else fleet.changed(weights=replace(weights, version=version))
    )


def start_update(fleet: Snapshot, timeout: int) -> Intent:
    update = fleet.intent.update
    if update and not update.parts and not update.commit:
        return fleet.intent
    return fleet.changed(update=_new_update(fleet, timeout))


def update_from_disk(fleet: Snapshot, timeout: int, path: str, version: str | None) -> Intent:
    """Start, stage and commit as one record, so that it completes without its caller."""
    update = replace(_new_update(fleet, timeout), parts=(Part(path),), commit=True, version=version)
    return fleet.changed(update=update)


def add_part(fleet: Snapshot, update_id: int | None, part: Part) -> Intent:
    update = _open_update(fleet, update_id)
    if update.commit:
        raise Refused(409, f"update {update.id} is already being committed")
    if part.path is None and not group_is_whole(fleet):
        message = "no broadcast group holds exactly this update's workers; call /init_weight_transfer_engine"
        raise Refused(409, message, "group_changed")
    if part.path is None and fleet.intent.group and bool(part.raw) != bool(fleet.intent.group.raw):
        raise Refused(409, "a group of another format took this one's place", "group_changed")
    if any(bool(earlier.raw) != bool(part.raw) for earlier in update.parts):
        raise Refused(409, "an update can't mix vLLM's own transfer with other parts")
    if part.raw and not (
        fleet.intent.pause and all(report.frozen for report in fleet.reports.values())
    ):
        raise Refused(
            409, "vLLM's own transfer writes the live weights in place; call /pause first"
        )
    return fleet.changed(
        update=replace(update, parts=(*update.parts, part), deadline=fleet.now + update.timeout)
    )


def finish_update(
    fleet: Snapshot, update_id: int | None, version: str | None, partial: bool
) -> Intent:
    intent = fleet.intent
    if not intent.update and intent.outcome and update_id in (None, intent.outcome.update):
        if intent.outcome.result == "committed":
            return _repeat(intent, intent.weights.version, version)
        raise Refused(
            409, f"update {intent.outcome.update} was rolled back: {intent.outcome.message}"
        )
    update = _open_update(fleet, update_id)
    if update.commit:
        return _repeat(intent, update.version, version)
    deadline = fleet.now + update.timeout
    return fleet.changed(
        update=replace(update, commit=True, partial=partial, version=version, deadline=deadline)
    )


def cancel_update(fleet: Snapshot, update_id: int | None) -> Intent:
    if not fleet.intent.update:
        return fleet.intent
    update = _open_update(fleet, update_id)
    return fleet.changed(update=None, outcome=Outcome(update.id, "cancelled", "it was cancelled"))


def set_group(
    fleet: Snapshot,
    address: str,
    port: int,
    offset: int,
    size: int,
    backend: str,
    raw: str | None = None,
) -> Intent:
    reports = participants(fleet)
    members = tuple(sorted(reports))
    if not members:
        raise Refused(503, "the fleet has no workers")
    ranks = tuple(reports[id].vllm_ranks for id in members) if raw else ()
    if not all(ranks):
        raise Refused(409, "a worker without vLLM has joined the fleet", "group_changed")
    count, unit = (sum(ranks), "ranks") if raw else (len(members), "workers")
    if size != offset + count:
        message = (
            f"world_size must be rank_offset ({offset}) plus the fleet's {count} {unit}, not {size}"
        )
        raise Refused(400, message, "world_size_mismatch")
    group = Group(fleet.next_epoch, address, port, offset, size, backend, members, raw, ranks)
    return fleet.changed(group=group)


def participants(fleet: Snapshot) -> dict[str, Report]:
    """The members that the open update waits for, or that a new one would."""
    update = fleet.intent.update
    return {
        id: report for id, report in fleet.reports.items() if not update or id in update.members
    }


def group_is_whole(fleet: Snapshot) -> bool:
    group, reports = fleet.intent.group, participants(fleet)
    return (
        group is not None
        and set(group.members) == set(reports)
        and all(report.group == group.id and not report.group_error for report in reports.values())
    )


def _repeat(intent: Intent, label: str | None, asked: str | None) -> Intent:
    if asked not in (None, label):
        raise Refused(409, f"the update was already finished under another label than {asked!r}")
    return intent


def _new_update(fleet: Snapshot, timeout: int) -> Update:
    if fleet.intent.update:
        raise Refused(409, f"update {fleet.intent.update.id} is in progress")
    if not fleet.reports or not fleet.intent.model:
        raise Refused(503, "the fleet has no workers")
    return Update(fleet.next_epoch, tuple(sorted(fleet.reports)), timeout, fleet.now + timeout)


def _open_update(fleet: Snapshot, update_id: int | None) -> Update:
    update = fleet.intent.update
    if not update:
        raise Refused(409, "no update is open; call /start_weight_update first")
    if update_id not in (None, update.id):
        raise Refused(409, f"the open update is {update.id}, not {update_id}")
    return update
