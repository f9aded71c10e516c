"""A bare HTTP/1.1 client for loopback, one connection per call.

It costs little next to the servers that it shares cores with, and it tells a cut body from a whole one.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass

import orjson

from loadtest.chaos.history import Json

BROKEN = (OSError, asyncio.IncompleteReadError)


@dataclass(slots=True)
class Response:
    status: int
    headers: dict[str, str]
    reader: asyncio.StreamReader

    async def pieces(self) -> AsyncIterator[bytes]:
        """Raises one of BROKEN if the body is cut short."""
        if "chunked" not in self.headers.get("transfer-encoding", ""):
            length = self.headers.get("content-length")
            yield await (self.reader.readexactly(int(length)) if length else self.reader.read())
            return
        while size := int(await self.reader.readuntil(b"\r\n"), 16):
            yield (await self.reader.readexactly(size + 2))[:-2]

    async def body(self) -> bytes:
        return b"".join([piece async for piece in self.pieces()])


@contextlib.asynccontextmanager
async def request(
    port: int, path: str, body: Json | None = None, id: str = ""
) -> AsyncIterator[Response]:
    """A POST if there is a body. Leaving the block hangs up."""
    content = b"" if body is None else orjson.dumps(body)
    head = [
        f"{'GET' if body is None else 'POST'} {path} HTTP/1.1",
        f"host: 127.0.0.1:{port}",
        f"content-length: {len(content)}",
        *([f"x-request-id: {id}"] if id else []),
    ]
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    try:
        writer.write("\r\n".join([*head, "", ""]).encode() + content)
        first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
        headers = {
            name.lower(): value.strip()
            for name, _, value in (line.partition(":") for line in lines)
        }
        yield Response(int(first.split()[1]), headers, reader)
    finally:
        writer.close()


async def fetch(
    port: int, path: str, body: Json | None = None, seconds: float = 1
) -> tuple[int, Json]:
    """The status is 0 if no whole reply came in time."""
    try:
        async with asyncio.timeout(seconds), request(port, path, body) as response:
            content = await response.body()
    except BROKEN:  # TimeoutError is an OSError
        return 0, {}
    return response.status, orjson.loads(content) if content.startswith(b"{") else {}
