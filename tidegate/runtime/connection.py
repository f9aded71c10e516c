"""A client's TCP connection, in reach of the application.

ASGI hides three things that a token stream needs: a hang-up the moment it happens (also after stray
bytes have stopped Hypercorn's reads), how much output is unsent, and a write that costs no task
switch. A request's `Connection` has all three.
"""

import asyncio
import contextlib
from collections.abc import Callable
from typing import cast

from starlette.types import Scope


class Connection(asyncio.StreamReaderProtocol):
    """Drops a client that reads too slowly, so that no writer ever has to wait for one.

    A stall is the time during which the transport holds more output than it wants to.
    """

    transport: asyncio.Transport
    closed = False
    # Set by whoever owns the current request; called synchronously, at most once.
    on_close: Callable[[], object] | None = None
    max_unsent_bytes = 4 << 20
    max_stall_seconds = 60.0
    # The writes gathered since `cork`, or None while each write goes straight out.
    corked: list[bytes] | None = None
    _stall_timer: asyncio.TimerHandle | None = None
    _unsent_at_last_check = 0
    _largest_write_in_stall = 0

    def write_chunk(self, data: bytes) -> None:
        """Add to a chunked response whose head has been sent."""
        self.write(b"%x\r\n%b\r\n" % (len(data), data))

    def write(self, data: bytes) -> None:
        """Never blocks, and drops a reader that lags too far."""
        if self.corked is not None:
            self.corked.append(data)
        elif self._stall_timer and self._lags_too_far():
            self.drop()
        elif not self.transport.is_closing():
            self.transport.write(data)
            if self._stall_timer:
                self._largest_write_in_stall = max(self._largest_write_in_stall, len(data))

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
        super().connection_made(transport)

    def eof_received(self) -> bool | None:
        self._mark_closed()
        return super().eof_received()

    def connection_lost(self, exc: Exception | None) -> None:
        self._mark_closed()
        self._end_stall()
        super().connection_lost(exc)

    def pause_writing(self) -> None:
        super().pause_writing()
        self._check_stall()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._end_stall()

    def _lags_too_far(self) -> bool:
        # One event can exceed the limit by itself, however fast its reader is. So the largest
        # write is not held against the reader.
        allowed = self.max_unsent_bytes + self._largest_write_in_stall
        return self.transport.get_write_buffer_size() > allowed

    def _check_stall(self) -> None:
        """Drop the client if its backlog hasn't shrunk since the last check, or check again."""
        unsent = self.transport.get_write_buffer_size()
        if self._stall_timer and unsent >= self._unsent_at_last_check:
            self.drop()
            return
        self._unsent_at_last_check = unsent
        loop = asyncio.get_running_loop()
        self._stall_timer = loop.call_later(self.max_stall_seconds, self._check_stall)

    def _end_stall(self) -> None:
        if self._stall_timer:
            self._stall_timer.cancel()
            self._stall_timer = None
            self._largest_write_in_stall = 0

    def _mark_closed(self) -> None:
        self.closed = True
        callback = self.on_close
        self.on_close = None
        if callback:
            callback()


def connection_of(scope: Scope) -> Connection:
    return cast(Connection, scope["state"]["connection"])
