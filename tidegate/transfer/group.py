"""The torch.distributed group of one trainer and a fleet's workers.

It is built from torch's own classes, so that it never touches the trainer's default group.
"""

import contextlib
import ctypes
import os
import socket
import struct
import sys
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed

# Its classes differ between builds and releases of torch, and so do their type stubs.
dist: Any = torch.distributed

# The update has its own deadline, which ends whoever waits on the group or on its store.
NEVER = timedelta(days=1)
_CONNECT_TIMEOUT = timedelta(seconds=120)
# Summing widens each element to 64 bits, so a large tensor is summed in pieces.
_CHECKSUM_PIECE_ELEMENTS = 1 << 20
# Linux's socket option, and a filter of one instruction: keep 0 bytes of the packet.
_SO_ATTACH_FILTER = 26
_DROP_EVERY_PACKET = struct.pack("HBBI", 0x06, 0, 0, 0)


def address_towards(host: str, port: int) -> str:
    """This machine's address on the route to `host`. No packet is sent."""
    candidates = socket.getaddrinfo(host, port, type=socket.SOCK_DGRAM)
    # "localhost" often resolves to ::1 first, while a gateway listens on 127.0.0.1 by default.
    chosen = candidates[-1] if host == "localhost" else candidates[0]
    family, kind, _, _, address = chosen
    with socket.socket(family, kind) as probe:
        probe.connect(address)
        return str(probe.getsockname()[0])


def listen(address: str, port: int = 0) -> socket.socket:
    """For a store, which left to itself would listen on every interface."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    return socket.create_server((address, port), family=family)


def admit_nobody_else(listener: socket.socket) -> None:
    """The connections that it has accepted go on. Does nothing on systems but Linux.

    A store has no authentication, and goes on accepting from its copy of a socket that we close.
    """
    if sys.platform == "linux":
        instruction = ctypes.create_string_buffer(_DROP_EVERY_PACKET)
        program = struct.pack("HP", 1, ctypes.addressof(instruction))
        listener.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, program)


def host_store(listener: socket.socket, world_size: int) -> Any:
    """The store through which the ranks find each other. It serves until it is dropped."""
    address, port = listener.getsockname()[:2]
    return dist.TCPStore(
        address,
        port,
        world_size,
        is_master=True,
        wait_for_workers=False,
        master_listen_fd=listener.dup().detach(),
    )


def connect(host: str, port: int, world_size: int | None = None) -> Any:
    """A connection to the trainer's store. A call that waits on it holds up every other.

    With `world_size`, the store counts this connection as that of a rank, which it may wait for.
    """
    store = dist.TCPStore(host, port, world_size, is_master=False, timeout=_CONNECT_TIMEOUT)
    store.set_timeout(NEVER)
    return store


def join(store: Any, rank: int, size: int, backend: str, address: str) -> Any:
    """Blocks until every rank has joined. `address` is where the others reach this process."""
    if backend == "nccl":
        return _join_nccl(store, rank, size)
    gloo = dist.ProcessGroupGloo
    options = gloo._Options()
    # By default gloo listens wherever the host's name resolves, which the others may not reach.
    options._devices = [gloo.create_device(hostname=address)]
    options._timeout = NEVER
    return gloo(store, rank, size, options)


def _join_nccl(store: Any, rank: int, size: int) -> Any:
    """When a rank dies, this group raises in `broadcast`.

    By default, torch gives each group a watchdog thread that ends the whole process instead. Only
    a variable turns that off, and each group reads it once, when it is made.
    """
    options = dist.ProcessGroupNCCL.Options()
    options._timeout = NEVER
    with _environment_variable("TORCH_NCCL_BLOCKING_WAIT", "1"):
        return dist.ProcessGroupNCCL(store, rank, size, options)


@contextlib.contextmanager
def _environment_variable(name: str, value: str) -> Iterator[None]:
    before = os.environ.get(name)
    os.environ[name] = value
    try:
        yield
    finally:
        if before is None:
            del os.environ[name]
        else:
            os.environ[name] = before


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().contiguous().reshape(-1).view(torch.uint8)


def broadcast(group: Any, data: torch.Tensor, sender: int = 0) -> None:
    options = dist.BroadcastOptions()
    options.rootRank = sender
    if not data.is_cuda:
        group.broadcast([data], options).wait()
        return
    # On the default stream, a broadcast that hangs would hold up every thread's work on the GPU.
    stream = torch.cuda.Stream(data.device)  # type: ignore[no-untyped-call]
    stream.wait_stream(torch.cuda.current_stream(data.device))
    # Leaving a stream would open a context on this thread's device, which may be another GPU.
    with torch.cuda.device(data.device), torch.cuda.stream(stream):
        group.broadcast([data], options).wait()
    stream.synchronize()


def checksum(data: torch.Tensor) -> int:
    """Of a tensor that was announced by name: the sum of its bytes, read as int16."""
    pieces = torch.split(data.view(torch.int16), _CHECKSUM_PIECE_ELEMENTS)
    return int(sum(piece.sum(dtype=torch.int64) for piece in pieces))
