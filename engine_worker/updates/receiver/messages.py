"""What a worker and its receiving child say to each other, as lines of JSON on two pipes.

The worker sends the `Place`, and the child answers with an empty `News` once it has joined. For
each part, the worker sends an `Order`. The child then sends `News` until one is `done`, or is its
last and has an `error`. The worker answers each that `wants` buffers with their addresses, or with
null if it refuses the part. A null in place of an order says that the update has ended.
"""

from dataclasses import dataclass

from engine_worker.checkpoints.tensor import TensorInfo
from engine_worker.engines.buffers import Address
from readiness.records import TransferProtocol

Addresses = list[Address | None]
TRAINER_GONE = 3  # an exit status of the child


@dataclass(frozen=True, slots=True)
class Place:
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
class Order:
    tensors: tuple[ListedTensor, ...]  # if the trainer has listed them
    compared: tuple[str, ...]  # tensors whose digests must tell any difference between them
    # As in `Part`.
    layout: str
    sender: int
    shared: str | None


@dataclass(frozen=True, slots=True)
class Filled:
    tensor: TensorInfo
    digest: str  # of the source's bytes, in hexadecimal


@dataclass(frozen=True, slots=True)
class News:
    wants: tuple[TensorInfo, ...] = ()
    filled: tuple[Filled, ...] = ()
    done: bool = False
    refusal: str | None = None  # with `done`: the part was received, but is unusable
    takes_buckets: bool = False  # on joining: whether the group's trainer sends them
    error: str | None = None
    refused: bool = False  # the error is in the tensors, and not in their transfer
