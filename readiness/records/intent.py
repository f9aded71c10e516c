"""The one record of what operators and trainers want: the pause, weights, adapters and groups."""

from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, Literal

from pydantic import TypeAdapter

from readiness.records.adapters import AdapterId, AdapterLoad
from readiness.records.base import FormatError, Record
from readiness.records.updates import BOOT_WEIGHTS, Outcome, Rival, Update, WeightsId

FORMAT = 1

PauseMode = Literal["abort", "wait", "keep"]


@dataclass(frozen=True, slots=True)
class Model(Record):
    name: str
    digest: str  # of the config and the tokenizer


@dataclass(frozen=True, slots=True)
class TransferProtocol(Record):
    """Another server's way to form a group and send tensors, which our workers follow."""

    kind: str  # vllm, vllm-ipc, prime-rl or sglang
    name: str | None = None  # of the group. A fleet may be in several that have names.
    layout: str | None = None  # of every part, if the group settles that
    buffer_size: int = 0
    unique_id: str | None = None  # NCCL's, in base64, in place of an address
    layout_is_unknown: bool = False  # `layout` holds only where vLLM's two packed ones agree


@dataclass(frozen=True, slots=True, kw_only=True)
class Group(Record):
    """A trainer's broadcast group. The members take the ranks from `rank_offset` on, in order."""

    id: int = 0  # until it is recorded
    master_address: str
    master_port: int
    rank_offset: int
    world_size: int
    backend: str
    members: tuple[str, ...] = ()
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
    def is_passthrough(self) -> bool:
        return bool(self.raw)

    @property
    def name(self) -> str | None:
        return self.protocol.name if self.protocol else None


class MemoryState(IntEnum):
    """How much memory a worker has given back. Each state gives back all that those above do."""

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
    def memory(self) -> MemoryState:
        if self.level:
            return MemoryState.WEIGHTS_ON_HOST if self.level == 1 else MemoryState.NO_WEIGHTS
        return MemoryState.NO_KV_CACHE if self.kv_cache else MemoryState.AWAKE


@dataclass(frozen=True, slots=True)
class PauseHold(Record):
    """One caller's wish that the fleet be paused."""

    id: int  # the epoch, and so the time, at which it asked
    sent_by: str = ""
    # Its caller has promised to renew it by then. With 0 it lasts until a resume.
    renew_by: int = field(default=0, metadata={"stored_as": "lease_until"})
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
    finishing: bool = False  # a `wait` pause has not returned, so workers may still finish requests
    sleep: Sleep | None = None  # only ever beside a pause
    named_groups: tuple[Group, ...] = ()  # beside `group`
    previous_weights: WeightsId | None = None  # what a rollback returns to
    drained: tuple[str, ...] = ()  # workers that are out of routing
    # Who wants the pause. They count only while `holds_epoch` is the `pause_epoch`, since 2a532b9
    # pauses and resumes without touching them.
    holds: tuple[PauseHold, ...] = ()
    holds_epoch: int = 0
    rival: Rival | None = None
    adapters: tuple[AdapterId, ...] = ()
    adapter_loads: tuple[AdapterLoad, ...] = ()  # the open ones, at most one for each name
    unloaded_adapters: tuple[str, ...] = ()  # the last names, which no alias may take for the base
    overridden_modules: tuple[str, ...] = ()  # of --lora-modules: a call replaced or unloaded them
    adapters_epoch: int = 0  # of the last change to those four
    awaited_epoch: int = 0  # the `epoch_for_readiness` as of that change

    @property
    def epoch_for_readiness(self) -> int:
        """The fleet is ready only once every member has applied this one."""
        return self.awaited_epoch if self.adapters_epoch == self.epoch else self.epoch

    def adapter_named(self, name: str) -> AdapterId | None:
        return next((adapter for adapter in self.adapters if adapter.name == name), None)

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
    def memory(self) -> MemoryState:
        return self.sleep.memory if self.sleep else MemoryState.AWAKE


_INTENT = TypeAdapter(Intent)


def parse_intent(fields: dict[str, Any]) -> Intent:
    format = fields.get("format")
    if format != FORMAT:
        raise FormatError(f"the fleet's intent has format {format}; this release reads {FORMAT}")
    return _INTENT.validate_python(fields)
