"""A streaming client that does next to nothing per event, so that it is never what is measured."""

import asyncio
import time
from typing import cast

import orjson

_END = b"0\r\n\r\n"


class Client(asyncio.Protocol):
    """One kept-alive connection, with one streamed request at a time."""

    def __init__(self) -> None:
        self.arrivals: list[
            float
        ] = []  # of reads that held an event; only the first, unless `timing`
        self.timing = False
        self._head = self._tail = b""

    @classmethod
    async def connect(cls, port: int) -> "Client":
        return (await asyncio.get_running_loop().create_connection(cls, "127.0.0.1", port))[1]

    def send(self, body: object, path: str = "/v1/completions") -> "asyncio.Future[None]":
        """The future is done when the stream has ended well."""
        content = orjson.dumps(body)
        head = f"POST {path} HTTP/1.1\r\nhost: bench\r\ncontent-type: application/json\r\n"
        head += f"content-length: {len(content)}\r\n\r\n"
        self.arrivals, self._head, self._tail = [], b"", b""
        self.ended: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.sent_at = time.perf_counter()
        self._transport.write(head.encode() + content)
        return self.ended

    def close(self) -> None:
        self.ended.cancel()
        self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        if (self.timing or not self.arrivals) and b"data: {" in data:
            self.arrivals.append(time.perf_counter())
        self._head = self._head or data[:400]
        self._tail = (self._tail + data[-400:])[-400:]
        if self.ended.done():
            return
        if not self._head.startswith(b"HTTP/1.1 200"):
            self.ended.set_exception(RuntimeError(f"refused: {self._head!r}"))
        elif self._tail.endswith(_END):
            if b"[DONE]" in self._tail and b'{"error"' not in self._tail:
                self.ended.set_result(None)
            else:
                self.ended.set_exception(RuntimeError(f"ended badly: {self._tail!r}"))

    def connection_lost(self, exc: Exception | None) -> None:
        if not self.ended.done():
            self.ended.set_exception(RuntimeError("the connection was cut"))


def completion(tokens: int, prompt: object = "Why are there tides?") -> dict[str, object]:
    return {
        "model": "bench",
        "prompt": prompt,
        "max_tokens": tokens,
        "temperature": 0,
        "ignore_eos": True,
        "stream": True,
    }
