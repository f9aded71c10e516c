"""A bare HTTP/1.1 client for loopback, with one connection for each call.

It shares cores with the servers, so it must cost little. It also tells a cut body from a whole one.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass

import orjson

from loadtest.chaos.history import Json

CONNECTION_ERRORS = (OSError, asyncio.IncompleteReadError)
# The status that `fetch` gives if no whole reply came in time.
NO_REPLY = 0


@dataclass(slots=True)
class Response:
    status: int
    headers: dict[str, str]
    reader: asyncio.StreamReader

    async def pieces(self) -> AsyncIterator[bytes]:
        """The body as it arrives. Raises one of CONNECTION_ERRORS if it is cut short."""
        length = self.headers.get("content-length")
        if "chunked" in self.headers.get("transfer-encoding", ""):
            while True:
                size = int(await self.reader.readuntil(b"\r\n"), 16)
                if size == 0:
                    return
                chunk_and_line_end = await self.reader.readexactly(size + 2)
                yield chunk_and_line_end[:size]
        elif length:
            yield await self.reader.readexactly(int(length))
        else:
            yield await self.reader.read()

    async def body(self) -> bytes:
        return b"".join([piece async for piece in self.pieces()])


@contextlib.asynccontextmanager
async def request(
    port: int, path: str, body: Json | None = None, request_id: str = ""
) -> AsyncIterator[Response]:
    """A POST if there is a body, or else a GET. Leaving the block hangs up."""
    method = "GET" if body is None else "POST"
    content = b"" if body is None else orjson.dumps(body)
    lines = [
        f"{method} {path} HTTP/1.1",
        f"host: 127.0.0.1:{port}",
        f"content-length: {len(content)}",
    ]
    if request_id:
        lines.append(f"x-request-id: {request_id}")
    head = "\r\n".join(lines) + "\r\n\r\n"

    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    try:
        writer.write(head.encode() + content)
        yield await _read_head(reader)
    finally:
        writer.close()


async def _read_head(reader: asyncio.StreamReader) -> Response:
    head = await reader.readuntil(b"\r\n\r\n")
    status_line, *header_lines = head.decode().strip().split("\r\n")
    status = int(status_line.split()[1])
    headers = {}
    for line in header_lines:
        name, _, value = line.partition(":")
        headers[name.lower()] = value.strip()
    return Response(status, headers, reader)


async def fetch(
    port: int, path: str, body: Json | None = None, seconds: float = 1
) -> tuple[int, Json]:
    """A whole reply's status and JSON object. Any other body comes back as an empty object."""
    try:
        async with asyncio.timeout(seconds), request(port, path, body) as response:
            content = await response.body()
    except CONNECTION_ERRORS:  # these include TimeoutError, which is an OSError
        return NO_REPLY, {}
    if not content.startswith(b"{"):
        return response.status, {}
    return response.status, orjson.loads(content)
