"""The memory of a trainer's two buckets."""

import logging

import torch
from torch import Tensor

from tidegate.transfer import buckets
from tidegate.transfer.buckets import Invitation
from tidegate.transfer.memory import SharedMemory, write_mark

log = logging.getLogger("tidegate.trainer")

_Kind = tuple[int, torch.device, bool]

# Torch frees shared CUDA memory only when another process has closed it, and a receiving child is
# killed instead. So a trainer that makes a client for each step gets the same buckets each time.
_spare: dict[_Kind, list["Buckets"]] = {}


class Buckets:
    @classmethod
    def take(cls, size: int, device: torch.device, *, share: bool) -> "Buckets":
        kind = (size, device, share)
        return _spare[kind].pop() if _spare.get(kind) else cls(kind)

    @torch.inference_mode(False)  # or only pushes in that mode could write to them
    def __init__(self, kind: _Kind) -> None:
        self._kind = kind
        size, self.device, share = kind
        self._size = size + -size % buckets.ALIGNMENT
        total = buckets.BUCKETS * self._size
        self._shared = _shared_memory(total, self.device) if share else None
        if self._shared:
            self._memory = self._shared.data
        else:
            self._memory = torch.empty(total, dtype=torch.uint8, device=self.device)

    def __getitem__(self, number: int) -> Tensor:
        start = number % buckets.BUCKETS * self._size
        return self._memory[start : start + self._size]

    def invitation(self) -> Invitation:
        handle = self._shared.handle if self._shared else None
        return Invitation(self._size, handle, write_mark(self._memory))

    def give_back(self) -> None:
        if self._shared and self.device.type == "cuda":
            _spare.setdefault(self._kind, []).append(self)


def _shared_memory(size: int, device: torch.device) -> SharedMemory | None:
    try:
        return SharedMemory(size, device)
    except (OSError, RuntimeError, AttributeError) as error:  # the last, on systems but Linux
        log.warning("Broadcasting, since memory on %s can't be shared: %s", device, repr(error))
        return None
