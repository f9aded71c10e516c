"""What a worker and its receiving child say to each other, as lines of JSON on two pipes.

The worker sends the `Place`, and the child answers with an empty `News` once it has joined. For
each part, the worker sends an `Order`. The child then sends `News` until one is `done` or has an
`error`. The worker answers each that `wants` buffers with their addresses.
"""

from dataclasses import dataclass

from engine_worker.checkpoints.tensor import TensorInfo
from engine_worker.engines.buffers import Address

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


@dataclass(frozen=True, slots=True)
class ListedTensor(TensorInfo):
    checksum: int | None


@dataclass(frozen=True, slots=True)
class Order:
    tensors: tuple[ListedTensor, ...]  # one broadcast for each; none if the trainer sends buckets
    compared: tuple[str, ...]  # tensors whose digests must tell any difference between them


@dataclass(frozen=True, slots=True)
class Filled:
    tensor: TensorInfo
    digest: str  # of the source's bytes, in hexadecimal


@dataclass(frozen=True, slots=True)
class News:
    wants: tuple[TensorInfo, ...] = ()
    filled: tuple[Filled, ...] = ()
    done: bool = False
    takes_buckets: bool = False  # on joining: whether the group's trainer sends them
    error: str | None = None
    refused: bool = False  # the error is in the tensors, and not in their transfer
