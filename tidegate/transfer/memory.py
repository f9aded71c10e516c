"""Memory that two processes share, as a tensor of bytes: by CUDA IPC on a GPU, or else a file."""

import mmap
import secrets

import torch
from torch import Tensor

from tidegate.transfer.handles import CudaHandle, FileHandle, Handle, MemoryFile

_MARK_BYTES = 16


class SharedMemory:
    """The owner's side. Raises RuntimeError or OSError if the memory can't be had or shared."""

    @torch.inference_mode(False)  # or only threads in that mode could write to it
    def __init__(self, size: int, device: torch.device) -> None:
        self.handle: Handle
        if device.type == "cuda":
            self.data = torch.empty(size, dtype=torch.uint8, device=device)
            self.handle = _share_cuda(self.data)
        else:
            self._file = MemoryFile(size)
            self.handle = self._file.handle
            self.data = _open_file(self._file.handle)


def open_memory(handle: Handle, device: torch.device) -> Tensor:
    """Another process's memory. If that is on a GPU, it must be `device`."""
    if isinstance(handle, FileHandle):
        return _open_file(handle)
    if handle.gpu != gpu_id(device):
        raise RuntimeError(f"the memory is on GPU {handle.gpu}, and this process uses {device}")
    return _open_cuda(handle, device)


def gpu_id(device: torch.device) -> str | None:
    return str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else None


def write_mark(data: Tensor) -> str:
    """Begin `data` with random bytes. A process that can read them back does share the memory."""
    mark = secrets.token_bytes(_MARK_BYTES)
    data[:_MARK_BYTES] = torch.tensor(list(mark), dtype=torch.uint8)
    return read_mark(data)  # which also waits until a GPU has written it


def read_mark(data: Tensor) -> str:
    return bytes(data[:_MARK_BYTES].tolist()).hex()


def _open_file(handle: FileHandle) -> Tensor:
    with open(handle.path, "r+b") as file:
        return torch.frombuffer(mmap.mmap(file.fileno(), 0), dtype=torch.uint8)


def _share_cuda(data: Tensor) -> CudaHandle:
    shared = data.untyped_storage()._share_cuda_()  # type: ignore[no-untyped-call]
    _, allocation, size, offset, counter, counter_offset, event, wait_for_event = shared
    return CudaHandle(
        gpu=str(gpu_id(data.device)),
        allocation=allocation.hex(),
        size=size,
        offset=offset,
        counter=counter.hex(),
        counter_offset=counter_offset,
        event=event.hex(),
        wait_for_event=wait_for_event,
    )


def _open_cuda(handle: CudaHandle, device: torch.device) -> Tensor:
    data = torch.empty(0, dtype=torch.uint8, device=device)  # this starts CUDA, if need be
    storage = torch.UntypedStorage._new_shared_cuda(
        data.device.index,
        bytes.fromhex(handle.allocation),
        handle.size,
        handle.offset,
        bytes.fromhex(handle.counter),
        handle.counter_offset,
        bytes.fromhex(handle.event),
        handle.wait_for_event,
    )
    return data.set_(storage)
