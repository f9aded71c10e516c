"""Serves an ASGI application with Hypercorn's HTTP/1.1 code, on connections of our own."""

import asyncio
import contextlib
import logging
import resource
import socket
from collections.abc import AsyncIterator, Callable
from typing import Any, cast

from hypercorn.app_wrappers import ASGIWrapper
from hypercorn.asyncio.tcp_server import TCPServer
from hypercorn.asyncio.worker_context import WorkerContext
from hypercorn.config import Config
from hypercorn.events import Event, RawData
from starlette.types import ASGIApp

from tidegate.runtime.connection import Connection
from tidegate.runtime.listener import Acceptor

# If we closed an idle connection just as a load balancer reused it, that request would fail. This
# is longer than load balancers keep one, so they are the side that closes it.
_KEEP_ALIVE_SECONDS = 650


@contextlib.asynccontextmanager
async def serving(
    app: ASGIApp, listener: socket.socket, *, max_unsent_bytes: int, max_stall_seconds: float
) -> AsyncIterator[Callable[[], bool]]:
    """Serve `app` inside the block. The caller drains before it leaves; what is still open is cut.

    Gives a function that tells whether any reply is still being sent.
    """
    _raise_open_file_limit()
    config = _hypercorn_config()
    loop = asyncio.get_running_loop()
    wrapped_app = ASGIWrapper(cast(Any, app))
    context = WorkerContext(max_requests=None)
    # The loop holds tasks only weakly, so each connection's task is kept alive here.
    open_connections: dict[Connection, asyncio.Task[Any] | None] = {}

    async def serve_one(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        connection = cast(Connection, writer.transport.get_protocol())
        connection.max_unsent_bytes = max_unsent_bytes
        connection.max_stall_seconds = max_stall_seconds
        open_connections[connection] = asyncio.current_task()
        try:
            await _Http1Server(
                connection,
                app=wrapped_app,
                loop=loop,
                config=config,
                context=context,
                state={"connection": connection},
                reader=reader,
                writer=writer,
            )
        finally:
            del open_connections[connection]

    def is_sending() -> bool:
        return any(
            not connection.closed and connection.transport.get_write_buffer_size()
            for connection in open_connections
        )

    acceptor = Acceptor(listener, lambda: Connection(asyncio.StreamReader(), serve_one))
    try:
        yield is_sending
    finally:
        acceptor.close()
        for connection in list(open_connections):
            connection.transport.close()
        tasks = [task for task in open_connections.values() if task]
        if tasks:
            await asyncio.wait(tasks, timeout=1)


def _raise_open_file_limit() -> None:
    """Each client takes a descriptor, and the usual soft limit allows only about a thousand."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))


def _hypercorn_config() -> Config:
    config = Config()
    config.errorlog = logging.getLogger("hypercorn")
    config.include_server_header = False
    config.include_date_header = False
    config.keep_alive_max_requests = 1 << 62
    return config


class _Http1Server(TCPServer):
    """Hypercorn's handler of one connection, held to HTTP/1.1 and aware of `Connection.cork`."""

    def __init__(self, connection: Connection, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._connection = connection
        self.idle_task = cast(Any, _IdleTimer(connection))

    async def protocol_send(self, event: Event) -> None:
        if isinstance(event, RawData) and self._connection.corked is not None:
            self._connection.corked.append(event.data)
        else:
            # Hypercorn may be about to close the connection or to begin its next request, so
            # whatever has been gathered must go out first.
            self._connection.uncork()
            await super().protocol_send(event)

    async def _read_data(self) -> None:
        # Hypercorn serves cleartext HTTP/2 without back-pressure, and has no setting that turns it
        # off. So the check that would switch protocols is replaced.
        cast(Any, self.protocol.protocol)._check_protocol = _stay_on_http1
        await super()._read_data()


async def _stay_on_http1(request: object) -> None:
    return None


class _IdleTimer:
    """Closes a connection that has been idle for too long.

    Hypercorn's own timer costs a task per request, and keeps the socket of a client that has left.
    """

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._timer: asyncio.TimerHandle | None = None

    async def restart(self, *_: object) -> None:
        await self.stop()
        if not self._connection.closed:
            loop = asyncio.get_running_loop()
            self._timer = loop.call_later(_KEEP_ALIVE_SECONDS, self._connection.transport.close)

    async def stop(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
