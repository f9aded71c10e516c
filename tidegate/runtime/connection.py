"""A server's TCP connections, in reach of the application, with their number and deadlines.

ASGI hides three things that a token stream needs: a hang-up the moment it happens (also after stray
bytes have stopped Hypercorn's reads), how much output is unsent, and a write that costs no task
switch. A request's `Connection` has all three.
"""

import asyncio
import contextlib
import heapq
import resource
import socket
import struct
import sys
import time
from collections.abc import Awaitable, Callable
from typing import cast

from starlette.types import Scope

from tidegate.runtime.inbox import Inbox, Pacer

# If we closed an idle connection just as a load balancer reused it, that request would fail. This
# is longer than load balancers keep one, so they are the side that closes it.
_KEEP_ALIVE_SECONDS = 650
# A connection that has only just been opened or answered is likely to have a request on its way.
_GRACE_SECONDS = 1.0
_CHECKS_PER_DEADLINE = 6
_CHECKS_PER_TURN = 128
_MOST_RESERVED_FILES = 1024
# From Linux's `struct tcp_info`: tcpi_unacked, tcpi_bytes_acked and tcpi_notsent_bytes.
_TCP_INFO = struct.Struct("=24xI92xQ16xI")


class Connection(asyncio.StreamReaderProtocol):
    """Drops a client that reads too slowly, so that no writer ever has to wait for one."""

    transport: asyncio.Transport
    inbox: Inbox
    stall_clock: "_StallClock"
    closed = False
    has_whole_request = False  # the current request's body has arrived
    # Set by whoever owns the current request; called synchronously, at most once.
    on_close: Callable[[], object] | None = None
    # The writes gathered since `cork`, or None while each write goes straight out.
    corked: list[bytes] | None = None
    _backed_up = False  # the transport holds more output than it wants to
    _largest_write_in_backlog = 0

    def __init__(
        self,
        serve: Callable[[asyncio.StreamReader, asyncio.StreamWriter], Awaitable[None]],
        clients: "Clients",
    ) -> None:
        # Input goes to the inbox. The reader is there only because a StreamWriter needs one.
        super().__init__(asyncio.StreamReader(), serve)
        self.clients = clients

    def write_chunk(self, data: bytes) -> None:
        """Add to a chunked response whose head has been sent."""
        self.write(chunk(data))

    def write(self, data: bytes) -> None:
        """Never blocks, and drops a reader that lags too far."""
        if self.corked is not None:
            self.corked.append(data)
        elif self._backed_up and self._lags_too_far():
            self.drop()
        elif not self.transport.is_closing():
            self.transport.write(data)
            if self._backed_up:
                self._largest_write_in_backlog = max(self._largest_write_in_backlog, len(data))

    async def drained(self) -> None:
        with contextlib.suppress(OSError):
            await self._drain_helper()  # type: ignore[attr-defined]

    def cork(self) -> None:
        """Gather writes into one system call, until `uncork` or the end of the response."""
        if self.corked is None:
            self.corked = []

    def uncork(self) -> None:
        pieces = self.corked
        self.corked = None
        if pieces:
            self.write(b"".join(pieces))

    def drop(self) -> None:
        # `on_close` follows on the loop's next turn, so a writer is never called back in mid-write.
        self.transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self.inbox = Inbox(self.transport, self.clients.get_pacer, self.clients.other_pacer)
        self.stall_clock = _StallClock(self.transport)
        self.clients.open.add(self)
        super().connection_made(transport)

    def data_received(self, data: bytes) -> None:
        self.inbox.add(data)

    def eof_received(self) -> bool:
        """A client that has closed only its sending half looks the same as one that has left."""
        self._mark_closed()
        return True  # a reply that is already on its way may still be sent

    def connection_lost(self, exc: Exception | None) -> None:
        self.clients.open.discard(self)
        # Given the cause, asyncio would raise it in writers. Hypercorn expects only a reset there,
        # not the timeout or the routing error by which the kernel reports a vanished peer.
        super().connection_lost(None)
        self._mark_closed()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._backed_up = True

    def resume_writing(self) -> None:
        super().resume_writing()
        self._backed_up = False
        self._largest_write_in_backlog = 0

    def _lags_too_far(self) -> bool:
        # One event can exceed the limit by itself, however fast its reader is. So the largest
        # write is not held against the reader.
        allowed = self.clients.max_unsent_bytes + self._largest_write_in_backlog
        return self.transport.get_write_buffer_size() > allowed

    def _mark_closed(self) -> None:
        self.closed = True
        self.inbox.end()
        callback = self.on_close
        self.on_close = None
        if callback:
            callback()


def chunk(data: bytes) -> bytes:
    return b"%x\r\n%b\r\n" % (len(data), data)


def connection_of(scope: Scope) -> Connection:
    return cast(Connection, scope["state"]["connection"])


class Clients:
    """A server's open connections, and what they share."""

    def __init__(self, max_unsent_bytes: int) -> None:
        self.max_unsent_bytes = max_unsent_bytes
        self.open: set[Connection] = set()  # each is in it for as long as it has a descriptor
        self.crowded = False  # newcomers wait for a descriptor, and no connection is idle
        self.unwanted = False  # another process on this port may serve them better
        self.get_pacer = Pacer()
        self.other_pacer = Pacer()
        files = _raise_open_file_limit()
        # Links, Redis and checkpoints need descriptors too, however many clients there are.
        self._capacity = files - min(files // 4, _MOST_RESERVED_FILES)

    def keeps_alive(self) -> bool:
        """Whether a client may use its connection again after a reply."""
        return not self.crowded and not self.unwanted

    def free_descriptors(self) -> int:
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

    async def enforce_deadlines(self, head_seconds: float, stall_seconds: float) -> None:
        """For a request's head, from its first byte; and for a client to take any waiting output.

        One loop visits every connection, so that no request has to set a timer.
        """

        def enforce(connection: Connection, now: float) -> None:
            inbox = connection.inbox
            allowed = head_seconds if inbox.head_begun else _KEEP_ALIVE_SECONDS
            if connection.stall_clock.read(now) >= stall_seconds:
                connection.drop()
            elif inbox.waiting_since and now - inbox.waiting_since >= allowed:
                connection.transport.close()

        shortest = min(head_seconds, stall_seconds, _KEEP_ALIVE_SECONDS)
        while True:
            await asyncio.sleep(shortest / _CHECKS_PER_DEADLINE)
            for number, connection in enumerate(list(self.open)):
                if number % _CHECKS_PER_TURN == 0:
                    await asyncio.sleep(0)
                if connection in self.open:
                    enforce(connection, time.monotonic())


def _raise_open_file_limit() -> int:
    """Each client takes a descriptor, and the usual soft limit allows only about a thousand."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return limit


class _StallClock:
    """Times how long output has waited while the client has taken none of it.

    The kernel buffers megabytes, which is minutes of a stream, before the transport holds anything
    back. So the kernel is asked what the client has acknowledged.
    """

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        self._acknowledged = 0
        self._buffered = 0
        self._stalled_since: float | None = None

    def read(self, now: float) -> float:
        """Seconds since the first of the readings in a row that found no progress."""
        acknowledged, kernel_has_output = _ask_kernel(self._transport)
        buffered = self._transport.get_write_buffer_size()
        progressed = acknowledged > self._acknowledged or buffered < self._buffered
        self._acknowledged = acknowledged
        self._buffered = buffered
        if not buffered and not kernel_has_output:
            self._stalled_since = None
            return 0
        if progressed or self._stalled_since is None:
            self._stalled_since = now
        return now - self._stalled_since


def _ask_kernel(transport: asyncio.Transport) -> tuple[int, bool]:
    """The bytes acknowledged so far, and whether any wait. Only Linux tells."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError, struct.error):
            connection = transport.get_extra_info("socket")
            info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
            packets_in_flight, acknowledged, unsent = _TCP_INFO.unpack(info)
            return acknowledged, bool(packets_in_flight or unsent)
    return 0, False
