"""A streaming client that does next to nothing per event, so that it is never what is measured."""

import asyncio
import random
import time
from itertools import pairwise
from typing import cast

import orjson

_LAST_CHUNK = b"0\r\n\r\n"
# Of a reply, only this many bytes at either end are kept. They show whether it went well.
_KEPT_BYTES = 400


class Client(asyncio.Protocol):
    """One kept-alive connection, with one streamed request at a time."""

    def __init__(self) -> None:
        # When each read that held an event came. Unless `time_every_event` is set, only the first.
        self.arrivals: list[float] = []
        self.time_every_event = False
        self._head = b""
        self._tail = b""

    @classmethod
    async def connect(cls, port: int) -> "Client":
        _, client = await asyncio.get_running_loop().create_connection(cls, "127.0.0.1", port)
        return client

    def send(
        self, body: object, path: str = "/v1/completions", ending: bytes = b"[DONE]"
    ) -> "asyncio.Future[None]":
        """The future is done when the stream has ended, and raises unless `ending` ends it."""
        self._ending = ending
        content = orjson.dumps(body)
        head = (
            f"POST {path} HTTP/1.1\r\n"
            "host: bench\r\n"
            "content-type: application/json\r\n"
            f"content-length: {len(content)}\r\n\r\n"
        )
        self.arrivals = []
        self._head = b""
        self._tail = b""
        self.ended: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._sent_at = time.perf_counter()
        self._transport.write(head.encode() + content)
        return self.ended

    def seconds_to_first_token(self) -> float:
        return self.arrivals[0] - self._sent_at

    def seconds_between_tokens(self) -> list[float]:
        return [later - earlier for earlier, later in pairwise(self.arrivals)]

    def close(self) -> None:
        self.ended.cancel()
        self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        wants_time = self.time_every_event or not self.arrivals
        if wants_time and b"data: {" in data:
            self.arrivals.append(time.perf_counter())
        if not self._head:
            self._head = data[:_KEPT_BYTES]
        self._tail = (self._tail + data[-_KEPT_BYTES:])[-_KEPT_BYTES:]
        if self.ended.done():
            return
        if not self._head.startswith(b"HTTP/1.1 200"):
            self.ended.set_exception(RuntimeError(f"refused: {self._head!r}"))
        elif self._tail.endswith(_LAST_CHUNK):
            if self._ending in self._tail and b'{"error"' not in self._tail:
                self.ended.set_result(None)
            else:
                self.ended.set_exception(RuntimeError(f"ended badly: {self._tail!r}"))

    def connection_lost(self, exc: Exception | None) -> None:
        if not self.ended.done():
            self.ended.set_exception(RuntimeError("the connection was cut"))


def completion(tokens: int, prompt: object = "Why are there tides?") -> dict[str, object]:
    """The body of a request that streams exactly this many tokens."""
    return {
        "model": "bench",
        "prompt": prompt,
        "max_tokens": tokens,
        "temperature": 0,
        "ignore_eos": True,
        "stream": True,
    }


def fresh_prompt(length: int) -> list[int]:
    """Random tokens, which no prefix cache has."""
    return random.choices(range(1000, 30_000), k=length)
