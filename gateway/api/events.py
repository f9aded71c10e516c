"""A response of server-sent events."""

import asyncio

from starlette.types import Send

from gateway.api.reply import Reply
from gateway.dispatch.choice import Choice
from readiness.process.server import Connection

_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class EventStream:
    """Writes go straight to the transport, from whichever task has the tokens, and never wait."""

    def __init__(self, reply: Reply, connection: Connection, chunked: bool, keepalive: float) -> None:
        self._reply, self._keepalive = reply, keepalive
        self._send_now = connection.write_chunk if chunked else connection.write
        self._early: list[bytes] = []  # what came before the response's head had gone
        self._write = self._early.append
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

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def _comment_if_silent(self) -> None:
        due = self._written_at + self._keepalive - self._loop.time()
        if due <= 0:
            self._write(b": waiting\n\n")
        self._timer = self._loop.call_later(due if due > 0 else self._keepalive, self._comment_if_silent)
