"""The child process that stands in a trainer's broadcast group for a worker.

A sender that dies can block a receiver for good, and one that sends too much aborts it. Neither may
cost a worker, so the worker only reads this process's output, and kills it when that suits.
"""

import os
import queue
import sys
import threading
import time
from datetime import timedelta
from typing import IO, Any

import orjson
import torch

from engine_worker.checkpoints.tensor import RawTensor, byte_count
from engine_worker.updates.sources import tensor_stream as stream
from tidegate.trainer import group

_JOIN_TIMEOUT = timedelta(seconds=120)


def main() -> None:
    # Libraries print to descriptor 1, which would corrupt the tensors.
    out = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    orders: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    threading.Thread(target=_follow_worker, args=(orders,), daemon=True).start()
    torch.set_num_threads(1)
    try:
        _receive(orders, out, *orjson.loads(orders.get()))
    except Exception as error:
        out.write(stream.notice(str(error).partition("\n")[0][:300]))
        out.flush()
    os._exit(1)


def _receive(
    orders: queue.SimpleQueue[bytes],
    out: IO[bytes],
    host: str,
    port: int,
    rank: int,
    size: int,
    backend: str,
    device: str,
) -> None:
    store = group.dist.TCPStore(host, port, size, is_master=False, timeout=_JOIN_TIMEOUT)
    watched = group.dist.TCPStore(host, port, is_master=False, timeout=_JOIN_TIMEOUT)
    threading.Thread(target=_follow_trainer, args=(watched,), daemon=True).start()
    if backend == "nccl":
        torch.cuda.set_device(torch.device(device).index or 0)
    members = group.join(store, rank, size, backend, group.address_towards(host, port))
    out.write(stream.notice(None))
    while True:
        out.flush()
        announced = orjson.loads(orders.get())
        name, dtype, shape = announced["name"], announced["dtype"], tuple(announced["shape"])
        # All bits set is NaN in every type, so what a short sender leaves unfilled can't pass for weights.
        data = torch.full(
            [byte_count(dtype, shape)],
            255,
            dtype=torch.uint8,
            device="cuda" if backend == "nccl" else "cpu",
        )
        group.broadcast(members, data)
        if announced["checksum"] not in (None, group.checksum(data)):
            raise ValueError("its checksum is not the announced one")
        tensor = RawTensor(name, dtype, shape, data.cpu().numpy())
        out.write(stream.header(tensor))
        out.write(tensor.data.data)
        del data, tensor


def _follow_worker(orders: queue.SimpleQueue[bytes]) -> None:
    for line in sys.stdin.buffer:
        orders.put(line)
    os._exit(0)


def _follow_trainer(store: Any) -> None:
    """The trainer hosts the store, so the store's end is the trainer's."""
    try:
        while True:
            store.num_keys()
            time.sleep(0.5)
    except RuntimeError:
        os._exit(1)


if __name__ == "__main__":
    main()
