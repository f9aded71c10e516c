"""vLLM's own ways to send weights, by NCCL and by CUDA IPC, for workers that stage them."""

import base64
from itertools import zip_longest
from typing import Annotated, Literal

import orjson
from pydantic import Base64Bytes, Field

from gateway.api.control import ipc_handles
from gateway.api.control.fields import (
    ControlBody,
    Host,
    Port,
    Rank,
    Shapes,
    UpdateCall,
    announced_tensors,
    check_backend,
)
from gateway.api.control.vllm_bodies import check_checkpoint_format
from gateway.api.validation.bodies import AllowsFloat, Count, Positive, bad
from readiness.records import (
    Announced,
    ForeignPart,
    Group,
    Part,
    SharedMemoryPart,
    TransferProtocol,
)
from tidegate.transfer import layouts
from tidegate.transfer.handles import SharedChunks

BufferSize = Annotated[int, Field(ge=layouts.ALIGNMENT, lt=2**63), AllowsFloat]
UniqueId = Annotated[Base64Bytes, Field(strict=False, min_length=128, max_length=128)]


class InitInfo(ControlBody):
    # They say how vLLM would receive and load the bytes, not which bytes are sent.
    harmless = ("packed_num_buffers", "use_load_plan", "metadata")

    packed: bool = False
    packed_buffer_size_bytes: BufferSize = 2**30
    master_address: Host | None = None
    master_port: Port | None = None
    nccl_unique_id_b64: UniqueId | None = None
    rank_offset: Rank | None = None
    world_size: Positive | None = None
    backend: Literal["gloo", "nccl"] = "nccl"  # ours: vLLM has only NCCL


class InitRequest(UpdateCall):
    init_info: InitInfo


class UpdateInfo(ControlBody):
    harmless = ("packed_num_buffers", "last")

    names: list[str] = Field(default_factory=list)
    dtype_names: list[str] = Field(default_factory=list)
    shapes: Shapes = Field(default_factory=list)
    src: Count = 0
    ipc_handles_pickled: Annotated[Base64Bytes, Field(strict=False)] | None = None
    chunk_capacity: BufferSize | None = None
    tensor_sizes: list[Count] | None = None
    # The rest are only checked.
    is_checkpoint_format: bool | None = None
    packed: bool | None = None
    packed_buffer_size_bytes: BufferSize | None = None
    num_updates_list: object = None
    wire_batch_bytes: object = None
    ipc_handles: None = None


class PartRequest(UpdateCall):
    update_info: UpdateInfo


def is_vllms_own(init_info: object) -> bool:
    """vLLM's trainers say whether they pack. Those of a plain torch group don't."""
    return isinstance(init_info, dict) and bool({"packed", "nccl_unique_id_b64"} & set(init_info))


def as_group_request(
    info: InitInfo, workers: int, workers_backend: str, packed_layout: str | None
) -> Group:
    layout = (packed_layout or layouts.VLLM_CUT) if info.packed else layouts.APART
    if {"master_address", "nccl_unique_id_b64", "world_size"}.isdisjoint(info.model_fields_set):
        if workers_backend != "nccl":
            raise bad(
                "init_info", "with no address it asks for CUDA IPC, which needs workers on CUDA"
            )
        # No ranks meet, but each worker still needs a child to open the trainer's memory.
        protocol = TransferProtocol("vllm-ipc", layout=layout)
        return Group(
            master_address="",
            master_port=0,
            rank_offset=1,
            world_size=1 + workers,
            backend=workers_backend,
            protocol=protocol,
        )
    if not info.rank_offset or not info.world_size:
        raise bad("init_info", "rank_offset and world_size are required")
    unique_id = info.nccl_unique_id_b64
    address = (info.master_address, info.master_port)
    if (unique_id and any(address)) or not (unique_id or all(address)):
        raise bad("init_info", "give either master_address and master_port, or nccl_unique_id_b64")
    if unique_id and info.backend != "nccl":
        raise bad("init_info.backend", "nccl_unique_id_b64 needs nccl")
    check_backend("init_info.backend", info.backend, workers_backend)
    protocol = TransferProtocol(
        "vllm",
        layout=layout,
        buffer_size=info.packed_buffer_size_bytes,
        unique_id=base64.b64encode(unique_id).decode() if unique_id else None,
        layout_is_unknown=info.packed and not packed_layout,
    )
    return Group(
        master_address=info.master_address or "",
        master_port=info.master_port or 0,
        rank_offset=info.rank_offset,
        world_size=info.world_size,
        backend=info.backend,
        protocol=protocol,
    )


def is_part_for(group: Group, given: dict[str, object]) -> bool:
    """Beside a group in vLLM's protocol, a folder or TrainerClient's buckets may still be sent."""
    if not group.protocol or not group.protocol.layout or "group_id" in given:
        return False
    info = given.get("update_info")
    return not (isinstance(info, dict) and (info.get("path") or info.get("buckets")))


def as_part(info: UpdateInfo, group: Group) -> Part:
    assert group.protocol and group.protocol.layout
    check_checkpoint_format({"is_checkpoint_format": info.is_checkpoint_format})
    layout = group.protocol.layout
    if info.num_updates_list is not None or info.wire_batch_bytes is not None:
        raise bad("update_info.num_updates_list", "sparse updates are not supported")
    is_packed = layout != layouts.APART
    if info.packed not in (None, is_packed):
        raise bad("update_info.packed", "differs from init_info.packed")
    if info.packed_buffer_size_bytes not in (None, group.protocol.buffer_size):
        raise bad("update_info.packed_buffer_size_bytes", "differs from that of init_info")
    tensors: tuple[Announced, ...] = ()
    if info.names or info.dtype_names or info.shapes:
        param = "update_info.dtype_names"
        tensors = announced_tensors(info.names, info.dtype_names, info.shapes, dtypes_param=param)
    if (group.protocol.kind == "vllm-ipc") != bool(info.ipc_handles_pickled):
        problem = "is required if init_info had no address, and not allowed otherwise"
        raise bad("update_info.ipc_handles_pickled", problem)
    if info.ipc_handles_pickled:
        return _shared_part(info, info.ipc_handles_pickled, tensors, is_packed=is_packed)
    if info.src >= group.rank_offset:
        raise bad("update_info.src", f"must be a trainer's rank, below {group.rank_offset}")
    if group.protocol.layout_is_unknown:
        _check_layouts_agree(tensors, group.protocol.buffer_size)
    return ForeignPart(layout, tensors, sender=info.src, needs_no_list=not tensors)


def _check_layouts_agree(tensors: tuple[Announced, ...], buffer_size: int) -> None:
    """NCCL doesn't compare sizes, so with the wrong layout, misplaced bytes pass for weights."""
    sizes = [ipc_handles.size_of(tensor) for tensor in tensors]
    whole = layouts.chunks(layouts.VLLM_WHOLE, sizes, buffer_size)
    cut = layouts.chunks(layouts.VLLM_CUT, sizes, buffer_size)
    if any(one != other for one, other in zip_longest(whole, cut)):
        problem = (
            "vLLM's releases pack these tensors in two ways, and no call says which; start the "
            "gateways with --packed-layout 0.35 if the trainer has vLLM 0.35 or later, or with "
            "--packed-layout 0.28 if it has an earlier one, as SkyRL 0.5 does"
        )
        raise bad("update_info", problem, "packed_layout_unknown")


def _shared_part(
    info: UpdateInfo, pickled: bytes, tensors: tuple[Announced, ...], *, is_packed: bool
) -> Part:
    """The two packed layouts have different fields here, so no setting is needed."""
    if not is_packed:
        layout = layouts.APART
        shared = SharedChunks(ipc_handles.of_each_tensor(pickled, tensors))
    elif info.tensor_sizes is None:
        layout = layouts.VLLM_CUT
        shared = SharedChunks([ipc_handles.of_buffer(pickled)], info.chunk_capacity or 0)
    elif info.tensor_sizes == [ipc_handles.size_of(tensor) for tensor in tensors]:
        layout = layouts.FLAT
        shared = SharedChunks([ipc_handles.of_buffer(pickled)])
    else:
        raise bad("update_info.tensor_sizes", "are not the sizes of the listed tensors")
    described = orjson.dumps(shared).decode()
    return SharedMemoryPart(layout, tensors, needs_no_list=not tensors, shared=described)
