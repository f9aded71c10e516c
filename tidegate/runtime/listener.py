"""The listening socket: opening it, and accepting connections from it."""

import asyncio
import logging
import os
import socket
from collections.abc import Callable

from tidegate.runtime.lifetime import Fatal

log = logging.getLogger("tidegate.http")

_BACKLOG = 8192
_ACCEPTS_PER_TURN = 64
_RETRY_SECONDS = 1


def listen(host: str, port: int, inherited: int | None = None) -> socket.socket:
    """`inherited` is the descriptor of a socket that a supervisor has already bound."""
    if inherited:
        os.set_inheritable(inherited, False)
        return socket.socket(fileno=inherited)
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        dual_stack = host == "::" and socket.has_dualstack_ipv6()
        return socket.create_server(
            (host, port), family=family, backlog=_BACKLOG, dualstack_ipv6=dual_stack
        )
    except OSError as error:
        # Python appends "(while attempting to bind on ...)", which would repeat the address.
        cause = (error.strerror or str(error)).partition(" (while")[0]
        message = f"can't listen on {host}:{port}: {cause}; choose another with --port"
        raise Fatal(message) from error


def url_of(host: str, port: int) -> str:
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


class Acceptor:
    """Accepts connections in batches.

    libuv accepts one connection per turn of the event loop. A busy server's turns are long, so it
    would keep a burst of new clients waiting.
    """

    def __init__(
        self, listener: socket.socket, protocol_factory: Callable[[], asyncio.Protocol]
    ) -> None:
        self._listener = listener
        self._protocol_factory = protocol_factory
        self._loop = asyncio.get_running_loop()
        self._opening: set[asyncio.Task[None]] = set()
        listener.setblocking(False)
        listener.listen(_BACKLOG)
        self._resume()

    def close(self) -> None:
        self._loop.remove_reader(self._listener.fileno())
        self._listener.close()

    def _resume(self) -> None:
        # The listener may have been closed while a retry was pending.
        if self._listener.fileno() >= 0:
            self._loop.add_reader(self._listener.fileno(), self._accept)

    def _accept(self) -> None:
        for _ in range(_ACCEPTS_PER_TURN):
            try:
                accepted, _ = self._listener.accept()
            except (BlockingIOError, ConnectionError):
                return
            except OSError as error:
                # The process is out of descriptors or memory, and trying again at once would spin.
                # Meanwhile the clients wait in the kernel's backlog.
                log.warning("can't accept connections", extra={"fields": {"cause": str(error)}})
                self._loop.remove_reader(self._listener.fileno())
                self._loop.call_later(_RETRY_SECONDS, self._resume)
                return
            task = self._loop.create_task(self._open(accepted))
            self._opening.add(task)
            task.add_done_callback(self._opening.discard)

    async def _open(self, accepted: socket.socket) -> None:
        try:
            accepted.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            await self._loop.connect_accepted_socket(self._protocol_factory, accepted)
        except OSError:  # its client has already gone
            accepted.close()
