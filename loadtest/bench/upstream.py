"""A bare SSE server for a router to relay. In each step it writes one event to every stream.

python -m loadtest.bench.upstream PORT STEP_MS
"""

import asyncio
import sys
import time
from typing import cast

import orjson
import uvloop

_EVENT = (
    b'data: {"id":"cmpl-00000000000000000000000000000000","object":"text_completion",'
    b'"created":1700000000,"model":"bench","system_fingerprint":"default",'
    b'"choices":[{"index":0,"text":" tide","logprobs":null,"finish_reason":null}]}\n\n'
)
_STREAM_HEAD = (
    b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
)
_TOKEN_CHUNK = b"%x\r\n%b\r\n" % (len(_EVENT), _EVENT)
_STREAM_END = b"e\r\ndata: [DONE]\n\n\r\n0\r\n\r\n"
_EMPTY_REPLY = b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ncontent-length: 2\r\n\r\n{}"


class Upstream(asyncio.Protocol):
    """One connection. A completion joins `tokens_left`, and any other request gets `{}`."""

    def __init__(self, tokens_left: dict[asyncio.Transport, int], busy: asyncio.Event) -> None:
        self._tokens_left = tokens_left
        self._busy = busy
        self._buffer = b""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self._tokens_left.pop(self._transport, None)

    def data_received(self, data: bytes) -> None:
        self._buffer += data
        head, blank_line, body = self._buffer.partition(b"\r\n\r\n")
        if not blank_line or len(body) < _content_length(head):
            return
        self._buffer = b""
        if head.startswith(b"POST /v1/completions"):
            self._transport.write(_STREAM_HEAD)
            self._tokens_left[self._transport] = orjson.loads(body)["max_tokens"]
            self._busy.set()
        else:
            self._transport.write(_EMPTY_REPLY)


def _content_length(head: bytes) -> int:
    _, _, after_name = head.lower().partition(b"content-length:")
    value, _, _ = after_name.partition(b"\r")
    return int(value or 0)


async def serve(port: int, step_seconds: float) -> None:
    tokens_left: dict[asyncio.Transport, int] = {}
    busy = asyncio.Event()
    loop = asyncio.get_running_loop()
    await loop.create_server(lambda: Upstream(tokens_left, busy), "127.0.0.1", port, backlog=8192)
    while True:
        await busy.wait()
        step_ends = time.monotonic() + step_seconds
        for transport, left in list(tokens_left.items()):
            if left > 1:
                transport.write(_TOKEN_CHUNK)
                tokens_left[transport] = left - 1
            else:
                transport.write(_TOKEN_CHUNK + _STREAM_END)
                del tokens_left[transport]
        if not tokens_left:
            busy.clear()
        await asyncio.sleep(max(0, step_ends - time.monotonic()))


if __name__ == "__main__":
    uvloop.run(serve(port=int(sys.argv[1]), step_seconds=float(sys.argv[2]) / 1000))
