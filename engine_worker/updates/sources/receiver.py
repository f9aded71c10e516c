"""The child process that stands in a trainer's broadcast group for a worker.

A sender that dies can block a receiver for good, and one that sends too much aborts it. Neither may
cost a worker, so the worker only reads this process's output, and kills it when that suits.
"""

import os
import queue
import signal
import sys
import threading
import time
from dataclasses import dataclass
from datetime import timedelta
from typing import IO, Any

import orjson
import torch

from engine_worker.checkpoints.tensor import RawTensor, byte_count
from engine_worker.updates.sources import tensor_stream
from tidegate.trainer import group

_JOIN_TIMEOUT = timedelta(seconds=120)


@dataclass(frozen=True, slots=True)
class _Place:
    """The worker's first order. Each later one announces a tensor."""

    host: str
    port: int
    rank: int
    world_size: int
    backend: str
    device: str


def main() -> None:
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # as its parent does
    # Libraries print to descriptor 1, which would corrupt the tensors.
    out = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    orders: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    threading.Thread(target=_follow_worker, args=(orders,), daemon=True).start()
    torch.set_num_threads(1)
    try:
        place = _Place(**orjson.loads(orders.get()))
        members = _join(place)
        out.write(tensor_stream.notice(None))
        while True:
            out.flush()
            _pass_on_tensor(members, place, orjson.loads(orders.get()), out)
    except Exception as error:
        out.write(tensor_stream.notice(str(error).partition("\n")[0][:300]))
        out.flush()
    os._exit(1)


def _join(place: _Place) -> Any:
    store = group.dist.TCPStore(
        place.host, place.port, place.world_size, is_master=False, timeout=_JOIN_TIMEOUT
    )
    watched = group.dist.TCPStore(place.host, place.port, is_master=False, timeout=_JOIN_TIMEOUT)
    threading.Thread(target=_follow_trainer, args=(watched,), daemon=True).start()
    if place.backend == "nccl":
        torch.cuda.set_device(torch.device(place.device).index or 0)
    address = group.address_towards(place.host, place.port)
    return group.join(store, place.rank, place.world_size, place.backend, address)


def _pass_on_tensor(members: Any, place: _Place, announced: dict[str, Any], out: IO[bytes]) -> None:
    dtype = announced["dtype"]
    shape = tuple(announced["shape"])
    device = "cuda" if place.backend == "nccl" else "cpu"
    # A sender with too few bytes leaves the end unfilled. All bits set is NaN in every type, so
    # that end can't pass for weights.
    data = torch.full([byte_count(dtype, shape)], 255, dtype=torch.uint8, device=device)
    group.broadcast(members, data)
    if announced["checksum"] not in (None, group.checksum(data)):
        raise ValueError("its checksum is not the announced one")
    tensor = RawTensor(announced["name"], dtype, shape, data.cpu().numpy())
    out.write(tensor_stream.header(tensor))
    out.write(tensor.data.data)


def _follow_worker(orders: queue.SimpleQueue[bytes]) -> None:
    for line in sys.stdin.buffer:
        orders.put(line)
    os._exit(0)


def _follow_trainer(store: Any) -> None:
    """The trainer hosts the store, so when the store has gone, so has the trainer."""
    try:
        while True:
            store.num_keys()
            time.sleep(0.5)
    except RuntimeError:
        os._exit(1)


if __name__ == "__main__":
    main()
