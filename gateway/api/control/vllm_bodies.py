"""The bodies of vLLM's control calls, and what they mean in our terms."""

from typing import Annotated, Literal, cast, get_args

from pydantic import ConfigDict, Field, TypeAdapter, ValidationError

from gateway.api.control.bodies import Label, Lease, Location, UpdateCall
from gateway.api.validation.bodies import Body, FailFast, Int64, Positive, Whole, bad
from readiness.changes import GroupRequest
from readiness.records import Announced, Part, PauseMode
from tidegate.runtime.settings import switch

_FLOAT_TYPES = ("float32", "float16", "bfloat16")
_LEASE = TypeAdapter(Lease)

Dimension = Annotated[int, Field(ge=0, lt=2**31), Whole]


class AbortRequest(Body):
    # A misspelt field must not read as "abort everything".
    model_config = ConfigDict(extra="forbid")
    request_ids: Annotated[list[str], FailFast] | None = None


class InitInfo(Body):
    master_address: Annotated[str, Field(min_length=1, max_length=255)]
    master_port: Annotated[int, Field(ge=1, le=65535), Whole]
    rank_offset: Annotated[int, Field(ge=1, le=65535), Whole]
    world_size: Positive
    backend: Literal["gloo", "nccl"] | None = None
    # Without this, a fleet of vLLM workers expects vLLM's own format.
    format: Literal["tidegate"] | None = None


class InitTransferRequest(UpdateCall):
    init_info: InitInfo


class UpdateInfo(Body):
    path: Location | None = None
    names: Annotated[list[str], FailFast] | None = None
    dtype_names: Annotated[list[str], FailFast] | None = None
    shapes: Annotated[list[list[Dimension]], FailFast] | None = None
    checksums: Annotated[list[Int64], FailFast] | None = None
    buckets: bool | None = None  # TrainerClient's format, which needs no list


class PartRequest(UpdateCall):
    update_info: UpdateInfo
    group_id: Annotated[int, Whole] | None = None  # of the group that its sender broadcasts in


class WeightDirRequest(Body):
    """prime-rl's body for the same route: a whole update, with no start or finish."""

    weight_dir: Location


class FinishRequest(UpdateCall):
    weight_version: Label | None = None
    partial: bool | None = None


class RelabelRequest(Body):
    new_version: Label


def pause_mode(given: dict[str, object]) -> PauseMode:
    mode = given.get("mode")
    if not mode:
        return "wait" if flag(given, "wait_for_inflight_requests", False) else "abort"
    if mode not in get_args(PauseMode):
        raise bad("mode", "expected abort, wait or keep")
    return cast(PauseMode, mode)


def lease(given: dict[str, str]) -> float | None:
    try:
        return _LEASE.validate_python(given["lease"]) if "lease" in given else None
    except ValidationError as error:
        raise bad("lease", error.errors()[0]["msg"]) from None


def flag(given: dict[str, object], name: str, default: bool) -> bool:
    if given.get(name) is None:
        return default
    try:
        return switch(str(given[name])[:40])
    except ValueError as error:
        raise bad(name, str(error)) from None


def as_group_request(info: InitInfo, workers_backend: str, *, in_place: bool) -> GroupRequest:
    if not in_place:
        _refuse_packed("init_info", info)
        if info.backend == "nccl" and workers_backend != "nccl":
            raise bad("init_info.backend", "nccl needs workers on CUDA; use gloo")
    return GroupRequest(
        master_address=info.master_address,
        master_port=info.master_port,
        rank_offset=info.rank_offset,
        world_size=info.world_size,
        backend=info.backend or workers_backend,
        raw=info.model_dump_json(exclude_unset=True) if in_place else None,
    )


def as_part(info: UpdateInfo, *, in_place: bool) -> Part:
    """`in_place` says whether the fleet's group is in vLLM's own format."""
    if info.buckets and info.path is None and info.names is None:
        return Part(in_buckets=True)
    if (info.path is None) == (info.names is None):
        raise bad("update_info", "give either path, or names, dtype_names and shapes")
    if info.path is not None:
        return Part(info.path)
    tensors = _announced_tensors(info)
    if in_place:
        return Part(tensors=tensors, raw=info.model_dump_json(exclude_unset=True))
    _refuse_packed("update_info", info)
    return Part(tensors=tensors)


def _announced_tensors(info: UpdateInfo) -> tuple[Announced, ...]:
    names = info.names or []
    dtypes = [name.removeprefix("torch.") for name in info.dtype_names or []]
    shapes = info.shapes or []
    checksums: list[int | None] = list(info.checksums or ()) or [None] * len(names)
    if not names or not len(names) == len(dtypes) == len(shapes) == len(checksums):
        problem = "names, dtype_names and shapes must be lists of one length, and not empty"
        raise bad("update_info", problem)
    tensors = []
    for name, dtype, shape, checksum in zip(names, dtypes, shapes, checksums, strict=True):
        if dtype not in _FLOAT_TYPES:
            raise bad(
                "update_info.dtype_names",
                f"tensor {name[:200]} has type {dtype[:40]}; expected {', '.join(_FLOAT_TYPES)}",
            )
        tensors.append(Announced(name, dtype, tuple(shape), checksum))
    return tuple(tensors)


def _refuse_packed(param: str, info: Body) -> None:
    if "packed" in info.other_fields:
        raise bad(
            f"{param}.packed",
            "this is vLLM's own NCCL wire format; push weights with tidegate.TrainerClient, "
            "or run every worker with --engine vllm",
        )
