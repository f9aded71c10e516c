"""Staging tensors that this process reads itself, from files or from a peer."""

import threading
from collections.abc import Iterable
from concurrent.futures import Future, as_completed
from functools import partial

import xxhash

from engine_worker.checkpoints.tensor import Bytes, IncomingTensor
from engine_worker.engines.buffers import Buffer
from engine_worker.updates.checker import UpdateChecker
from tidegate.runtime.cores import usable_cores
from tidegate.runtime.threads import start_thread

# One thread reads a few gigabytes a second from the page cache, and a GPU takes ten times that.
_MOST_READERS = 8


def stage_in_any_order(checker: UpdateChecker, tensors: Iterable[IncomingTensor]) -> None:
    """For tensors that can be read at the same time, as those of files can."""
    remaining = iter(tensors)
    lock = threading.Lock()

    def take_next() -> IncomingTensor | None:
        with lock:
            return next(remaining, None)

    def read_some() -> None:
        stage_in_order(checker, iter(take_next, None))

    count = min(max(1, usable_cores() // 2), _MOST_READERS)
    for reader in as_completed([start_thread(read_some) for _ in range(count)]):
        reader.result()


def stage_in_order(checker: UpdateChecker, tensors: Iterable[IncomingTensor]) -> None:
    for tensor in tensors:
        _stage(checker, tensor)


def _stage(checker: UpdateChecker, tensor: IncomingTensor) -> None:
    """While one piece is being checked and copied, the next is read and hashed."""
    buffer = checker.begin(tensor)
    digest = xxhash.xxh3_128()
    copying: Future[None] | None = None
    start = 0
    for piece in tensor.pieces:
        digest.update(piece.data)
        if copying:
            copying.result()
        write = partial(_write, checker, buffer, start, piece)
        start += len(piece)
        if start < tensor.size:
            copying = start_thread(write)
        else:
            write()
    checker.end(tensor, digest.digest())


def _write(checker: UpdateChecker, buffer: Buffer, start: int, piece: Bytes) -> None:
    with checker.writing():
        buffer.write(start, piece)
