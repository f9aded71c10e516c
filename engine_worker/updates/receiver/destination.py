"""One of the engine's buffers, as the receiving child writes to it."""

import functools

import torch
import xxhash
from torch import Tensor

from engine_worker.checkpoints.tensor import TensorInfo, WeightsError
from engine_worker.engines.buffers import Address
from engine_worker.torch_engine.parameters.tensor_buffer import check_range, extremes, to_device
from engine_worker.updates.receiver.messages import Filled
from tidegate.transfer.handles import FileHandle
from tidegate.transfer.memory import open_memory

# A GPU's arena is slow to open, so it stays open until the update's end.
_open_arena = functools.cache(open_memory)


class Destination:
    def __init__(
        self, tensor: TensorInfo, address: Address | None, device: torch.device, *, hashed: bool
    ) -> None:
        """A tensor without an address is only checked.

        Unless it is `hashed`, its digest is a sum. That can't see values change places, but a hash
        needs them on the host.
        """
        self.tensor = tensor
        self.written = 0  # of the source's bytes
        self._address = address
        self._device = device
        self._given_dtype: torch.dtype = getattr(torch, tensor.dtype)
        self._dtype: torch.dtype = getattr(torch, address.dtype if address else tensor.dtype)
        self._hash = xxhash.xxh3_128() if hashed else None
        self._sum = 0

    @property
    def is_full(self) -> bool:
        return self.written == self.tensor.size

    def measure(self, data: Tensor) -> Tensor:
        """What `check` needs to know of some of the source's bytes. It doesn't wait for a GPU."""
        return extremes(data.view(self._given_dtype))

    def check(self, low: float, high: float) -> None:
        check_range(self.tensor.name, low, high, self._dtype)

    def add_to_digest(self, data: Tensor, checksum: int) -> None:
        self._sum = (self._sum + checksum) % 2**64
        if self._hash:
            self._hash.update(data.cpu().numpy().data)

    def filled(self) -> Filled:
        return Filled(self.tensor, self._hash.hexdigest() if self._hash else f"{self._sum:016x}")

    def append(self, data: Tensor) -> None:
        """Store the source's next bytes. A GPU may not have done so until `wait_for_copies`."""
        values = data.view(self._given_dtype)
        offset = self.written // values.itemsize * self._dtype.itemsize
        self.written += len(data)
        if self.written > self.tensor.size:
            raise WeightsError(f"tensor {self.tensor.name} has more bytes than its shape holds")
        if not self._address:
            return
        memory = self._address.memory
        start = self._address.offset + offset
        if isinstance(memory, FileHandle):
            # Through a mapping, each new page would cost a fault and be zeroed first.
            memory.write(start, values.to(self._dtype).cpu().view(torch.uint8).numpy().data)
        else:
            end = start + len(values) * self._dtype.itemsize
            buffer = _open_arena(memory, self._device)[start:end].view(self._dtype)
            buffer.copy_(to_device(values, self._device))


def let_go_of_gpu_memory() -> None:
    """After each update. A sleep can't give back what this process still has open or cached."""
    _open_arena.cache_clear()
    torch.cuda.empty_cache()


def wait_for_copies(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()
