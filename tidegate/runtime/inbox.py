"""What a client has sent and the HTTP parser has yet to take, and when the parser may begin."""

import asyncio
import time
from collections import deque
from collections.abc import Callable

_MAX_BYTES = 4 << 20
# The parser copies what it takes several times. Larger copies leave the cache and need new pages.
_TAKEN_BYTES = 256 << 10
# Requests that start together share one call to their worker, so ordinary load gets large batches.
_STARTS_PER_TURN = 64
# A burst fills every turn for seconds, and a token needs several turns to get through.
_STARTS_PER_TURN_IN_BURST = 16
_WAITING_IN_BURST = 256


class Pacer:
    """Lets only so many requests start in each turn, and has the others wait in order.

    Thousands that started in one turn would hold up every token and heartbeat for seconds.
    """

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._waiting: deque[Callable[[], None]] = deque()
        # Renewed only when it has run out, so that most requests schedule nothing.
        self._allowance = _STARTS_PER_TURN

    def start(self, begin: Callable[[], None]) -> None:
        """Call `begin`, now or in a later turn."""
        if not self._allowance:
            self._waiting.append(begin)
            return
        self._allowance -= 1
        if not self._allowance:
            self._loop.call_soon(self._renew)
        begin()

    def _renew(self) -> None:
        in_burst = len(self._waiting) >= _WAITING_IN_BURST
        self._allowance = _STARTS_PER_TURN_IN_BURST if in_burst else _STARTS_PER_TURN
        while self._waiting and self._allowance:
            self.start(self._waiting.popleft())


class Inbox:
    """It also knows whether the server is waiting for the client's next request."""

    def __init__(self, transport: asyncio.Transport, gets: Pacer, others: Pacer) -> None:
        """Probes are GETs. With a pacer of their own, they don't wait behind a burst of work."""
        # When the wait for a request began, or for the rest of its head. None during a request.
        self.waiting_since: float | None = time.monotonic()
        self.head_begun = False
        self._transport = transport
        self._gets = gets
        self._others = others
        self._pieces: deque[bytes] = deque()
        self._size = 0
        self._ended = False
        self._held_by_pacer = False
        self._behind_reply = False
        self._changed = asyncio.Event()

    # From the transport

    def add(self, data: bytes) -> None:
        if self._ended:
            return
        self._pieces.append(data)
        self._size += len(data)
        if self._size > _MAX_BYTES:
            self._overflow()
        if self.waiting_since is not None and not self.head_begun:
            self.waiting_since = None
            self._held_by_pacer = True
            pacer = self._gets if data.startswith(b"GET ") else self._others
            pacer.start(self._begin_head)
        elif not self._held_by_pacer:
            self._changed.set()

    def end(self) -> None:
        self._ended = True
        if not self._held_by_pacer:
            self._changed.set()

    # From the parser

    async def take(self) -> bytes:
        """What has arrived, or its start if that is much. Nothing once the input has ended."""
        while self._held_by_pacer or not (self._pieces or self._ended):
            self._changed.clear()
            await self._changed.wait()
        was_full = self._size > _MAX_BYTES
        data = self._take_some() if self._pieces else b""
        self._size -= len(data)
        if was_full and self._size <= _MAX_BYTES:
            self._resume_reading()
        return data

    def expect_request(self, *, head_begun: bool) -> None:
        self.waiting_since = time.monotonic()
        self.head_begun = head_begun
        self._behind_reply = False

    def head_arrived(self) -> None:
        self.waiting_since = None

    def wait_behind_reply(self) -> None:
        """The client has pipelined a request, and nothing is taken until this reply has ended."""
        self._behind_reply = True
        if self._size > _MAX_BYTES:
            self._resume_reading()
            self._overflow()

    def _take_some(self) -> bytes:
        taken = [self._pieces.popleft()]
        size = len(taken[0])
        while self._pieces and size + len(self._pieces[0]) <= _TAKEN_BYTES:
            taken.append(self._pieces.popleft())
            size += len(taken[-1])
        return b"".join(taken)

    def _begin_head(self) -> None:
        self._held_by_pacer = False
        self.expect_request(head_begun=True)
        self._changed.set()

    def _overflow(self) -> None:
        if not self._behind_reply:
            self._transport.pause_reading()
            return
        # A hang-up arrives only after all that the client sent before it, so reading must go on.
        # The pipelined input is discarded, and the connection closes after the reply.
        self._pieces.clear()
        self._size = 0
        self.end()

    def _resume_reading(self) -> None:
        if not self._transport.is_closing():
            self._transport.resume_reading()
