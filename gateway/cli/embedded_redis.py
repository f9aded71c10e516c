"""Stands in for a Redis server where none is installed. Takes the path of its Unix socket."""

import select
import signal
import socket
import sys
from pathlib import Path
from typing import Any, cast

from fakeredis import TcpFakeServer


class _PatientSocket(socket.socket):
    def sendall(self, data: Any, flags: int = 0, /) -> None:
        """fakeredis sets O_NONBLOCK, so a reply beyond the socket's small buffer would be cut."""
        unsent = memoryview(data)
        while unsent:
            select.select([], [self], [])
            unsent = unsent[self.send(unsent, flags) :]


class _UnixServer(TcpFakeServer):
    address_family = socket.AF_UNIX
    request_queue_size = 512

    def get_request(self) -> tuple[socket.socket, tuple[str, int]]:
        """fakeredis expects a host and a port for each client, which a Unix socket's lack."""
        accepted, _ = self.socket.accept()
        connection = _PatientSocket(fileno=accepted.detach())
        return connection, ("localhost", connection.fileno())


if __name__ == "__main__":
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # as the real one does
    path = sys.argv[1]
    Path(path).unlink(missing_ok=True)  # a killed server leaves its socket behind
    _UnixServer(cast(Any, path)).serve_forever()
