"""What a worker says about itself."""

from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from pydantic import TypeAdapter

from readiness.records.adapters import AdapterAttempt, AdapterId, AdapterReport
from readiness.records.base import Record
from readiness.records.intent import Group

# Among a report's features: it can write the live weights to a folder.
SAVES = "save"
# And this: its weights include a vision tower.
HOLDS_TOWER = "vision_tower"

Role = Literal["both", "prefill", "decode"]
WorkerState = Literal["serving", "stale", "draining"]


@dataclass(frozen=True, slots=True)
class UpdateProgress(Record):
    """How far a worker has come with an update, or with a preparation."""

    update: int
    parts: int = 0
    tensors: int = 0
    total: int = 0
    progressed_at: int = 0
    fingerprint: str | None = None  # set once it could commit
    error: str | None = None
    rejected: bool = False  # the error is in the new weights, not in the worker
    keeps_receiving: bool = False  # despite the error, so that its group stays in step
    # Once it has looked a source up: the hub's commit, or "" for a preparation's folder.
    revision: str | None = None
    shard_stamps: tuple[str, ...] = ()  # of the folders that it has read, beside `fingerprint`
    # Beside `fingerprint`, from a worker that holds a vision tower. Empty if none of it was given.
    vision_fingerprint: str | None = None


@dataclass(frozen=True, slots=True)
class Joined(Record):
    """A worker has tried to join a group. With an error it has failed, or has left since."""

    group: int
    error: str | None = None


@dataclass(frozen=True, slots=True)
class MemoryReport(Record):
    """How far a worker has followed the fleet's sleep."""

    state: int = field(default=0, metadata={"stored_as": "depth"})  # a `MemoryState`
    error: str | None = None  # why its last change of that state failed
    failed_epoch: int = 0  # the `pause_epoch` that it was following then
    obstacle: str | None = None  # why its backend can't sleep at all


@dataclass(frozen=True, slots=True)
class Report(Record):
    id: str
    url: str
    role: Role = "both"
    state: WorkerState = "stale"
    epoch: int = 0  # the newest that it has applied
    frozen: bool = False
    generation: int | None = None  # None for weights that the fleet never had
    version: str | None = None
    staging: UpdateProgress | None = None
    group: int | None = None  # the last group that it tried to join
    group_error: str | None = None
    error: str | None = None
    vllm_ranks: int = 0  # how many its backend takes in a passthrough group; 0 if it can't join one
    serial: int = 0  # grows whenever anything else here changes
    cut_off: bool = False  # from Redis, so its gateways must store its reports for it
    unreachable: bool = False  # by every gateway. Its state is then "stale".
    # What decides its answers besides the weights, such as its chat template.
    answer_settings: dict[str, str] = field(default_factory=dict, metadata={"stored_as": "traits"})
    arrived_at: int = 0  # when it first read the fleet
    update_format: int = 2  # only 2a532b9 reads this, and the two `can_` fields
    named_groups: tuple[Joined, ...] = ()
    memory: MemoryReport = field(default_factory=MemoryReport)
    can_drain: bool = True
    can_prepare: bool = True
    preparing: UpdateProgress | None = None
    # What it can do beyond the basics. A request or a call that needs more is not sent to it.
    features: tuple[str, ...] = ()
    adapters: AdapterReport | None = None  # None if it takes none

    def is_newer_than(self, other: "Report") -> bool:
        return (self.epoch, self.serial) > (other.epoch, other.serial)

    def holds(self, adapter: AdapterId) -> bool:
        return self.adapters is not None and adapter.generation in self.adapters.live

    def attempt_at(self, generation: int) -> AdapterAttempt | None:
        """For the adapter, or the load, of that generation."""
        attempts = self.adapters.attempts if self.adapters else ()
        return next((each for each in attempts if each.generation == generation), None)

    def joined(self, group: Group) -> Joined | None:
        if self.group == group.id:
            return Joined(group.id, self.group_error)
        return next((each for each in self.named_groups if each.group == group.id), None)

    def progress_of(self, update: int) -> UpdateProgress | None:
        if self.staging and self.staging.update == update:
            return self.staging
        return None


_REPORT = TypeAdapter(Report)


def parse_report(fields: dict[str, Any]) -> Report:
    # Whatever a later release means by a state that we don't know, it isn't "serving".
    if fields.get("state") not in get_args(WorkerState):
        fields = {**fields, "state": "stale"}
    if not fields.get("memory"):  # null in some stored reports
        fields = {**fields, "memory": {}}
    return _REPORT.validate_python(fields)
