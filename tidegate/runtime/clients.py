"""A server's open connections: how many it has room for, and which have outstayed a deadline."""

import asyncio
import contextlib
import heapq
import resource
import time
from dataclasses import dataclass

from tidegate.runtime.connection import Connection

# If we closed an idle connection just as a load balancer reused it, that request would fail. This
# is longer than load balancers keep one, so they are the side that closes it.
_KEEP_ALIVE_SECONDS = 650
# A connection that has only just been opened or answered is likely to have a request on its way.
_GRACE_SECONDS = 1.0
_CHECKS_PER_DEADLINE = 6
_CHECKS_PER_TURN = 128
_MOST_RESERVED_FILES = 1024


@dataclass(frozen=True, slots=True)
class Deadlines:
    head_seconds: float  # for a request's head, from its first byte
    stall_seconds: float  # for a client to take any of the output that waits for it


class Clients:
    def __init__(self, deadlines: Deadlines) -> None:
        self.open: set[Connection] = set()
        self.crowded = False  # newcomers wait for a descriptor, and no connection is idle
        self.unwanted = False  # another process on this port may serve them better
        self._deadlines = deadlines
        files = _raise_open_file_limit()
        # Links, Redis and checkpoints need descriptors too, however many clients there are.
        self._capacity = files - min(files // 4, _MOST_RESERVED_FILES)

    def keeps_alive(self) -> bool:
        """Whether a client may use its connection again after a reply."""
        return not self.crowded and not self.unwanted

    def room(self) -> int:
        return self._capacity - len(self.open)

    def is_sending(self) -> bool:
        return any(
            not connection.closed and connection.transport.get_write_buffer_size()
            for connection in self.open
        )

    def close_idle(self, most: int) -> int:
        """Close those that have gone longest without a request. Returns how many."""
        latest = time.monotonic() - _GRACE_SECONDS
        idle: dict[Connection, float] = {}
        for connection in self.open:
            since = connection.inbox.waiting_since
            # One that is still sending its last reply would keep its descriptor.
            if since and since <= latest and not connection.transport.get_write_buffer_size():
                idle[connection] = since
        oldest = heapq.nsmallest(most, idle, key=idle.__getitem__)
        for connection in oldest:
            connection.transport.close()
        return len(oldest)

    async def enforce_deadlines(self) -> None:
        """One loop visits every connection, so that no request has to set a timer."""
        deadlines = self._deadlines
        shortest = min(deadlines.head_seconds, deadlines.stall_seconds, _KEEP_ALIVE_SECONDS)
        while True:
            await asyncio.sleep(shortest / _CHECKS_PER_DEADLINE)
            for number, connection in enumerate(list(self.open)):
                if number % _CHECKS_PER_TURN == 0:
                    await asyncio.sleep(0)
                if connection in self.open:
                    self._enforce(connection, time.monotonic())

    def _enforce(self, connection: Connection, now: float) -> None:
        inbox = connection.inbox
        allowed = self._deadlines.head_seconds if inbox.head_begun else _KEEP_ALIVE_SECONDS
        if connection.stall_clock.read(now) >= self._deadlines.stall_seconds:
            connection.drop()
        elif inbox.waiting_since and now - inbox.waiting_since >= allowed:
            connection.transport.close()


def _raise_open_file_limit() -> int:
    """Each client takes a descriptor, and the usual soft limit allows only about a thousand."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return limit
