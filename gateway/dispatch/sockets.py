"""A link's connections, and the sockets under them. Every first token passes through these.

httpx's client and pool would add half to its cost, so links use httpcore's connection class, which
lies beneath them. httpcore's own sockets enter a cancel scope for each read and write, and make two
more system calls for each read, so those are replaced too.
"""

import asyncio
import contextlib
import ssl
from collections.abc import Callable, Iterable
from socket import SOCK_STREAM
from typing import cast

import httpcore
import httpx

from tidegate.runtime.wakeup import Signal

CONNECTION_ERRORS = (httpcore.NetworkError, httpcore.RemoteProtocolError)
_MAX_UNREAD_BYTES = 64 << 10
_SECONDS_PER_ADDRESS = 0.5


class Socket(asyncio.Protocol, httpcore.AsyncNetworkStream):
    """Reads and writes have no timeouts, since each end of a link watches for silence."""

    _transport: asyncio.Transport

    def __init__(self, on_input: Callable[[], None]) -> None:
        self._on_input = on_input
        self._unread = bytearray()
        self._closed = False
        self._backed_up = False
        self._changed = Signal()

    # For httpcore

    async def read(self, max_bytes: int, timeout: float | None = None) -> bytes:
        if self._unread:
            await asyncio.sleep(0)  # a backlog must leave turns of the loop for others
        while not self._unread and not self._closed:
            await self._changed.wait()
        was_full = len(self._unread) > _MAX_UNREAD_BYTES
        data = bytes(self._unread[:max_bytes])
        del self._unread[:max_bytes]
        if was_full and len(self._unread) <= _MAX_UNREAD_BYTES and not self._transport.is_closing():
            self._transport.resume_reading()
        return data

    async def write(self, buffer: bytes, timeout: float | None = None) -> None:
        if self._transport.is_closing():
            raise httpcore.WriteError("the connection is closed")
        self._transport.write(buffer)
        while self._backed_up and not self._closed:
            await self._changed.wait()

    async def aclose(self) -> None:
        self._transport.abort()

    async def start_tls(
        self,
        ssl_context: ssl.SSLContext,
        server_hostname: str | None = None,
        timeout: float | None = None,
    ) -> "Socket":
        try:
            secured = await asyncio.get_running_loop().start_tls(
                self._transport,
                self,
                ssl_context,
                server_hostname=server_hostname,
                ssl_handshake_timeout=timeout,
            )
        except OSError as error:
            raise httpcore.ConnectError(str(error)) from error
        self._transport = cast(asyncio.Transport, secured)
        return self

    def get_extra_info(self, info: str) -> None:
        """httpcore asks only in order to choose HTTP/2, or to keep a pool."""

    # From the transport

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self._unread += data
        if len(self._unread) > _MAX_UNREAD_BYTES:
            self._transport.pause_reading()
        self._changed.notify()
        self._on_input()

    def connection_lost(self, exc: Exception | None) -> None:
        self._closed = True
        self._changed.notify()
        self._on_input()

    def pause_writing(self) -> None:
        self._backed_up = True

    def resume_writing(self) -> None:
        self._backed_up = False
        self._changed.notify()


class Sockets(httpcore.AsyncNetworkBackend):
    def __init__(self, on_input: Callable[[], None]) -> None:
        """`on_input` is called whenever a peer has sent something or closed, read or not."""
        self._on_input = on_input

    async def connect_tcp(
        self,
        host: str,
        port: int,
        timeout: float | None = None,
        local_address: str | None = None,
        socket_options: Iterable[httpcore.SOCKET_OPTION] | None = None,
    ) -> Socket:
        try:
            async with asyncio.timeout(timeout):
                return await self._connect_to_any(host, port)
        except OSError as error:
            raise httpcore.ConnectError(str(error) or "timed out") from error

    async def _connect_to_any(self, host: str, port: int) -> Socket:
        """A name may have an address that never answers, such as one in IPv6 behind a firewall."""
        found = await asyncio.get_running_loop().getaddrinfo(host, port, type=SOCK_STREAM)
        *earlier, last = [str(address[0]) for *_, address in found]
        for address in earlier:
            with contextlib.suppress(OSError):
                async with asyncio.timeout(_SECONDS_PER_ADDRESS):
                    return await self._connect(address, port)
        return await self._connect(last, port)

    async def _connect(self, address: str, port: int) -> Socket:
        loop = asyncio.get_running_loop()
        _, socket = await loop.create_connection(lambda: Socket(self._on_input), address, port)
        return socket


class LinkBroken(Exception):
    pass


class WorkerRoute:
    """One of a worker's routes, as httpcore calls it."""

    def __init__(self, url: str, headers: dict[str, str], tls: ssl.SSLContext) -> None:
        parsed = httpx.URL(url)
        self.url = httpcore.URL(
            scheme=parsed.raw_scheme, host=parsed.raw_host, port=parsed.port, target=parsed.raw_path
        )
        self.headers = httpx.Headers({"host": parsed.netloc.decode(), **headers}).raw
        self._tls = tls

    def new_connection(
        self, on_input: Callable[[], None] = lambda: None
    ) -> httpcore.AsyncHTTPConnection:
        """It connects on its first request. For `on_input`, see `Sockets`."""
        sockets = Sockets(on_input)
        return httpcore.AsyncHTTPConnection(self.url.origin, self._tls, network_backend=sockets)
