"""A response of server-sent events."""

import asyncio
from collections import deque
from collections.abc import Callable

from starlette.types import Send

from gateway.api.reply import Reply
from gateway.dispatch.choice import Choice
from tidegate.runtime.server import Connection

_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class EventStream:
    """Writes go straight to the transport, from whichever task has the tokens, and never wait."""

    def __init__(
        self, reply: Reply, connection: Connection, chunked: bool, keepalive: float
    ) -> None:
        self._reply, self._connection, self._keepalive = reply, connection, keepalive
        self._send_now = connection.write_chunk if chunked else connection.write
        self._early: list[bytes] = []  # what came before the response's head had gone
        self._write: Callable[[bytes], None] = self._early.append
        self._loop = asyncio.get_running_loop()
        self._written_at = 0.0
        self._timer: asyncio.TimerHandle | None = None

    def show(self, choices: list[Choice]) -> None:
        if data := b"".join(map(self._reply.event, choices)):
            self._written_at = self._loop.time()
            self._write(data)

    async def open(self, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _HEADERS})
        self._write = self._send_now
        if self._early:
            self._write(b"".join(self._early))
            self._early.clear()
        self._timer = self._loop.call_later(self._keepalive, self._comment_if_silent)

    async def close(self) -> None:
        """Returns once all that was shown has been written."""
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def _comment_if_silent(self) -> None:
        due = self._written_at + self._keepalive - self._loop.time()
        if due <= 0:
            self._write(b": waiting\n\n")
        self._timer = self._loop.call_later(
            due if due > 0 else self._keepalive, self._comment_if_silent
        )


class ThreadedEventStream(EventStream):
    """For a reply that scores a long prompt, whose first events would take seconds of the link's time."""

    def __init__(
        self, reply: Reply, connection: Connection, chunked: bool, keepalive: float
    ) -> None:
        super().__init__(reply, connection, chunked, keepalive)
        self._backlog: deque[Choice] = deque()
        self._rendering: asyncio.Task[None] | None = None

    def show(self, choices: list[Choice]) -> None:
        for choice in choices:
            later = choice.take_snapshot()
            # While the reader lags, a choice's waiting output merges, so that the backlog stays short.
            earlier = next(
                (each for each in reversed(self._backlog) if each.index == later.index), None
            )
            if earlier and earlier.version == later.version:
                later.text[:0] = earlier.text
                self._backlog.remove(earlier)
            self._backlog.append(later)
        if not self._rendering or self._rendering.done():
            if self._rendering:
                self._rendering.result()
            self._rendering = asyncio.create_task(self._render())

    async def close(self) -> None:
        try:
            if self._rendering:
                await self._rendering
        finally:
            await super().close()

    async def _render(self) -> None:
        while self._backlog and not self._connection.closed:
            data = await asyncio.to_thread(self._reply.event, self._backlog.popleft())
            await self._connection.drained()
            if data:
                self._written_at = self._loop.time()
                self._write(data)
