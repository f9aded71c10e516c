"""A TCP proxy on loopback that can be slow, drop one direction, or change its target."""

import contextlib
import socket
import threading
import time

from loadtest.harness.processes import port_of

_PIECE_BYTES = 16 << 10


class Proxy:
    """Its attributes may be changed at any time. "Up" is from the client to the target."""

    def __init__(self, target_port: int = 0) -> None:
        self.target_port = target_port  # for new connections; 0 refuses them
        self.reply_delay = 0.0  # in seconds
        self.up_bytes_per_second: float | None = None  # for each connection
        self.drops_up = False
        self.drops_down = False
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = port_of(self._listener)
        self.address = f"127.0.0.1:{self.port}"
        self._open: set[socket.socket] = set()
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self) -> None:
        """Close every connection, and refuse new ones until there is a target again."""
        self.target_port = 0
        for connection in list(self._open):
            _shut(connection)

    def close(self) -> None:
        self.cut()
        _shut(self._listener)
        self._listener.close()

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                threading.Thread(target=self._serve, args=(client,), daemon=True).start()

    def _serve(self, client: socket.socket) -> None:
        with client, contextlib.suppress(OSError):
            if not self.target_port:
                return
            with socket.create_connection(("127.0.0.1", self.target_port)) as target:
                self._open.add(client)
                down = threading.Thread(
                    target=self._copy, args=(target, client, False), daemon=True
                )
                down.start()
                self._copy(client, target, True)
                down.join()
                self._open.discard(client)

    def _copy(self, source: socket.socket, sink: socket.socket, up: bool) -> None:
        with contextlib.suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(_PIECE_BYTES):
                if up and self.up_bytes_per_second:
                    time.sleep(len(data) / self.up_bytes_per_second)
                if not up and self.reply_delay:
                    time.sleep(self.reply_delay)
                if not (self.drops_up if up else self.drops_down):
                    sink.sendall(data)
        _shut(source)
        _shut(sink)


def _shut(connection: socket.socket) -> None:
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
