"""A trainer's two buckets, and copying tensors into them."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from tidegate.transfer import buckets, group
from tidegate.transfer.buckets import Contents, Invitation, Piece
from tidegate.transfer.memory import SharedMemory, write_mark

log = logging.getLogger("tidegate.trainer")

# Each piece costs a few operators and a description, and a store's messages are limited to 8 MB.
_MOST_PIECES = 2048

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


@dataclass(slots=True)
class _Outgoing:
    name: str
    dtype: str
    shape: tuple[int, ...]
    unpacked: Tensor  # its remaining bytes


class Packer:
    """Copies tensors as they come, so that none has to outlive its turn."""

    def __init__(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        """There must be at least one tensor."""
        self._tensors = iter(tensors)
        self._current = self._next_tensor()

    def pack(self, bucket: Tensor) -> Contents:
        """Fill `bucket` with the next bytes. They are all in it on return, on a GPU too."""
        pieces: list[Piece] = []
        checksums = []
        used = 0
        while self._current and used < len(bucket) and len(pieces) < _MOST_PIECES:
            piece = _pack_piece(self._current, bucket, used)
            pieces.append(piece)
            checksums.append(buckets.checksum(bucket, piece))
            used = piece.padded_end
            if not len(self._current.unpacked):
                self._current = None  # a gathered or merged tensor goes before the next is made
                self._current = self._next_tensor()
        sums = torch.stack(checksums).tolist()  # the one wait for a GPU
        return Contents(tuple(pieces), tuple(sums), last=self._current is None)

    def _next_tensor(self) -> _Outgoing | None:
        for name, tensor in self._tensors:
            dtype = group.dtype_name(tensor.dtype)
            return _Outgoing(name, dtype, tuple(tensor.shape), group.as_bytes(tensor))
        return None


def _pack_piece(tensor: _Outgoing, bucket: Tensor, offset: int) -> Piece:
    size = min(len(tensor.unpacked), len(bucket) - offset)
    piece = Piece(tensor.name, tensor.dtype, tensor.shape, offset, size)
    _copy(tensor.unpacked[:size], piece.within(bucket))
    if piece.padded_end > offset + size:
        bucket[offset + size : piece.padded_end].zero_()
    tensor.unpacked = tensor.unpacked[size:]
    return piece


def _copy(data: Tensor, target: Tensor) -> None:
    if data.is_cpu and target.is_cpu and type(data) is Tensor:
        # Numpy copies on one core, where torch's threads would spin on those that the workers need.
        # `data.numpy()` would forbid resizing the trainer's storage, which FSDP2 does at each step.
        np.copyto(target.numpy(), np.from_dlpack(data))
    else:
        target.copy_(data)
