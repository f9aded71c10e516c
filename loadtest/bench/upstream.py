"""A bare SSE server for a router to relay: one event per stream per step. Takes a port and a step in ms."""

import asyncio
import sys
import time
from typing import cast

import orjson
import uvloop

_EVENT = (
    b'data: {"id":"cmpl-00000000000000000000000000000000","object":"text_completion","created":1700000000,'
    b'"model":"bench","system_fingerprint":"default",'
    b'"choices":[{"index":0,"text":" tide","logprobs":null,"finish_reason":null}]}\n\n'
)
_CHUNK = b"%x\r\n%b\r\n" % (len(_EVENT), _EVENT)
_HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
_LAST = b"e\r\ndata: [DONE]\n\n\r\n0\r\n\r\n"


class Upstream(asyncio.Protocol):
    def __init__(self, streams: dict[asyncio.Transport, int], busy: asyncio.Event) -> None:
        self._streams, self._busy, self._buffer = streams, busy, b""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self._streams.pop(self._transport, None)

    def data_received(self, data: bytes) -> None:
        self._buffer += data
        head, whole, body = self._buffer.partition(b"\r\n\r\n")
        length = (
            int(head.lower().partition(b"content-length:")[2].partition(b"\r")[0] or 0)
            if whole
            else 0
        )
        if not whole or len(body) < length:
            return
        self._buffer = b""
        if head.startswith(b"POST /v1/completions"):
            self._transport.write(_HEAD)
            self._streams[self._transport] = orjson.loads(body)["max_tokens"]
            self._busy.set()
        else:
            self._transport.write(
                b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ncontent-length: 2\r\n\r\n{}"
            )


async def serve(port: int, step: float) -> None:
    streams: dict[asyncio.Transport, int] = {}
    busy = asyncio.Event()
    await asyncio.get_running_loop().create_server(
        lambda: Upstream(streams, busy), "127.0.0.1", port, backlog=8192
    )
    while await busy.wait():
        began = time.monotonic()
        for transport, left in list(streams.items()):
            transport.write(_CHUNK if left > 1 else _CHUNK + _LAST)
            streams[transport] = left - 1
            if left == 1:
                del streams[transport]
        if not streams:
            busy.clear()
        await asyncio.sleep(max(0, began + step - time.monotonic()))


if __name__ == "__main__":
    uvloop.run(serve(int(sys.argv[1]), float(sys.argv[2]) / 1000))
