"""Among processes that share a port, leaves the clients to those that can serve the most fleets.

Each locks one byte of a file, and the more it can serve, the further in that lies. The kernel
releases the lock of a process that is killed, so the file is never out of date.
"""

import asyncio
import fcntl
import os
from collections.abc import Callable

from tidegate.runtime.connection import Clients

_POLL_SECONDS = 0.02
_BYTES_PER_FLEET = 1 << 32  # so that each process id has a byte of its own
_TO_THE_END = 0


class SharedPort:
    def __init__(self, lock_file: str, servable: Callable[[], int]) -> None:
        self._file = os.open(lock_file, os.O_RDWR | os.O_CREAT, 0o600)
        self._servable = servable
        self._shown = 0  # the number of fleets that its lock stands for

    def may_accept(self) -> bool:
        """When none can serve, all accept, so that the probes are answered."""
        fleets = self._servable()
        if fleets != self._shown:
            self._show(fleets)
        beyond = (fleets + 1) * _BYTES_PER_FLEET
        nobody_serves_more = self._try_lock(fcntl.LOCK_SH, _TO_THE_END, beyond)
        fcntl.lockf(self._file, fcntl.LOCK_UN, _TO_THE_END, beyond)
        return nobody_serves_more

    async def follow(self, clients: Clients) -> None:
        """Keep the lock current, and send away the clients that a sibling would serve better."""
        while True:
            accepts = self.may_accept()
            serves = bool(self._servable())
            # Closing may cross a request on its way, so it is only for one that would fail anyway.
            if not accepts and not serves:
                clients.close_idle(len(clients.open))
            # A client that kept its connection would stay here after a sibling became able.
            clients.unwanted = not (accepts and serves)
            await asyncio.sleep(_POLL_SECONDS)

    def _show(self, fleets: int) -> None:
        """It fails while a sibling is looking, and is then tried again."""
        fcntl.lockf(self._file, fcntl.LOCK_UN)
        own_byte = fleets * _BYTES_PER_FLEET + os.getpid()
        self._shown = fleets if fleets and self._try_lock(fcntl.LOCK_EX, 1, own_byte) else 0

    def _try_lock(self, kind: int, length: int, start: int) -> bool:
        try:
            fcntl.lockf(self._file, kind | fcntl.LOCK_NB, length, start)
        except (BlockingIOError, PermissionError):
            return False
        return True
