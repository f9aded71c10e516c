"""Accepts connections, when they are ours to take, and serves an ASGI application on them."""

import asyncio
import contextlib
import logging
import socket
import time
from collections.abc import AsyncIterator, Callable

from starlette.types import ASGIApp

from tidegate.runtime.connection import Clients, Connection
from tidegate.runtime.http1 import Http1
from tidegate.runtime.listener import BACKLOG, probe_silent_peers
from tidegate.runtime.threads import return_memory_when_idle

log = logging.getLogger("tidegate.http")

_ACCEPTS_PER_TURN = 64
_RETRY_SECONDS = 0.1
_WARNING_SECONDS = 60.0


@contextlib.asynccontextmanager
async def serving(
    app: ASGIApp,
    listener: socket.socket,
    *,
    max_unsent_bytes: int,
    max_stall_seconds: float,
    max_head_seconds: float = 60,
    may_accept: Callable[[], bool] = lambda: True,
) -> AsyncIterator[Clients]:
    """Serve `app` inside the block. The caller drains before it leaves; what is still open is cut.

    While `may_accept` says no, new connections are left to other processes that share `listener`.
    """
    http = Http1(app)
    clients = Clients(max_unsent_bytes)
    probe_silent_peers(listener, max_stall_seconds)
    acceptor = _Acceptor(listener, http, clients, may_accept)
    enforcing = asyncio.create_task(clients.enforce_deadlines(max_head_seconds, max_stall_seconds))
    returning_memory = asyncio.create_task(return_memory_when_idle())
    try:
        yield clients
    finally:
        enforcing.cancel()
        returning_memory.cancel()
        acceptor.close()
        for connection in list(clients.open):
            connection.transport.close()
        if http.tasks:
            await asyncio.wait(http.tasks, timeout=1)


class _Acceptor:
    """Accepts connections in batches. Those that it leaves wait in the kernel's backlog.

    libuv accepts one connection per turn of the event loop. A busy server's turns are long, so it
    would keep a burst of new clients waiting.
    """

    def __init__(
        self, listener: socket.socket, http: Http1, clients: Clients, may_accept: Callable[[], bool]
    ) -> None:
        self._listener = listener
        self._new_connection = lambda: Connection(http.serve, clients)
        self._clients = clients
        self._may_accept = may_accept
        self._loop = asyncio.get_running_loop()
        self._opening: set[asyncio.Task[None]] = set()
        self._next_warning_at = 0.0
        listener.listen(BACKLOG)
        self._resume()

    def close(self) -> None:
        self._loop.remove_reader(self._listener.fileno())
        self._listener.close()

    def _pause(self) -> None:
        """The listener stays readable while clients wait, so watching it would spin."""
        self._loop.remove_reader(self._listener.fileno())
        self._loop.call_later(_RETRY_SECONDS, self._resume)

    def _resume(self) -> None:
        self._clients.crowded = False
        # The listener may have been closed while a retry was pending.
        if self._listener.fileno() >= 0:
            self._loop.add_reader(self._listener.fileno(), self._accept)

    def _accept(self) -> None:
        if not self._may_accept():
            self._pause()
            return
        free = self._clients.free_descriptors() - len(self._opening)
        if free <= 0:
            # A connection that is being opened may be counted twice, so the count must settle.
            if not self._opening:
                self._free_descriptors("the limit on open files is near")
            return
        for _ in range(min(free, _ACCEPTS_PER_TURN)):
            try:
                accepted, _ = self._listener.accept()
            except (BlockingIOError, ConnectionError):
                return
            except OSError as error:  # out of descriptors or memory
                self._free_descriptors(str(error))
                return
            task = self._loop.create_task(self._open(accepted))
            self._opening.add(task)
            task.add_done_callback(self._opening.discard)

    def _free_descriptors(self, cause: str) -> None:
        if time.monotonic() >= self._next_warning_at:
            self._next_warning_at = time.monotonic() + _WARNING_SECONDS
            fields = {"cause": cause, "connections": len(self._clients.open)}
            log.warning("can't accept connections", extra={"fields": fields})
        if not self._clients.close_idle(_ACCEPTS_PER_TURN):
            self._clients.crowded = True
            self._pause()

    async def _open(self, accepted: socket.socket) -> None:
        try:
            accepted.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            await self._loop.connect_accepted_socket(self._new_connection, accepted)
        except OSError:  # its client has already gone
            accepted.close()
