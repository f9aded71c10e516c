"""Host memory that the kernel may not move, which a GPU reads and writes several times faster.

Torch's own pinned memory is never given back, so what is as large as a model is pinned here.
"""

import contextlib
import mmap
from typing import Any

import torch
from torch import Tensor

from engine_worker.engines.fallbacks import Fallbacks
from engine_worker.torch_engine.parameters.tensor_buffer import beside_the_steps


def pin(data: Tensor, device: torch.device, fallbacks: Fallbacks) -> bool:
    """Whether it worked. Overwrites `data`, whose pages must be its own."""
    # Steps may have to wait while the driver pins, so the slow part is done first: mapping pages.
    with beside_the_steps(data.device):
        data[:: mmap.PAGESIZE].zero_()
    with torch.cuda.device(device):  # or this thread would open a context on the first GPU
        status = int(_cuda_runtime().cudaHostRegister(data.data_ptr(), data.nbytes, 0))
        if not status:
            fallbacks.clear("pinning")
            return True
        # CUDA reports the error once more, to the next kernel.
        with contextlib.suppress(RuntimeError):
            torch.ones(1, device=device)
    cause = f"pinning gave CUDA error {status}"
    fallbacks.take("pinning", "keeping weights in unpinned host memory", cause)
    return False


def unpin(data: Tensor, device: torch.device) -> None:
    """Until then it stays in use, whatever becomes of its mapping."""
    with torch.cuda.device(device):
        _cuda_runtime().cudaHostUnregister(data.data_ptr())


def copy_to_pinned(source: Tensor, fallbacks: Fallbacks, undo: contextlib.ExitStack) -> Tensor:
    """A host copy of a GPU's bytes. Close `undo` before dropping it."""
    pages = mmap.mmap(-1, len(source), flags=mmap.MAP_PRIVATE)
    copy = torch.frombuffer(pages, dtype=torch.uint8)
    if pin(copy, source.device, fallbacks):
        undo.callback(unpin, copy, source.device)
    with beside_the_steps(source.device, "exports"):
        return copy.copy_(source)


def _cuda_runtime() -> Any:
    return torch.cuda.cudart()  # type: ignore[no-untyped-call]
