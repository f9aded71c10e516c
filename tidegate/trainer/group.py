"""The torch.distributed group of one trainer and a fleet's workers.

It is built from torch's own classes, so that it never touches the trainer's default group.
"""

import socket
from datetime import timedelta
from typing import Any

import torch
import torch.distributed

# Its classes differ between builds and releases of torch, and so do their type stubs.
dist: Any = torch.distributed

# The update has its own deadline, which ends whoever waits on the group. So gloo needs none.
_NEVER = timedelta(days=1)
# Summing widens each element to 64 bits, so a large tensor is summed in pieces.
_CHECKSUM_PIECE_ELEMENTS = 1 << 22


def address_towards(host: str, port: int) -> str:
    """This machine's address on the route to `host`. No packet is sent."""
    candidates = socket.getaddrinfo(host, port, type=socket.SOCK_DGRAM)
    # "localhost" often resolves to ::1 first, while a gateway listens on 127.0.0.1 by default.
    chosen = candidates[-1] if host == "localhost" else candidates[0]
    family, kind, _, _, address = chosen
    with socket.socket(family, kind) as probe:
        probe.connect(address)
        return str(probe.getsockname()[0])


def join(store: Any, rank: int, size: int, backend: str, address: str) -> Any:
    """Blocks until every rank has joined. `address` is where the others reach this process."""
    if backend == "nccl":
        return dist.ProcessGroupNCCL(store, rank, size, dist.ProcessGroupNCCL.Options())
    gloo = dist.ProcessGroupGloo
    options = gloo._Options()
    # By default gloo listens wherever the host's name resolves, which the others may not reach.
    options._devices = [gloo.create_device(hostname=address)]
    options._timeout = _NEVER
    return gloo(store, rank, size, options)


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().contiguous().reshape(-1).view(torch.uint8)


def broadcast(group: Any, data: torch.Tensor) -> None:
    """From rank 0, the trainer."""
    options = dist.BroadcastOptions()
    options.rootRank = 0
    group.broadcast([data], options).wait()
    if data.is_cuda:
        torch.cuda.synchronize(data.device)


def checksum(data: torch.Tensor) -> int:
    """The sum of a tensor's bytes read as int16, which is quick on the device that holds them."""
    pieces = torch.split(data.view(torch.int16), _CHECKSUM_PIECE_ELEMENTS)
    return int(sum(piece.sum(dtype=torch.int64) for piece in pieces))
