"""What a fleet keeps in Redis: one intent, and a report per worker. Times are Redis's, in milliseconds."""

from dataclasses import dataclass, field
from typing import Any, Literal

from pydantic import TypeAdapter

FORMAT = 1

PauseMode = Literal["abort", "wait", "keep"]
Role = Literal["both", "prefill", "decode"]
WorkerState = Literal["serving", "stale", "draining"]


class FormatError(Exception):
    """A record comes from a release that this one doesn't understand."""


@dataclass(frozen=True, slots=True)
class Model:
    name: str
    digest: str  # of the config and the tokenizer


@dataclass(frozen=True, slots=True)
class WeightsId:
    generation: int = 0  # the id of the update that made them; 0 for the boot weights
    version: str = "default"
    fingerprint: str = ""
    sources: tuple[str, ...] = ()  # checkpoints that rebuild them; empty when only a peer can


@dataclass(frozen=True, slots=True)
class Announced:
    """A tensor that a trainer is about to broadcast."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    checksum: int | None = None


@dataclass(frozen=True, slots=True)
class Part:
    """One instalment of an update: a checkpoint's path, or else a broadcast."""

    path: str | None = None
    tensors: tuple[Announced, ...] = ()
    raw: str | None = None  # a broadcast in vLLM's own format: its update_info, as JSON


@dataclass(frozen=True, slots=True)
class Update:
    id: int
    members: tuple[str, ...]  # at its start
    timeout: int
    deadline: int
    parts: tuple[Part, ...] = ()
    commit: bool = False
    partial: bool = False
    version: str | None = None


@dataclass(frozen=True, slots=True)
class Outcome:
    """How the last update ended."""

    update: int
    result: Literal["committed", "rejected", "failed", "cancelled", "timed_out"]
    message: str = ""


@dataclass(frozen=True, slots=True)
class Group:
    """A trainer's broadcast group. The members take the ranks from `rank_offset` on, in order."""

    id: int
    master_address: str
    master_port: int
    rank_offset: int
    world_size: int
    backend: str
    members: tuple[str, ...]
    # For a group in vLLM's own format: its init_info as JSON, and how many ranks each member takes.
    raw: str | None = None
    ranks: tuple[int, ...] = ()


@dataclass(frozen=True, slots=True)
class Intent:
    """What the fleet's operators want. Epoch 0 is a fleet with nothing recorded yet."""

    format: int = FORMAT
    epoch: int = 0
    model: Model | None = None
    pause: PauseMode | None = None
    weights: WeightsId = field(default_factory=WeightsId)
    update: Update | None = None
    outcome: Outcome | None = None
    group: Group | None = None
    # One-shot effects, each as the epoch that last asked for it: a worker that skips epochs still
    # sees that one is due, and the number never falls, even after Redis loses data.
    pause_epoch: int = 0  # a pause or a resume
    abort_epoch: int = 0
    recompute_epoch: int = 0  # a pause with clear_cache
    reset_epoch: int = 0  # of the prefix cache alone


@dataclass(frozen=True, slots=True)
class UpdateProgress:
    """How far a worker has come with an update."""

    update: int
    parts: int = 0
    tensors: int = 0
    total: int = 0
    progressed_at: int = 0
    fingerprint: str | None = None  # set once it could commit
    error: str | None = None
    rejected: bool = False  # the error is in the weights on offer, not in the worker


@dataclass(frozen=True, slots=True)
class Report:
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
    vllm_ranks: int = 0  # the ranks of the vLLM behind it, if there is one


_INTENT = TypeAdapter(Intent)
_REPORT = TypeAdapter(Report)


def parse_intent(fields: dict[str, Any]) -> Intent:
    if fields.get("format") != FORMAT:
        raise FormatError(
            f"the fleet's intent has format {fields.get('format')}; this release reads {FORMAT}"
        )
    return _INTENT.validate_python(fields)


def parse_report(fields: dict[str, Any]) -> Report:
    return _REPORT.validate_python(fields)
