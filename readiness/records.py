"""What a fleet keeps in Redis: one intent, a report per worker, a preparation and a history.

Times are Redis's, in milliseconds. Two releases share these records during an upgrade, so a
record may gain a field with a default, but never a new value for an existing `Literal`.
"""

from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import Any, Literal, get_args

import orjson
from pydantic import TypeAdapter, model_validator

FORMAT = 1
# What a worker can take in an update. In 1, the intent lists the tensors of each broadcast. In 2,
# the list may be stored apart, a trainer may send buckets, which need none, and a group may follow
# another server's protocol.
UPDATE_FORMAT = 2
# In the intent, this stands for a description that is stored apart.
_LEFT_OUT = "{}"
# In place of a path, this stands for the checkpoint that each worker started with.
BOOT_WEIGHTS = "(boot weights)"
# Among a report's features: it can write the live weights to a folder.
SAVES = "save"

PauseMode = Literal["abort", "wait", "keep"]
Role = Literal["both", "prefill", "decode"]
WorkerState = Literal["serving", "stale", "draining"]
UpdateResult = Literal["committed", "rejected", "failed", "cancelled", "timed_out"]


class FormatError(Exception):
    """Redis, or a record in it, is of a kind that this release can't work with."""


@dataclass(frozen=True, slots=True)
class Record:
    # Fields that a later release wrote. They are written back as they came, so that a change made
    # by this release doesn't erase them.
    unknown: dict[str, Any] = field(default_factory=dict, kw_only=True, compare=False, repr=False)

    @classmethod
    def known_fields(cls) -> tuple[str, ...]:
        return cls.__match_args__  # a dataclass's fields, less the keyword-only `unknown`

    @model_validator(mode="before")
    @classmethod
    def _set_unknown_fields_aside(cls, stored: Any) -> Any:
        if not isinstance(stored, dict):
            return stored
        known = cls.known_fields()
        unknown = {name: value for name, value in stored.items() if name not in known}
        return {**stored, "unknown": unknown}


@dataclass(frozen=True, slots=True)
class Model(Record):
    name: str
    digest: str  # of the config and the tokenizer


@dataclass(frozen=True, slots=True)
class WeightsId(Record):
    """Which weights these are, as opposed to their tensors."""

    generation: int = 0  # the id of the update that made them; 0 for the boot weights
    version: str = "default"  # the user's label
    fingerprint: str = ""
    sources: tuple[str, ...] = ()  # checkpoints that rebuild them; empty when only a peer can
    revision: str | None = None  # the commit of a source on the hub
    # Of the shards that they were read from. If an older release erases this, only a worker that
    # read them itself notices a save over them that stands half done.
    shard_stamps: tuple[str, ...] = ()
    # Of the files that they were saved to, which may hold the same values in another type.
    saved_fingerprint: str | None = None
    # Where they came from before the first save, for when the saved folder has gone.
    earlier_sources: tuple[str, ...] = ()
    earlier_revision: str | None = None

    def before_any_save(self) -> "WeightsId":
        if not self.saved_fingerprint:
            return self
        sources, revision = self.earlier_sources, self.earlier_revision
        return replace(self, sources=sources, revision=revision, saved_fingerprint=None)

    @property
    def source_fingerprint(self) -> str:
        """What reading `sources` must give."""
        return self.saved_fingerprint or self.fingerprint

    def same_tensors(self, other: "WeightsId") -> bool:
        """The label is left out, since it can change without an update."""
        return self.generation == other.generation and self.fingerprint == other.fingerprint


@dataclass(frozen=True, slots=True)
class Announced(Record):
    """A tensor that a trainer is about to broadcast."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    checksum: int | None = None


@dataclass(frozen=True, slots=True)
class Part(Record):
    """One instalment of an update: a checkpoint's path, or else a broadcast."""

    path: str | None = None
    tensors: tuple[Announced, ...] = ()
    raw: str | None = None  # for a broadcast in the backend's own format: its description, as JSON
    in_buckets: bool = False  # the trainer names the tensors as it sends them
    # The rest is for a group that follows another server's protocol.
    layout: str | None = None  # see tidegate/transfer/layouts.py
    group_name: str | None = None
    sender: int = 0  # the rank that broadcasts it
    needs_no_list: bool = False  # it repeats the last list of tensors, or describes itself
    shared: str | None = None  # if it lies in the trainer's GPU memory: where, as JSON

    @property
    def is_broadcast(self) -> bool:
        return self.path is None

    @property
    def in_place(self) -> bool:
        """Whether it overwrites the live weights, where others are staged beside them."""
        return bool(self.raw)

    @property
    def list_is_stored_apart(self) -> bool:
        return not (self.tensors or self.needs_no_list)

    def placeholder(self) -> "Part":
        """What stands for it in the intent, when its list of tensors is stored apart."""
        if not self.tensors:
            return self
        return replace(self, tensors=(), raw=self.raw and _LEFT_OUT, shared=None)


@dataclass(frozen=True, slots=True)
class Preparation(Record):
    """Checkpoints that every worker is to stage ahead of an update. It is no part of the intent."""

    id: int
    after_update: int  # the fleet's last update when it began. Any later one ends it.
    paths: tuple[str, ...]
    revision: str | None = None  # on the hub
    asked_revision: str | None = None  # as the caller gave it, which the pin leaves alone
    pinned: bool = False  # a worker has looked the source up, and `revision` is a commit or None
    fingerprint: str | None = None  # for a rollback: what the tensors must be
    result: str | None = None  # once it has ended: rejected, failed, cancelled or unchanged
    message: str = ""
    sent_by: str = ""


@dataclass(frozen=True, slots=True)
class Rival(Record):
    """A start that timed out, or whose place a later one took. Its trainer may still send parts."""

    update: int
    until: int
    sent_by: str = ""


@dataclass(frozen=True, slots=True)
class Update(Record):
    id: int
    members: tuple[str, ...]  # at its start
    timeout: int
    deadline: int
    parts: tuple[Part, ...] = ()
    commit: bool = False  # its trainer has sent every part
    partial: bool = False
    version: str | None = None
    # Its trainer has promised to call again by then, or 0. If an older release erases this, a dead
    # trainer's update only stays open for longer.
    lease_until: int = 0
    # It is a training step in SGLang's calls, which may have no finish but the end of their pause.
    is_training_step: bool = False
    # That of its parts. If an older release erases this, the workers only read them again.
    preparation: Preparation | None = None
    sent_by: str = ""
    label_fingerprints: tuple[str, ...] = ()  # of the weights that its label names already
    rival: Rival | None = None  # the intent's, when it began
    has_part_without_id: bool = False


@dataclass(frozen=True, slots=True)
class Outcome(Record):
    """How the last update ended."""

    update: int
    result: UpdateResult
    message: str = ""
    lost_a_training_step: bool = False
    version_taken: bool = False


@dataclass(frozen=True, slots=True)
class PastUpdate(Record):
    """An entry of the history: an update, a new label, or a preparation that led to no update."""

    began_at: int
    result: str
    message: str = ""
    version: str | None = None
    sources: tuple[str, ...] = ()  # empty for a push
    revision: str | None = None
    is_rollback: bool = False
    preparing_ms: int = 0
    updating_ms: int = 0  # for which readiness was withdrawn
    fingerprint: str | None = None  # of the weights that it left under `version`
    sent_by: str = ""
    # The weights before it. The first ones have no entry of their own, and nor has a save.
    replaced: WeightsId | None = None


@dataclass(frozen=True, slots=True)
class TransferProtocol(Record):
    """Another server's way to form a group and send tensors, which our workers follow."""

    kind: str  # vllm, vllm-ipc, prime-rl or sglang
    name: str | None = None  # of the group. A fleet may be in several that have names.
    layout: str | None = None  # of every part, if the group settles that
    buffer_size: int = 0
    unique_id: str | None = None  # NCCL's, in base64, in place of an address
    layout_is_unknown: bool = False  # `layout` holds only where vLLM's two packed ones agree


@dataclass(frozen=True, slots=True)
class Group(Record):
    """A trainer's broadcast group. The members take the ranks from `rank_offset` on, in order."""

    id: int
    master_address: str
    master_port: int
    rank_offset: int
    world_size: int
    backend: str
    members: tuple[str, ...]
    # For a group that the members' backends join themselves: what to tell them, as JSON, and how
    # many ranks each member takes.
    raw: str | None = None
    ranks: tuple[int, ...] = ()
    protocol: TransferProtocol | None = None
    broken: str | None = None  # why its members must leave it

    @property
    def queues_broadcasts(self) -> bool:
        """Whether a broadcast that no worker has read would be taken for the next part."""
        return self.protocol is not None and self.protocol.kind != "vllm-ipc"

    @property
    def in_place(self) -> bool:
        return bool(self.raw)

    @property
    def name(self) -> str | None:
        return self.protocol.name if self.protocol else None


class Depth(IntEnum):
    """How much memory a worker has given back. Each depth gives back all that those above do."""

    AWAKE = 0
    NO_KV_CACHE = 1
    WEIGHTS_ON_HOST = 2  # the staging buffers are gone too
    NO_WEIGHTS = 3


@dataclass(frozen=True, slots=True)
class Sleep(Record):
    """What the workers are to give back. With nothing left in it, the fleet is waking."""

    kv_cache: bool = False
    level: int = 0  # of the weights: 1 moves them to the host, and 2 drops them
    paused: bool = False  # someone has also asked for a pause, which outlasts the sleep

    @property
    def depth(self) -> Depth:
        if self.level:
            return Depth.WEIGHTS_ON_HOST if self.level == 1 else Depth.NO_WEIGHTS
        return Depth.NO_KV_CACHE if self.kv_cache else Depth.AWAKE


@dataclass(frozen=True, slots=True)
class PauseHold(Record):
    """One caller's wish that the fleet be paused."""

    id: int  # the epoch, and so the time, at which it asked
    sent_by: str = ""
    lease_until: int = 0  # 0 if it lasts until a resume
    is_sleep: bool = False  # it lasts until a wake


@dataclass(frozen=True, slots=True)
class Intent(Record):
    """What the fleet's operators want. Epoch 0 is a fleet with nothing recorded yet."""

    format: int = FORMAT
    epoch: int = 0
    model: Model | None = None
    pause: PauseMode | None = None
    weights: WeightsId = field(default_factory=WeightsId)
    update: Update | None = None
    outcome: Outcome | None = None
    group: Group | None = None
    # A worker may skip epochs, and must still see that a one-time effect is due. So each effect is
    # stored as the last epoch that asked for it. Unlike a counter, that never falls when Redis
    # loses data.
    pause_epoch: int = 0  # a pause or a resume
    abort_epoch: int = 0
    recompute_epoch: int = 0  # a pause with clear_cache
    reset_epoch: int = 0  # of the prefix cache alone
    # A `wait` pause has not returned yet, so workers may still finish requests. If an older release
    # erases this, the workers only freeze sooner.
    finishing: bool = False
    sleep: Sleep | None = None  # only ever beside a pause, which an older release doesn't erase
    # Beside `group`. If an older release erases them, their trainer's next part is refused.
    named_groups: tuple[Group, ...] = ()
    # What a rollback returns to. If an older release erases this, a rollback is refused.
    previous_weights: WeightsId | None = None
    # Workers that are out of routing. If an older release erases this, they return to it.
    drained: tuple[str, ...] = ()
    # Who wants the pause. They count only while `holds_epoch` is the `pause_epoch`, since an older
    # release pauses and resumes without touching them.
    holds: tuple[PauseHold, ...] = ()
    holds_epoch: int = 0
    rival: Rival | None = None

    def group_named(self, name: str | None) -> Group | None:
        if name is None:
            return self.group
        return next((group for group in self.named_groups if group.name == name), None)

    @property
    def is_as_booted(self) -> bool:
        """Whether the weights are only what a worker started with, and nobody has chosen them."""
        if self.weights.generation:
            return self.weights.sources == (BOOT_WEIGHTS,) and not self.previous_weights
        return not self.weights.sources

    @property
    def last_update(self) -> int:
        """The id of the latest one to begin, however it has gone."""
        begun = self.update.id if self.update else 0
        ended = self.outcome.update if self.outcome else 0
        return max(begun, ended, self.weights.generation)

    @property
    def depth(self) -> Depth:
        return self.sleep.depth if self.sleep else Depth.AWAKE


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
    rejected: bool = False  # the error is in the weights on offer, not in the worker
    keeps_receiving: bool = False  # despite the error, so that its group stays in step
    # Once it has looked a source up: the hub's commit, or "" for a preparation's folder.
    revision: str | None = None
    shard_stamps: tuple[str, ...] = ()  # of the folders that it has read, beside `fingerprint`


@dataclass(frozen=True, slots=True)
class Joined(Record):
    """A worker has tried to join a group. With an error it has failed, or has left since."""

    group: int
    error: str | None = None


@dataclass(frozen=True, slots=True)
class MemoryReport(Record):
    """How far a worker has followed the fleet's sleep."""

    depth: int = 0  # a `Depth`
    error: str | None = None  # why its last change of depth failed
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
    vllm_ranks: int = 0  # the stored name of `in_place_ranks`
    serial: int = 0  # grows whenever anything else here changes
    cut_off: bool = False  # from Redis, so its gateways must store its reports for it
    unreachable: bool = False  # by every gateway. Its state is then "stale", for older releases.
    traits: dict[str, str] = field(default_factory=dict)  # what decides answers besides the weights
    arrived_at: int = 0  # when it first read the fleet
    update_format: int = 1
    named_groups: tuple[Joined, ...] = ()
    memory: MemoryReport | None = None  # None from a release that can't sleep
    old_gateway: bool = False  # it has a link to a gateway that erases newer fields of the intent
    can_drain: bool = False
    can_prepare: bool = False
    preparing: UpdateProgress | None = None
    # What it can do that 0.1.0 couldn't. A request or a call that needs more is not sent to it.
    features: tuple[str, ...] = ()

    @property
    def in_place_ranks(self) -> int:
        """How many ranks its backend takes in a group of its own format; 0 if it has none."""
        return self.vllm_ranks

    def is_newer_than(self, other: "Report") -> bool:
        return (self.epoch, self.serial) > (other.epoch, other.serial)

    def joined(self, group: Group) -> Joined | None:
        if self.group == group.id:
            return Joined(group.id, self.group_error)
        return next((each for each in self.named_groups if each.group == group.id), None)

    def progress_of(self, update: int) -> UpdateProgress | None:
        if self.staging and self.staging.update == update:
            return self.staging
        return None


_INTENT = TypeAdapter(Intent)
_REPORT = TypeAdapter(Report)
_PART = TypeAdapter(Part)
_PREPARATION = TypeAdapter(Preparation)
_PAST_UPDATE = TypeAdapter(PastUpdate)
_DEFAULT_PART = Part()


def parse_intent(fields: dict[str, Any]) -> Intent:
    format = fields.get("format")
    if format != FORMAT:
        raise FormatError(f"the fleet's intent has format {format}; this release reads {FORMAT}")
    return _INTENT.validate_python(fields)


def parse_report(fields: dict[str, Any]) -> Report:
    # Whatever a later release means by a state that we don't know, it isn't "serving".
    if fields.get("state") not in get_args(WorkerState):
        fields = {**fields, "state": "stale"}
    return _REPORT.validate_python(fields)


def parse_part(stored: bytes) -> Part:
    return _PART.validate_python(orjson.loads(stored))


def parse_preparation(stored: bytes) -> Preparation:
    return _PREPARATION.validate_python(orjson.loads(stored))


def parse_past_update(stored: bytes) -> PastUpdate:
    return _PAST_UPDATE.validate_python(orjson.loads(stored))


def as_json(record: Record) -> bytes:
    return orjson.dumps(record, default=_stored_fields, option=orjson.OPT_PASSTHROUGH_DATACLASS)


def _stored_fields(record: Record) -> dict[str, Any]:
    known = {name: getattr(record, name) for name in record.known_fields()}
    if isinstance(record, Part):
        # An intent may hold hundreds of parts, and each of them uses few of the fields.
        known = {
            name: value for name, value in known.items() if value != getattr(_DEFAULT_PART, name)
        }
    return known | record.unknown
