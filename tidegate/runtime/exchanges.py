"""Hypercorn's handler of a connection's requests and replies, held to HTTP/1.1."""

import asyncio
import re
from typing import Any, cast

import h11
from hypercorn.protocol.events import Request
from hypercorn.protocol.h11 import STREAM_ID, H11Protocol
from hypercorn.protocol.http_stream import ASGIHTTPState, HTTPStream

from tidegate.runtime import framing
from tidegate.runtime.connection import Connection

_BLANK_LINES = re.compile(rb"[\r\n]*")
_BETWEEN_REQUESTS = (h11.IDLE, h11.DONE, h11.MUST_CLOSE)


class RequestParser(h11.Connection):
    """Skips blank lines between requests, as RFC 9112 asks. Some clients end a body with one."""

    def __init__(self, max_head_bytes: int) -> None:
        super().__init__(h11.SERVER, max_head_bytes)

    def next_event(self) -> h11.Event | type[h11.NEED_DATA] | type[h11.PAUSED]:
        unparsed = self._receive_buffer
        if unparsed and self.their_state in _BETWEEN_REQUESTS:
            blank = _BLANK_LINES.match(unparsed._data)
            if blank and blank.end():
                unparsed.maybe_extract_at_most(blank.end())
        return super().next_event()


class Exchanges(H11Protocol):
    """h11 parses every request. It frames every reply too, except a plain 200 to a POST."""

    connection: h11.Connection

    def __init__(self, peer: Connection, usual: H11Protocol) -> None:
        """Takes the place of `usual`, which has read nothing yet."""
        vars(self).update(vars(usual))
        self.connection = RequestParser(self.config.h11_max_incomplete_size)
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
        self.connection = RequestParser(self.config.h11_max_incomplete_size)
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


class _Exchange(HTTPStream):
    """Writes a plain 200 to a POST straight to the connection. Hypercorn writes any other reply."""

    def __init__(self, owner: Exchanges, *, is_post: bool) -> None:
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
        self._plain_head: framing.Head | None = None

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
            head = framing.plain_head(message["headers"])
            if head:
                self._plain_head = head
                self.state = ASGIHTTPState.RESPONSE
                self._owner.peer.write(head.data)
                return True
        return False

    async def _send_plain_body(self, message: Any, head: framing.Head) -> None:
        peer = self._owner.peer
        body = message.get("body", b"")
        is_last = not message.get("more_body")
        if body and head.is_chunked:
            body = framing.chunk(body)
        if is_last and head.is_chunked:
            body += framing.LAST_CHUNK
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
