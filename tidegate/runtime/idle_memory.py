"""Gives an idle server's freed memory back, or one large request would set its size for good."""

import asyncio
import ctypes
import time

from tidegate.runtime.threads import in_thread, return_freed_memory

_INTERVAL_SECONDS = 2
# Of one core. A busier process would soon have to ask for the same pages again.
_IDLE_SHARE = 0.25
# Options of glibc's mallopt.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3


def keep_thread_heaps_small() -> None:
    """After a large body, glibc would keep 64 MiB atop a thread's heap, where no trim reaches."""
    libc = ctypes.CDLL(None)
    if hasattr(libc, "mallopt"):
        libc.mallopt(_M_MMAP_THRESHOLD, 4 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 8 << 20)


async def return_memory_when_idle() -> None:
    while True:
        used_before = time.process_time()
        await asyncio.sleep(_INTERVAL_SECONDS)
        if time.process_time() - used_before < _IDLE_SHARE * _INTERVAL_SECONDS:
            await in_thread(return_freed_memory)
