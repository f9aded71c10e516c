"""Copies between the host and the device that don't wait for the device."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, Literal

import numpy.typing as npt
import torch
from torch import Tensor

# What runs beside the steps. On their stream, each would wait for every step that is queued.
Purpose = Literal["staging", "exports", "hand-offs", "graphs"]


def upload(array: npt.NDArray[Any], device: torch.device) -> Tensor:
    tensor = torch.from_numpy(array)
    if device.type == "cpu":
        return tensor
    # A copy from pageable memory would wait for the kernels queued before it, so pin it first.
    return tensor.pin_memory().to(device, non_blocking=True)


def download(tensor: Tensor) -> Tensor:
    """A host tensor that may be read only after a later `Mark` has been waited for."""
    return tensor.to("cpu", non_blocking=True)


class Mark:
    """The present end of the device's queue. Work that is queued later doesn't delay `wait`."""

    def __init__(self, device: torch.device) -> None:
        is_queued = device.type == "cuda"
        self._event = torch.cuda.current_stream(device).record_event() if is_queued else None

    def wait(self) -> None:
        if self._event is not None:
            self._event.synchronize()


def read_now(tensor: Tensor) -> Tensor:
    """A GPU's tensor in pinned memory, of which torch keeps as much as the largest has taken."""
    copy = download(tensor)
    Mark(tensor.device).wait()
    return copy


@functools.cache
def stream_for(purpose: Purpose, device: torch.device) -> torch.cuda.Stream:
    """Always the same, since the allocator and cuBLAS keep memory for each stream that they see."""
    return torch.cuda.Stream(device)  # type: ignore[no-untyped-call]


@contextlib.contextmanager
def on_stream(purpose: Purpose, device: torch.device) -> Iterator[None]:
    """For the calling thread. It does nothing on the CPU."""
    if device.type != "cuda":
        yield
        return
    # A new thread's device is the first GPU, and leaving a stream would open a context there.
    with torch.cuda.device(device), torch.cuda.stream(stream_for(purpose, device)):
        yield
