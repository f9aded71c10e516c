"""Memory that is dropped goes only to an allocator. This passes it on to the system."""

import contextlib
import gc
import time
from collections.abc import Iterator

import torch

from engine_worker.torch_engine.device import GIB
from tidegate.runtime.threads import return_freed_memory

# A thread that copies for a peer, or for a job that was just cut short, may hold a tensor so long.
_PATIENCE_SECONDS = 5


class Release:
    """Gives back one kind of memory, and checks on a GPU that it has gone.

    A trainer that took a sleep at its word would otherwise run out of memory, with no hint why.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._unmet_limit: int | None = None  # of a release that failed, and may be tried again

    @contextlib.contextmanager
    def giving_back(self, gpu_bytes: int) -> Iterator[None]:
        """Drop tensors in the block. Raises RuntimeError unless a GPU gets `gpu_bytes` back."""
        if self._device.type != "cuda":
            yield
            _collect()
            return
        torch.cuda.synchronize(self._device)
        if gpu_bytes:
            # An update may go on staging beside this, in small pieces of its own.
            self._unmet_limit = torch.cuda.memory_allocated(self._device) - gpu_bytes * 3 // 4
        yield
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while (excess := self._excess()) > 0:
            if time.monotonic() > deadline:
                raise RuntimeError(f"{excess / GIB:.2f} GiB more of the GPU's memory must be freed")
            time.sleep(0.1)
        self._unmet_limit = None

    def forget(self) -> None:
        """After a wake, the memory is wanted again."""
        self._unmet_limit = None

    def _excess(self) -> int:
        _collect()
        torch.cuda.ipc_collect()  # type: ignore[no-untyped-call]
        torch.cuda.empty_cache()
        if self._unmet_limit is None:
            return 0
        return torch.cuda.memory_allocated(self._device) - self._unmet_limit


def _collect() -> None:
    gc.collect()
    return_freed_memory()
