"""What every change starts from."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from readiness.records import Intent, Preparation, Report, Update
from readiness.refusals import Conflict


@dataclass(frozen=True, slots=True)
class Snapshot:
    """One atomic read of a fleet."""

    intent: Intent
    reports: Mapping[str, Report]  # of the members: the workers whose lease is live
    now: int
    # When each lease ends. Empty in a brief read, which found the members and reports unchanged.
    leases: Mapping[str, int] = field(default_factory=dict)
    revision: str = ""  # changes whenever the intent, a report or the preparation does
    ready_until: int = 0  # when the ready key expires; 0 while it is absent
    recovering_until: int = 0  # Redis was found behind, so until then members may be missing
    preparation: Preparation | None = None  # the last one, which may have ended

    @property
    def next_epoch(self) -> int:
        # If Redis lost data, counting alone would use an epoch twice. The clock prevents that.
        return max(self.intent.epoch + 1, self.now)

    def changed(self, **fields: Any) -> Intent:
        return replace(self.intent, epoch=self.next_epoch, **fields)

    def participants(self) -> dict[str, Report]:
        """The members that the open update waits for, or that a new one would."""
        update = self.intent.update
        if not update:
            return dict(self.reports)
        return {id: report for id, report in self.reports.items() if id in update.members}

    def all_frozen(self) -> bool:
        return all(report.frozen for report in self.reports.values())

    def open_update(self, update_id: int | None) -> Update:
        update = self.intent.update
        outcome = self.intent.outcome
        if not update and outcome and outcome.update == update_id and outcome.result != "committed":
            raise Conflict(f"update {update_id} was rolled back: {outcome.message}")
        if not update:
            raise Conflict("no update is open; call /start_weight_update first")
        if update_id not in (None, update.id):
            raise Conflict(f"the open update is {update.id}, not {update_id}")
        return update


def open_preparation(preparation: Preparation | None, intent: Intent) -> Preparation | None:
    """`preparation`, unless it has ended or has given way to an update."""
    if not preparation or preparation.result or preparation.after_update != intent.last_update:
        return None
    return preparation
