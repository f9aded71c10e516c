"""One of the engine's buffers, as the receiving child writes to it."""

import functools

import torch
from torch import Tensor

from engine_worker.checkpoints.tensor import TensorInfo, WeightsError
from engine_worker.engines.buffers import Address
from engine_worker.engines.torch.parameters.filling import check_range, copy_values, extremes
from tidegate.transfer.handles import FileHandle
from tidegate.transfer.memory import open_memory

# A GPU's arena is there for good, and slow to open.
_open_arena = functools.cache(open_memory)


class Target:
    def __init__(self, tensor: TensorInfo, address: Address | None, device: torch.device) -> None:
        """A tensor without an address is only checked."""
        self.tensor = tensor
        self.written = 0  # of the source's bytes
        self._address = address
        self._device = device
        self._given_dtype: torch.dtype = getattr(torch, tensor.dtype)
        self._dtype: torch.dtype = getattr(torch, address.dtype if address else tensor.dtype)

    def append(self, data: Tensor) -> Tensor:
        """Store the source's next bytes. Returns what `check` needs, on the device of `data`."""
        values = data.view(self._given_dtype)
        offset = self.written // values.itemsize * self._dtype.itemsize
        self.written += len(data)
        if self.written > self.tensor.size:
            raise WeightsError(f"tensor {self.tensor.name} has more bytes than its shape holds")
        address = self._address
        if not address:
            return extremes(values)
        if isinstance(address.memory, FileHandle):
            # Through a mapping, each new page would cost a fault and be zeroed first.
            converted = values.to(self._dtype).cpu().view(torch.uint8)
            address.memory.write(address.offset + offset, converted.numpy().data)
            return extremes(values)
        arena = _open_arena(address.memory, self._device)
        start = address.offset + offset
        target = arena[start : start + len(values) * self._dtype.itemsize].view(self._dtype)
        return copy_values(values, target).to(data.device)

    def check(self, low: float, high: float) -> None:
        check_range(self.tensor.name, low, high, self._dtype)
