"""The CUDA memory that a vLLM trainer shares, from its pickle of handles by GPU."""

import math
from typing import Annotated, NamedTuple, TypeVar

from pydantic import Field, TypeAdapter, ValidationError

from gateway.api.control.fields import FLOAT_WIDTHS
from gateway.api.validation.bodies import bad
from readiness.records import Announced
from tidegate.transfer.handles import CudaHandle, SharedBytes
from tidegate.transfer.pickles import plain_values

T = TypeVar("T")

_PARAM = "update_info.ipc_handles_pickled"
_Size = Annotated[int, Field(ge=0, lt=2**63)]
_Sizes = Annotated[tuple[_Size, ...], Field(max_length=8)]
_Bytes = Annotated[bytes, Field(max_length=1024)]


class _Tensor(NamedTuple):
    """The arguments of torch's `rebuild_cuda_tensor`."""

    tensor_class: str
    size_arguments: tuple[_Sizes]
    stride: _Sizes
    first_value: _Size
    storage_class: str
    dtype: str
    device: int
    allocation: _Bytes
    storage_size: _Size
    storage_offset: _Size
    requires_grad: bool
    counter: _Bytes
    counter_offset: _Size
    event: _Bytes
    wait_for_event: bool


_ByGpu = Annotated[dict[Annotated[str, Field(max_length=64)], _Tensor], Field(max_length=1024)]
_BUFFER = TypeAdapter[dict[str, _Tensor]](_ByGpu)
_TENSORS = TypeAdapter[list[dict[str, _Tensor]]](Annotated[list[_ByGpu], Field(fail_fast=True)])


def of_buffer(pickled: bytes) -> list[SharedBytes]:
    """Empty if the pickle names no buffer, since that is the same as last time."""
    by_gpu = _read(_BUFFER, pickled)
    if any(each.dtype != "torch.uint8" for each in by_gpu.values()):
        raise bad(_PARAM, "a packed buffer must be of type uint8")
    return [_shared_bytes(gpu, each, width=1) for gpu, each in by_gpu.items()]


def of_each_tensor(pickled: bytes, tensors: tuple[Announced, ...]) -> list[list[SharedBytes]]:
    handles = _read(_TENSORS, pickled)
    if not tensors or len(handles) != len(tensors) or not all(handles):
        raise bad(_PARAM, "must have a handle for each of the names")
    return list(map(_copies_of, tensors, handles))


def size_of(tensor: Announced) -> int:
    return math.prod(tensor.shape) * FLOAT_WIDTHS[tensor.dtype]


def _read(expected: TypeAdapter[T], pickled: bytes) -> T:
    try:
        return expected.validate_python(plain_values(pickled))
    except ValidationError:
        problem = "expected CUDA handles by GPU: once if init_info was packed, or else per tensor"
        raise bad(_PARAM, problem) from None
    except ValueError as error:
        raise bad(_PARAM, str(error)[:200]) from None


def _copies_of(tensor: Announced, by_gpu: dict[str, _Tensor]) -> list[SharedBytes]:
    for each in by_gpu.values():
        if each.dtype != f"torch.{tensor.dtype}" or each.size_arguments[0] != tensor.shape:
            raise bad(_PARAM, f"tensor {tensor.name[:200]} has another type or shape than listed")
    return [_shared_bytes(gpu, each, FLOAT_WIDTHS[tensor.dtype]) for gpu, each in by_gpu.items()]


def _shared_bytes(gpu: str, tensor: _Tensor, width: int) -> SharedBytes:
    (shape,) = tensor.size_arguments
    if not _is_contiguous(shape, tensor.stride):
        raise bad(_PARAM, "a tensor is not contiguous")
    memory = CudaHandle(
        gpu=gpu,
        allocation=tensor.allocation.hex(),
        size=tensor.storage_size,
        offset=tensor.storage_offset,
        counter=tensor.counter.hex(),
        counter_offset=tensor.counter_offset,
        event=tensor.event.hex(),
        wait_for_event=tensor.wait_for_event,
    )
    start = tensor.first_value * width
    end = start + math.prod(shape) * width
    if end > tensor.storage_size:
        raise bad(_PARAM, "a tensor goes beyond the end of its storage")
    return SharedBytes(memory, start, end)


def _is_contiguous(shape: tuple[int, ...], stride: tuple[int, ...]) -> bool:
    """The stride of a dimension of size 1 means nothing."""
    return len(shape) == len(stride) and all(
        size == 1 or stride[axis] == math.prod(shape[axis + 1 :]) for axis, size in enumerate(shape)
    )
