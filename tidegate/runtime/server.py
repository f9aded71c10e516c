"""Hypercorn's HTTP/1.1 connections, with each one's transport in reach of the application.

ASGI hides three things that a token stream needs: a hang-up the moment it happens (also after stray
bytes have stopped Hypercorn's reads), how much output is unsent, and a write that costs no task switch.
`scope["state"]["connection"]` has all three.
"""

import asyncio
import contextlib
import logging
import os
import resource
import socket
from collections.abc import AsyncIterator, Callable
from typing import Any, cast

from hypercorn.app_wrappers import ASGIWrapper
from hypercorn.asyncio.tcp_server import TCPServer
from hypercorn.asyncio.worker_context import WorkerContext
from hypercorn.config import Config
from hypercorn.events import Event, RawData
from starlette.types import ASGIApp, Scope

from tidegate.runtime.lifetime import Fatal

log = logging.getLogger("tidegate.http")

_BACKLOG = 8192
_ACCEPTS_PER_TURN = 64
# Longer than load balancers keep an idle connection, so that they close it and not we.
_KEEP_ALIVE_SECONDS = 650


class Connection(asyncio.StreamReaderProtocol):
    transport: asyncio.Transport
    closed = False
    # Set by whoever owns the current request; called synchronously, at most once.
    on_close: Callable[[], object] | None = None
    max_unsent_bytes = 4 << 20
    max_stall_seconds = 60.0
    corked: list[bytes] | None = None
    _stall: asyncio.TimerHandle | None = None
    _unsent = _largest = 0

    def write_chunk(self, data: bytes) -> None:
        """Add to a chunked response whose head has been sent."""
        self.write(b"%x\r\n%b\r\n" % (len(data), data))

    def write(self, data: bytes) -> None:
        """Never blocks, and drops a reader that lags too far."""
        if self.corked is not None:
            self.corked.append(data)
        elif (
            self._stall
            and self.transport.get_write_buffer_size() > self.max_unsent_bytes + self._largest
        ):
            self.drop()
        elif not self.transport.is_closing():
            self.transport.write(data)
            # One event may exceed the limit by itself, which says nothing of its reader.
            if self._stall:
                self._largest = max(self._largest, len(data))

    async def drained(self) -> None:
        with contextlib.suppress(OSError):
            await self._drain_helper()  # type: ignore[attr-defined]

    def cork(self) -> None:
        """Gather writes into one system call, until `uncork` or the end of the response."""
        if self.corked is None:
            self.corked = []

    def uncork(self) -> None:
        pieces, self.corked = self.corked, None
        if pieces:
            self.write(b"".join(pieces))

    def drop(self) -> None:
        # `on_close` follows on the loop's next turn, so a writer is never called back in mid-write.
        self.transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        super().connection_made(transport)

    def eof_received(self) -> bool | None:
        self._close()
        return super().eof_received()

    def connection_lost(self, exc: Exception | None) -> None:
        self._close()
        self._end_stall()
        super().connection_lost(exc)

    def pause_writing(self) -> None:
        super().pause_writing()
        self._watch_stall()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._end_stall()

    def _watch_stall(self) -> None:
        unsent = self.transport.get_write_buffer_size()
        if self._stall and unsent >= self._unsent:
            self.drop()
        else:
            self._unsent = unsent
            self._stall = asyncio.get_running_loop().call_later(
                self.max_stall_seconds, self._watch_stall
            )

    def _end_stall(self) -> None:
        if self._stall:
            self._stall.cancel()
            self._stall, self._largest = None, 0

    def _close(self) -> None:
        self.closed = True
        callback, self.on_close = self.on_close, None
        if callback:
            callback()


def connection_of(scope: Scope) -> Connection:
    return cast(Connection, scope["state"]["connection"])


class _IdleTimer:
    """Hypercorn's own costs a task per request, and keeps the socket of a peer that has left."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._timer: asyncio.TimerHandle | None = None

    async def restart(self, *_: object) -> None:
        await self.stop()
        if not self._connection.closed:
            self._timer = asyncio.get_running_loop().call_later(
                _KEEP_ALIVE_SECONDS, self._connection.transport.close
            )

    async def stop(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None


class _Http1Server(TCPServer):
    def __init__(self, connection: Connection, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._connection = connection
        self.idle_task = cast(Any, _IdleTimer(connection))

    async def protocol_send(self, event: Event) -> None:
        if isinstance(event, RawData) and self._connection.corked is not None:
            self._connection.corked.append(event.data)
        else:
            self._connection.uncork()  # before Hypercorn closes the connection or begins its next request
            await super().protocol_send(event)

    async def _read_data(self) -> None:
        # Hypercorn has no setting against cleartext HTTP/2, which it serves without back-pressure.
        cast(Any, self.protocol.protocol)._check_protocol = _stay_on_http1
        await super()._read_data()


async def _stay_on_http1(request: object) -> None:
    return None


class _Acceptor:
    """libuv accepts one connection per turn of the loop, so a busy server would keep newcomers waiting."""

    def __init__(self, listener: socket.socket, protocol: Callable[[], Connection]) -> None:
        self._listener, self._protocol = listener, protocol
        self._loop = asyncio.get_running_loop()
        self._opening: set[asyncio.Task[None]] = set()
        listener.setblocking(False)
        listener.listen(_BACKLOG)
        self._resume()

    def close(self) -> None:
        self._loop.remove_reader(self._listener.fileno())
        self._listener.close()

    def _resume(self) -> None:
        if self._listener.fileno() >= 0:
            self._loop.add_reader(self._listener.fileno(), self._accept)

    def _accept(self) -> None:
        for _ in range(_ACCEPTS_PER_TURN):
            try:
                accepted, _ = self._listener.accept()
            except (BlockingIOError, ConnectionError):
                return
            except OSError as error:  # out of descriptors or memory; the backlog keeps the callers
                log.warning("can't accept connections", extra={"fields": {"cause": str(error)}})
                self._loop.remove_reader(self._listener.fileno())
                self._loop.call_later(1, self._resume)
                return
            task = self._loop.create_task(self._open(accepted))
            self._opening.add(task)
            task.add_done_callback(self._opening.discard)

    async def _open(self, accepted: socket.socket) -> None:
        try:
            accepted.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            await self._loop.connect_accepted_socket(self._protocol, accepted)
        except OSError:  # its client has already gone
            accepted.close()


def listen(host: str, port: int, inherited: int | None = None) -> socket.socket:
    if inherited:
        os.set_inheritable(inherited, False)
        return socket.socket(fileno=inherited)
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        both = host == "::" and socket.has_dualstack_ipv6()
        return socket.create_server(
            (host, port), family=family, backlog=_BACKLOG, dualstack_ipv6=both
        )
    except OSError as error:
        cause = (error.strerror or str(error)).partition(" (while")[0]
        raise Fatal(
            f"can't listen on {host}:{port}: {cause}; choose another with --port"
        ) from error


def url_of(host: str, port: int) -> str:
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


@contextlib.asynccontextmanager
async def serving(
    app: ASGIApp, listener: socket.socket, *, max_unsent_bytes: int, max_stall_seconds: float
) -> AsyncIterator[Callable[[], bool]]:
    """Serve `app` inside the block. The caller drains before it leaves; what is still open is cut.

    Gives a function that tells whether any reply is still being sent.
    """
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    config = Config()
    config.errorlog = logging.getLogger("hypercorn")
    config.include_server_header = False
    config.include_date_header = False
    config.keep_alive_max_requests = 1 << 62
    loop = asyncio.get_running_loop()
    wrapped, context = ASGIWrapper(cast(Any, app)), cast(Any, WorkerContext(None))
    open_connections: dict[Connection, asyncio.Task[Any] | None] = {}

    async def serve_one(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        connection = cast(Connection, writer.transport.get_protocol())
        connection.max_unsent_bytes, connection.max_stall_seconds = (
            max_unsent_bytes,
            max_stall_seconds,
        )
        open_connections[connection] = asyncio.current_task()  # the loop holds tasks only weakly
        try:
            await _Http1Server(
                connection,
                wrapped,
                loop,
                config,
                context,
                {"connection": connection},
                reader,
                writer,
            )
        finally:
            del open_connections[connection]

    acceptor = _Acceptor(listener, lambda: Connection(asyncio.StreamReader(), serve_one))
    try:
        yield lambda: any(
            not each.closed and each.transport.get_write_buffer_size() for each in open_connections
        )
    finally:
        acceptor.close()
        for connection in list(open_connections):
            connection.transport.close()
        if tasks := [task for task in open_connections.values() if task]:
            await asyncio.wait(tasks, timeout=1)
