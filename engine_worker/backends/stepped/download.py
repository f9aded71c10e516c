"""A large HTTP body, read on a thread from the socket straight into the caller's buffer.

An asynchronous client copies each byte several times, and does that on the event loop.
"""

import contextlib
import functools
import socket
import ssl
import threading
from http.client import HTTPConnection, HTTPResponse
from typing import Self

import httpx

from tidegate.runtime.threads import in_thread, start_thread


class Download:
    """One GET. Leaving its `with` block ends it at once, even while a read waits.

    Its methods raise TimeoutError if the server is silent for `timeout` seconds.
    """

    _response: HTTPResponse

    def __init__(self, url: httpx.URL, headers: dict[str, str], timeout: float) -> None:
        self._url = url
        self._headers = headers
        self._timeout = timeout
        self._in_use = threading.Lock()  # held by the thread that reads
        self._to_close = contextlib.ExitStack()
        self._interrupter: socket.socket | None = None  # the connection, beneath any TLS
        self._has_ended = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._has_ended = True
        if self._interrupter:
            with contextlib.suppress(OSError):  # the server may have closed it
                self._interrupter.shutdown(socket.SHUT_RDWR)
        start_thread(self._close)

    async def start(self) -> None:
        """Raises ConnectionError unless the answer is a 200."""
        await in_thread(self._request)

    async def fill(self, buffer: memoryview) -> None:
        """With the body's next bytes. If it is cancelled, more may still be written to `buffer`."""
        await in_thread(functools.partial(self._fill, buffer))

    async def finish(self) -> None:
        """Wait for the body's end, so that the server doesn't see a client that has left."""
        await in_thread(self._finish)

    def _request(self) -> None:
        url = self._url
        is_secure = url.scheme == "https"
        address = (url.host, url.port or (443 if is_secure else 80))
        with self._in_use, contextlib.ExitStack() as opened:
            stream = opened.enter_context(socket.create_connection(address, self._timeout))
            self._interrupter = opened.enter_context(stream.dup())
            if self._has_ended:
                return
            if is_secure:
                stream = opened.enter_context(_tls().wrap_socket(stream, server_hostname=url.host))
            connection = HTTPConnection(*address)
            connection.sock = stream
            connection.request("GET", url.raw_path.decode(), headers=self._headers)
            self._response = opened.enter_context(connection.getresponse())
            if self._response.status != 200:
                raise ConnectionError(f"{url.netloc.decode()} answered {self._response.status}")
            self._to_close = opened.pop_all()

    def _fill(self, buffer: memoryview) -> None:
        with self._in_use:
            while buffer:
                count = self._response.readinto(buffer)
                if not count:
                    raise ConnectionError("the transfer broke off")
                buffer = buffer[count:]

    def _finish(self) -> None:
        with self._in_use:
            if self._response.read(1):
                raise ConnectionError("the transfer is longer than expected")

    def _close(self) -> None:
        with self._in_use:
            self._to_close.close()


@functools.cache
def _tls() -> ssl.SSLContext:
    """Loading certificates is slow, so it waits until they are needed."""
    return httpx.create_ssl_context(trust_env=False)
