"""Among processes that share a port, leaves the clients to those that can serve them."""

import asyncio
import fcntl
import os
from collections.abc import Callable

from tidegate.runtime.clients import Clients

_POLL_SECONDS = 0.02


class Siblings:
    """Each process holds a shared lock on one file while it can serve.

    The kernel releases the lock of a process that is killed, so the file is never out of date.
    """

    def __init__(self, lock_file: str, can_serve: Callable[[], bool]) -> None:
        self._file = os.open(lock_file, os.O_RDWR | os.O_CREAT, 0o600)
        self._can_serve = can_serve
        self._holds_lock = False

    def may_accept(self) -> bool:
        """When none can serve, all accept, so that the probes are answered."""
        if self._can_serve():
            self._holds_lock = self._holds_lock or self._try_lock(fcntl.LOCK_SH)
            return True
        self._holds_lock = False
        nobody_serves = self._try_lock(fcntl.LOCK_EX)
        fcntl.flock(self._file, fcntl.LOCK_UN)
        return nobody_serves

    async def follow(self, clients: Clients) -> None:
        """Keep the lock current, and send away the clients that a sibling would serve better."""
        while True:
            if not self.may_accept():
                clients.close_idle(len(clients.open))
            # A client that kept its connection would stay here after a sibling became able.
            clients.unwanted = not self._holds_lock
            await asyncio.sleep(_POLL_SECONDS)

    def _try_lock(self, kind: int) -> bool:
        try:
            fcntl.flock(self._file, kind | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True
