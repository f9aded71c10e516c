"""Hypercorn's HTTP/1.1 code, fitted to our `Connection`. No other module knows Hypercorn."""

import asyncio
import contextlib
import importlib.metadata
import logging
import re
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import h11
from hypercorn.app_wrappers import ASGIWrapper
from hypercorn.asyncio.tcp_server import TCPServer
from hypercorn.asyncio.worker_context import WorkerContext
from hypercorn.config import Config
from hypercorn.events import Closed, Event, RawData, Updated
from hypercorn.protocol import ProtocolWrapper
from hypercorn.protocol.events import Request
from hypercorn.protocol.h11 import STREAM_ID, H11Protocol
from hypercorn.protocol.http_stream import ASGIHTTPState, HTTPStream
from starlette.types import ASGIApp

from tidegate.runtime.connection import Connection, chunk
from tidegate.runtime.lifetime import Fatal

_BLANK_LINES = re.compile(rb"[\r\n]+")
_BETWEEN_REQUESTS = (h11.IDLE, h11.DONE, h11.MUST_CLOSE)
_LAST_CHUNK = b"0\r\n\r\n"
_HEADER_LINES = re.compile(rb"(?:[a-z0-9-]+: [ -~]+\r\n)*")
_NOT_PLAIN = {b"connection", b"transfer-encoding"}


class Http1:
    """Serves one application on any number of connections."""

    def __init__(self, app: ASGIApp) -> None:
        """Raises Fatal if this release of Hypercorn won't do."""
        # The loop holds tasks only weakly, so each connection's task is kept alive here.
        self.tasks: set[asyncio.Task[Any]] = set()
        self._app = ASGIWrapper(cast(Any, app))
        self._context = WorkerContext(max_requests=None)
        self._config = Config()
        self._config.errorlog = logging.getLogger("hypercorn")
        self._config.include_server_header = False
        self._config.include_date_header = False
        self._config.keep_alive_max_requests = 1 << 62
        _check_private_names(self._config, self._context)

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if writer.transport.is_closing():
            return
        connection = cast(Connection, writer.transport.get_protocol())
        loop = asyncio.get_running_loop()
        state = {"connection": connection}
        handler = _Handler(self._app, loop, self._config, self._context, state, reader, writer)
        handler.peer = connection
        handler.idle_task = cast(Any, _NoTimer())
        task = cast(asyncio.Task[Any], asyncio.current_task())
        self.tasks.add(task)
        try:
            await handler.run()
        finally:
            self.tasks.discard(task)
            # The protocol refers back to its handler. Left as a cycle, a closed connection would
            # wait for a garbage collection, and those are rare here.
            vars(handler).pop("protocol", None)


def _check_private_names(config: Config, context: WorkerContext) -> None:
    """Replacing a name that Hypercorn no longer uses would silently do nothing."""
    unused: Any = None
    server = TCPServer(unused, unused, config, context, unused, unused, unused)
    wrapper = ProtocolWrapper(unused, config, context, unused, unused, False, None, None, unused)
    _require(server, "run", "protocol_send", "_read_data", "idle_task")
    _require(server.idle_task, "restart", "stop")
    _require(wrapper, "handle", "protocol")
    _require(wrapper.protocol, "_check_protocol", "_create_stream", "_close_stream")
    _require(wrapper.protocol, "_handle_events", "stream_send", "send", "can_read", "connection")
    _require(wrapper.protocol, "app", "config", "context", "task_group", "connection_state")
    _require(wrapper.protocol, "ssl", "client", "server", "stream")
    stream = HTTPStream(unused, config, context, unused, False, None, None, unused, 0)
    _require(stream, "handle", "app_send", "state")


def _require(owner: object, *names: str) -> None:
    for name in names:
        if not hasattr(owner, name):
            raise Fatal(
                f"Hypercorn {importlib.metadata.version('hypercorn')} has no "
                f"{type(owner).__name__}.{name}; install a release that tidegate's package allows"
            )


class _Handler(TCPServer):
    """Reads from the connection's inbox, and is aware of `Connection.cork`."""

    peer: Connection

    async def protocol_send(self, event: Event) -> None:
        if type(event) is RawData and self.peer.corked is not None:
            self.peer.corked.append(event.data)
            return
        # Hypercorn may be about to close the connection or to begin its next request, so
        # whatever has been gathered must go out first.
        self.peer.uncork()
        if type(event) is not Updated:
            await super().protocol_send(event)
        elif event.idle:
            unparsed, _closed = cast(_Exchanges, self.protocol.protocol).connection.trailing_data
            self.peer.inbox.expect_request(head_begun=bool(unparsed))
        else:
            self.peer.inbox.head_arrived()

    async def _read_data(self) -> None:
        exchanges = _Exchanges(self.peer, cast(Any, self.protocol.protocol))
        self.protocol.protocol = exchanges
        with contextlib.suppress(ConnectionError):
            while data := await self.peer.inbox.take():
                await exchanges.take(data)
        await self.protocol.handle(Closed())


class _NoTimer:
    """Stands in for Hypercorn's idle timer, which costs a task. `Clients` keeps the deadlines."""

    async def restart(self, *_: object) -> None:
        pass

    async def stop(self) -> None:
        pass


class _RequestParser(h11.Connection):
    """Skips blank lines between requests, as RFC 9112 asks. Some clients end a body with one."""

    def next_event(self) -> h11.Event | type[h11.NEED_DATA] | type[h11.PAUSED]:
        unparsed = self._receive_buffer
        blank = _BLANK_LINES.match(unparsed._data)
        if blank and self.their_state in _BETWEEN_REQUESTS:
            unparsed.maybe_extract_at_most(blank.end())
        return super().next_event()


class _Exchanges(H11Protocol):
    """h11 parses every request. It frames every reply too, except a plain 200 to a POST."""

    connection: h11.Connection

    def __init__(self, peer: Connection, usual: H11Protocol) -> None:
        """Takes the place of `usual`, which has read nothing yet."""
        vars(self).update(vars(usual))
        self.connection = _RequestParser(h11.SERVER, self.config.h11_max_incomplete_size)
        self.can_read = cast(Any, _ReplyEnded(peer))
        self.peer = peer

    async def take(self, data: bytes) -> None:
        self.connection.receive_data(data)
        await self._handle_events()
        self.peer.has_whole_request = self.connection.their_state in (h11.DONE, h11.MUST_CLOSE)

    async def end_plain_reply(self) -> None:
        """The parser knows nothing of that reply and still waits for one, so it is replaced."""
        await self._close_stream()
        pipelined, _closed = self.connection.trailing_data
        self.connection = _RequestParser(h11.SERVER, self.config.h11_max_incomplete_size)
        if pipelined:
            self.connection.receive_data(pipelined)
        await self.can_read.set()
        self.peer.inbox.expect_request(head_begun=bool(pipelined))

    async def _check_protocol(self, event: h11.Request) -> None:
        """Hypercorn's own would switch to cleartext HTTP/2, which it serves without back-pressure.

        No setting turns that off.
        """

    async def _create_stream(self, request: h11.Request) -> None:
        """Hypercorn's own would begin a WebSocket, and leave its connection open if refused."""
        self.peer.has_whole_request = False
        method = request.method.decode().upper()
        headers = [(name.lower(), value) for name, value in request.headers.raw_items()]
        version = request.http_version.decode()
        self.stream = _Exchange(self, is_post=method == "POST")
        await self.stream.handle(
            Request(STREAM_ID, headers, version, method, request.target, self.connection_state)
        )


class _Head(NamedTuple):
    data: bytes
    is_chunked: bool


def _plain_head(headers: Sequence[tuple[bytes, bytes]]) -> _Head | None:
    """None if any header needs h11's judgement.

    h11 checks a reply's headers three times over, and every first token would wait for that.
    """
    names = {name for name, _ in headers}
    lines = b"".join([b"%b: %b\r\n" % (name, value) for name, value in headers])
    has_line_break_inside = lines.count(b"\n") != len(headers)
    if names & _NOT_PLAIN or has_line_break_inside or not _HEADER_LINES.fullmatch(lines):
        return None
    if b"content-length" in names:
        return _Head(b"HTTP/1.1 200 \r\n%b\r\n" % lines, is_chunked=False)
    return _Head(b"HTTP/1.1 200 \r\n%btransfer-encoding: chunked\r\n\r\n" % lines, is_chunked=True)


class _Exchange(HTTPStream):
    """Writes a plain 200 to a POST straight to the connection. Hypercorn writes any other reply."""

    def __init__(self, owner: _Exchanges, *, is_post: bool) -> None:
        super().__init__(
            owner.app,
            owner.config,
            owner.context,
            owner.task_group,
            owner.ssl,
            owner.client,
            owner.server,
            owner.stream_send,
            STREAM_ID,
        )
        self._owner = owner
        self._is_post = is_post
        self._plain_head: _Head | None = None

    async def app_send(self, message: Any) -> None:
        kind = message["type"] if message else None
        if kind == "http.response.start" and self._begin_plain_reply(message):
            return
        if kind == "http.response.body" and self._plain_head:
            await self._send_plain_body(message, self._plain_head)
        else:
            await super().app_send(message)

    def _begin_plain_reply(self, message: Any) -> bool:
        # Only a whole request, on an HTTP/1.1 connection that stays open, leaves h11 in this state.
        is_usual_request = self._is_post and self._owner.connection.their_state is h11.DONE
        if self.state is ASGIHTTPState.REQUEST and is_usual_request and message["status"] == 200:
            head = _plain_head(message["headers"])
            if head:
                self._plain_head = head
                self.state = ASGIHTTPState.RESPONSE
                self._owner.peer.write(head.data)
                return True
        return False

    async def _send_plain_body(self, message: Any, head: _Head) -> None:
        peer = self._owner.peer
        body = message.get("body", b"")
        is_last = not message.get("more_body")
        if body and head.is_chunked:
            body = chunk(body)
        if is_last and head.is_chunked:
            body += _LAST_CHUNK
        peer.write(body)
        if peer.corked is None:
            await peer.drained()
        if is_last:
            peer.uncork()
            self._plain_head = None
            self.state = ASGIHTTPState.CLOSED
            await self._owner.end_plain_reply()


class _ReplyEnded:
    """Stands in for the event on which Hypercorn waits before it parses a pipelined request."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._event = asyncio.Event()

    async def set(self) -> None:
        self._event.set()

    async def clear(self) -> None:
        self._event.clear()

    async def wait(self) -> None:
        # After a reply that was never finished, Hypercorn would wait here for ever.
        if self._connection.transport.is_closing():
            raise ConnectionAbortedError
        self._connection.inbox.wait_behind_reply()
        await self._event.wait()
