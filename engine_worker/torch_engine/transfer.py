"""Copies between the host and the device that don't wait for the device."""

from typing import Any

import numpy.typing as npt
import torch
from torch import Tensor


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
