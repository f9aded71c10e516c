"""Accepting connections, when there is room for them and they are ours to take."""

import asyncio
import logging
import socket
import time
from collections.abc import Callable

from tidegate.runtime.clients import Clients
from tidegate.runtime.listener import BACKLOG

log = logging.getLogger("tidegate.http")

_ACCEPTS_PER_TURN = 64
_RETRY_SECONDS = 0.1
_WARNING_SECONDS = 60.0


class Acceptor:
    """Accepts connections in batches. Those that it leaves wait in the kernel's backlog.

    libuv accepts one connection per turn of the event loop. A busy server's turns are long, so it
    would keep a burst of new clients waiting.
    """

    def __init__(
        self,
        listener: socket.socket,
        protocol_factory: Callable[[], asyncio.Protocol],
        clients: Clients,
        may_accept: Callable[[], bool],
    ) -> None:
        self._listener = listener
        self._protocol_factory = protocol_factory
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
        room = self._clients.room() - len(self._opening)
        if room <= 0:
            # A connection that is being opened may be counted twice, so the count must settle.
            if not self._opening:
                self._make_room("the limit on open files is near")
            return
        for _ in range(min(room, _ACCEPTS_PER_TURN)):
            try:
                accepted, _ = self._listener.accept()
            except (BlockingIOError, ConnectionError):
                return
            except OSError as error:  # out of descriptors or memory
                self._make_room(str(error))
                return
            task = self._loop.create_task(self._open(accepted))
            self._opening.add(task)
            task.add_done_callback(self._opening.discard)

    def _make_room(self, cause: str) -> None:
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
            await self._loop.connect_accepted_socket(self._protocol_factory, accepted)
        except OSError:  # its client has already gone
            accepted.close()
