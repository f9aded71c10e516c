"""The bucket format, in which `TrainerClient` pushes tensors. Messages are JSON in a TCPStore.

Forming a group:

1. Before it calls the workers, the trainer sets an `Invitation`. It describes two buckets.
2. Each worker tries to open the buckets in the trainer's own memory, and sets an `Answer`.
3. The trainer sets the `Route`. The workers that couldn't open them join it in a broadcast group.

Pushing, with buckets numbered from the group's start:

1. The trainer packs tensors into bucket n % 2, cutting one that doesn't fit, and sets `Contents`.
2. Each worker reads the bucket or receives its broadcast, stages it, and adds 1 to a counter.
3. Once all have, the trainer may pack bucket n + 2.

So the names of the tensors never pass through Redis, and need not be known in advance.
"""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from tidegate.transfer.handles import Handle
from tidegate.transfer.memory import gpu_id

Backend = Literal["gloo", "nccl"]

BUCKETS = 2
# A piece starts at a multiple of this, and is padded with zeros up to the next one.
ALIGNMENT = 64

INVITATION_KEY = "tidegate/invitation"
ROUTE_KEY = "tidegate/route"


def answer_key(rank: int) -> str:
    return f"tidegate/answer/{rank}"


def contents_key(bucket: int) -> str:
    return f"tidegate/contents/{bucket}"


def staged_key(bucket: int) -> str:
    return f"tidegate/staged/{bucket}"


@dataclass(frozen=True, slots=True)
class Invitation:
    bucket_size: int
    memory: Handle | None  # the buckets, back to back, unless the trainer will only broadcast
    mark: str  # what they begin with


@dataclass(frozen=True, slots=True)
class Answer:
    gpu: str | None
    nccl_version: str | None
    shares_memory: bool = False
    sharing_error: str | None = None  # why not, although the memory seemed within reach


@dataclass(frozen=True, slots=True)
class Route:
    backend: Backend
    ranks: tuple[int, ...]  # that get broadcasts. In that group they are ranks 1, 2 and so on.


@dataclass(frozen=True, slots=True)
class Piece:
    """A run of one tensor's bytes. A tensor's pieces come in order, with no other between them."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    offset: int  # in the bucket
    size: int

    @property
    def padded_end(self) -> int:
        return self.offset + self.size + -self.size % ALIGNMENT

    def within(self, bucket: Tensor) -> Tensor:
        return bucket[self.offset : self.offset + self.size]


@dataclass(frozen=True, slots=True)
class Contents:
    pieces: tuple[Piece, ...]
    checksums: tuple[int, ...]
    last: bool  # of its push

    @property
    def size(self) -> int:
        return self.pieces[-1].padded_end


def describe_device(device: torch.device) -> Answer:
    has_nccl = device.type == "cuda" and torch.distributed.is_nccl_available()
    version = ".".join(map(str, torch.cuda.nccl.version())) if has_nccl else None  # type: ignore[no-untyped-call]
    return Answer(gpu_id(device), version)


def checksum(bucket: Tensor, piece: Piece) -> Tensor:
    """The sum of the piece's 64-bit words, which a GPU computes as fast as it can read them.

    On the CPU it is quickest straight after another use of the piece, which is then in the cache.
    """
    words = bucket[piece.offset : piece.padded_end].view(torch.int64)
    if words.is_cuda:
        return words.sum()
    # Torch's threads would gain nothing here, and would spin on the cores that the workers need.
    return torch.scalar_tensor(int(words.numpy().sum()), dtype=torch.int64)
