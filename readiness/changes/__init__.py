"""Every way the intent can change, as pure functions from a snapshot to the next intent.

A function returns the snapshot's own intent when there is nothing to record, and raises `Refused`
when the change is not allowed now. Nothing is ever queued.
"""

from readiness.changes.drains import drain_worker, undrain_worker
from readiness.changes.groups import GroupRequest, leave_group, set_group, whole_group, why_broken
from readiness.changes.pauses import (
    abort_and_pause,
    close_wait_pause,
    end_pause_leases,
    holds_of,
    pause,
    release_pause,
    renew_pause,
    reset_prefix_cache,
    resume,
)
from readiness.changes.recovery import is_behind, restore, undoes
from readiness.changes.rollback import miss_part, roll_back
from readiness.changes.saves import SavedFolder, record_save, savers
from readiness.changes.snapshot import Refused, Snapshot, all_frozen, open_preparation, participants
from readiness.changes.updates import (
    add_part,
    add_to_training_step,
    cancel_update,
    claim_fleet,
    finish_update,
    relabel,
    renew_update,
    start_training_step,
    start_update,
    update_from_broadcast,
    update_from_disk,
    with_sender,
)

__all__ = [
    "GroupRequest",
    "Refused",
    "SavedFolder",
    "Snapshot",
    "abort_and_pause",
    "add_part",
    "add_to_training_step",
    "all_frozen",
    "cancel_update",
    "claim_fleet",
    "close_wait_pause",
    "drain_worker",
    "end_pause_leases",
    "finish_update",
    "holds_of",
    "is_behind",
    "leave_group",
    "miss_part",
    "open_preparation",
    "participants",
    "pause",
    "record_save",
    "relabel",
    "release_pause",
    "renew_pause",
    "renew_update",
    "reset_prefix_cache",
    "restore",
    "resume",
    "roll_back",
    "savers",
    "set_group",
    "start_training_step",
    "start_update",
    "undoes",
    "undrain_worker",
    "update_from_broadcast",
    "update_from_disk",
    "whole_group",
    "why_broken",
    "with_sender",
]
