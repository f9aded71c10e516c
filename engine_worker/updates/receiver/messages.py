"""What a worker and its receiving child say to each other, as lines of JSON on two pipes.

The worker sends a `GroupSetup`, and the child sends a `Reply` once it has joined. For each part,
the worker sends a `ReceivePart`. The child then sends replies until one is `done`, or is its last
and has an `error`. The worker answers each that `wants` buffers with their addresses, or with null
if it refuses the part. A null in place of a `ReceivePart` says that the update has ended.
"""

from dataclasses import dataclass

from engine_worker.checkpoints.tensor import TensorInfo
from engine_worker.engines.buffers import Address
from readiness.records import TransferProtocol
from tidegate.transfer import layouts

Addresses = list[Address | None]
TRAINER_GONE = 3  # an exit status of the child


@dataclass(frozen=True, slots=True)
class GroupSetup:
    host: str
    port: int
    rank: int
    world_size: int
    backend: str
    device: str
    protocol: TransferProtocol | None


@dataclass(frozen=True, slots=True)
class ListedTensor(TensorInfo):
    checksum: int | None


@dataclass(frozen=True, slots=True)
class ReceivePart:
    compared: tuple[str, ...]  # tensors whose digests must tell any difference between them
    tensors: tuple[ListedTensor, ...] = ()  # if the trainer has listed them
    # As in `ForeignPart` and `SharedMemoryPart`.
    layout: str = layouts.APART
    sender: int = 0
    shared: str = ""


@dataclass(frozen=True, slots=True)
class Filled:
    tensor: TensorInfo
    digest: str  # of the source's bytes, in hexadecimal


@dataclass(frozen=True, slots=True)
class Reply:
    wants: tuple[TensorInfo, ...] = ()
    filled: tuple[Filled, ...] = ()
    done: bool = False
    refusal: str | None = None  # with `done`: the part was received, but is unusable
    takes_buckets: bool = False  # on joining: whether the group's trainer sends them
    error: str | None = None
    refused: bool = False  # the error is in the tensors, and not in their transfer
