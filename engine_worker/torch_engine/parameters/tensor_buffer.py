"""Copying a source's values into a staging buffer, and checking them on the buffer's device."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from engine_worker.checkpoints.tensor import Bytes, TensorInfo, WeightsError, not_finite
from engine_worker.engines.buffers import Address
from engine_worker.torch_engine.transfer import Purpose, on_stream
from tidegate.transfer.group import dtype_name


@dataclass(frozen=True, slots=True)
class TensorBuffer:
    """The torch engine's `Buffer`."""

    tensor: TensorInfo
    target: Tensor  # flat
    address: Address | None

    def write(self, start: int, piece: Bytes) -> None:
        values = torch.from_numpy(piece).view(getattr(torch, self.tensor.dtype))
        first = start // values.itemsize
        target = self.target[first : first + len(values)]
        with beside_the_steps(target.device):
            values = to_device(values, target.device)
            target.copy_(values)
            low, high = extremes(values).tolist()  # which waits for a GPU's copy too
        check_range(self.tensor.name, low, high, target.dtype)


def to_device(values: Tensor, device: torch.device) -> Tensor:
    """Without waiting for a GPU."""
    if device.type == "cuda" and not values.is_cuda:
        return values.pin_memory().to(device, non_blocking=True)
    return values


def extremes(values: Tensor) -> Tensor:
    """The lowest and the highest. A NaN makes both NaN."""
    return torch.stack(values.aminmax()).float()


def check_range(name: str, low: float, high: float, dtype: torch.dtype) -> None:
    if not (math.isfinite(low) and math.isfinite(high)):
        raise not_finite(name)
    # A value a little beyond the type's largest is still rounded down to that.
    is_beyond = max(-low, high) > torch.finfo(dtype).max
    if is_beyond and torch.tensor([low, high]).to(dtype).isinf().any():
        raise WeightsError(f"{name} has values too large for {dtype_name(dtype)}")


@contextlib.contextmanager
def beside_the_steps(device: torch.device, purpose: Purpose = "staging") -> Iterator[None]:
    """Keep the calling thread's operators on one core, and on a CUDA stream of their own.

    Two teams of spinning threads would stall each other, and on the steps' stream a step would
    wait for every copy. Both settings are per thread, so the steps keep theirs.
    """
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with on_stream(purpose, device):
            yield
    finally:
        torch.set_num_threads(threads)
