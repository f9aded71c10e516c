"""Threads for work that may never return, such as a read from a hung mount, and their memory."""

import asyncio
import ctypes
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")

_LIBC = ctypes.CDLL(None)
# Options of glibc's mallopt.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_IDLE_SECONDS = 2
# Of one core. A busier process would soon have to ask for the same pages again.
_IDLE_SHARE = 0.25


def in_thread(work: Callable[[], T]) -> asyncio.Future[T]:
    return asyncio.wrap_future(start_thread(work))


def start_thread(work: Callable[[], T]) -> Future[T]:
    """Each call gets a thread of its own, so one that is abandoned takes no slot in a pool."""
    outcome: Future[T] = Future()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:  # a panic in a Rust library is no Exception
            # A traceback holds its frames, which may hold a whole update's tensors. So the error
            # is passed on without its own traceback or those of its causes.
            error.__cause__ = None
            error.__context__ = None
            outcome.set_exception(error.with_traceback(None))

    threading.Thread(target=run, daemon=True).start()
    return outcome


def return_freed_memory() -> None:
    """glibc keeps what threads have freed, which after an update is a whole copy of the weights."""
    if hasattr(_LIBC, "malloc_trim"):
        _LIBC.malloc_trim(0)


def keep_thread_heaps_small() -> None:
    """After a large body, glibc would keep 64 MiB atop a thread's heap, where no trim reaches."""
    if hasattr(_LIBC, "mallopt"):
        _LIBC.mallopt(_M_MMAP_THRESHOLD, 4 << 20)
        _LIBC.mallopt(_M_TRIM_THRESHOLD, 8 << 20)


async def return_memory_when_idle() -> None:
    """Otherwise one large request would set a server's size for good."""
    while True:
        used_before = time.process_time()
        await asyncio.sleep(_IDLE_SECONDS)
        if time.process_time() - used_before < _IDLE_SHARE * _IDLE_SECONDS:
            await in_thread(return_freed_memory)
