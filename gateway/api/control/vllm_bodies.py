"""The bodies of vLLM's control calls, and what they mean in our terms."""

from typing import Annotated, Literal, TypeVar, cast, get_args

from pydantic import TypeAdapter, ValidationError

from gateway.api.control.fields import (
    ControlBody,
    Host,
    Label,
    Location,
    Port,
    Rank,
    RenewWithin,
    Shapes,
    UpdateCall,
    announced_tensors,
    check_backend,
    refuse_unknown,
)
from gateway.api.validation.bodies import AllowsFloat, Body, Int64, Positive, bad
from readiness.records import (
    BucketPart,
    CheckpointPart,
    Group,
    ListedPart,
    Part,
    PassthroughPart,
    PauseMode,
)
from tidegate.runtime.settings import switch

T = TypeVar("T")

_FORMAT = "is_checkpoint_format"
_RENEW_WITHIN = TypeAdapter(RenewWithin)
_ID = TypeAdapter(Int64)


class AbortRequest(ControlBody):
    request_ids: list[str] | None = None


class InitInfo(Body):
    """For a transfer in place, vLLM is given any other field, and judges it."""

    master_address: Host
    master_port: Port
    rank_offset: Rank
    world_size: Positive
    backend: Literal["gloo", "nccl"] | None = None
    # Without this, a fleet of vLLM workers expects vLLM's own format.
    format: Literal["tidegate"] | None = None


class InitTransferRequest(UpdateCall):
    init_info: InitInfo


class UpdateInfo(Body):
    """Like `InitInfo`, it may have fields for vLLM."""

    path: Location | None = None
    names: list[str] | None = None
    dtype_names: list[str] | None = None
    shapes: Shapes | None = None
    checksums: list[Int64] | None = None
    buckets: bool | None = None  # TrainerClient's format, which needs no list


class PartRequest(UpdateCall):
    update_info: UpdateInfo
    group_id: Annotated[int, AllowsFloat] | None = None  # in which its sender broadcasts


class FinishRequest(UpdateCall):
    weight_version: Label | None = None
    partial: bool | None = None
    baseline: object = None  # vLLM's, which is refused


class RelabelRequest(ControlBody):
    new_version: Label
    abort_all_requests: bool | None = None  # SGLang's


def pause_mode(given: dict[str, object]) -> PauseMode:
    mode = given.get("mode")
    if not mode:
        return "wait" if flag(given, "wait_for_inflight_requests", False) else "abort"
    if mode not in get_args(PauseMode):
        raise bad("mode", "expected abort, wait or keep")
    return cast(PauseMode, mode)


def renew_within(given: dict[str, object]) -> float | None:
    return _parameter(given, "lease", _RENEW_WITHIN)


def pause_id(given: dict[str, object]) -> int | None:
    return _parameter(given, "pause_id", _ID)


def _parameter(given: dict[str, object], name: str, kind: TypeAdapter[T]) -> T | None:
    try:
        return None if given.get(name) is None else kind.validate_python(given[name])
    except ValidationError as error:
        raise bad(name, error.errors()[0]["msg"]) from None


def flag(given: dict[str, object], name: str, default: bool) -> bool:
    if given.get(name) is None:
        return default
    try:
        return switch(str(given[name])[:40])
    except ValueError as error:
        raise bad(name, str(error)) from None


def check_checkpoint_format(given: dict[str, object]) -> None:
    if not flag(given, _FORMAT, True):
        raise bad(_FORMAT, "tensors must have the checkpoint's names and layout")


def as_group_request(info: InitInfo, workers_backend: str, *, passthrough: bool) -> Group:
    if not passthrough:
        refuse_unknown(info.other_fields, InitInfo.model_fields, within="init_info")
        check_backend("init_info.backend", info.backend, workers_backend)
    return Group(
        master_address=info.master_address,
        master_port=info.master_port,
        rank_offset=info.rank_offset,
        world_size=info.world_size,
        backend=info.backend or workers_backend,
        raw=info.model_dump_json(exclude_unset=True) if passthrough else None,
    )


def as_part(info: UpdateInfo, *, passthrough: bool) -> Part:
    """`passthrough` says whether the fleet's group is in vLLM's own format."""
    if info.buckets and info.path is None and info.names is None:
        _check_stands_alone(info, "buckets")
        return BucketPart()
    if (info.path is None) == (info.names is None):
        raise bad("update_info", "give either path, or names, dtype_names and shapes")
    if info.path is not None:
        _check_stands_alone(info, "path")
        return CheckpointPart(info.path)
    if info.buckets:
        raise bad("update_info.buckets", "can't be combined with names")
    tensors = announced_tensors(
        info.names or [],
        info.dtype_names or [],
        info.shapes or [],
        info.checksums,
        dtypes_param="update_info.dtype_names",
    )
    if passthrough:
        return PassthroughPart(info.model_dump_json(exclude_unset=True), tensors)
    check_checkpoint_format(info.other_fields)
    for name in ("packed", "ipc_handles_pickled"):
        if name in info.other_fields:
            problem = "needs a group whose init_info has `packed`, as it has since vLLM 0.28"
            raise bad(f"update_info.{name}", problem)
    refuse_unknown(info.other_fields, [*UpdateInfo.model_fields, _FORMAT], within="update_info")
    return ListedPart(tensors)


def _check_stands_alone(info: UpdateInfo, field: str) -> None:
    check_checkpoint_format(info.other_fields)
    given = [name for name in UpdateInfo.model_fields if getattr(info, name)]
    refuse_unknown([*given, *info.other_fields], [field, _FORMAT], within="update_info")
