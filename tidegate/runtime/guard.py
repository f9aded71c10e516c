"""The outermost ASGI layer: access, the body's limits, request ids, and errors."""

import asyncio
import contextlib
import logging
import random
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from urllib.parse import unquote

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Message, Receive, Scope, Send

from tidegate.runtime.connection import Connection, connection_of
from tidegate.runtime.errors import ApiError
from tidegate.runtime.keys import Headers

log = logging.getLogger("tidegate.http")

_PRINTABLE_ID = re.compile(rb"[ -~]{1,512}")
_SCHEME_AND_HOST = re.compile(rb"https?://[^/]*", re.IGNORECASE)
LONGEST_QUOTED_PATH = 200
_BODY_READ = "body_read"  # in a request's state, so that an error's reply waits for no more of it

RawHeaders = Sequence[tuple[bytes, bytes]]


@dataclass(frozen=True, slots=True)
class BodyLimits:
    max_bytes: int
    seconds: float

    def check_size(self, size: int) -> None:
        if size > self.max_bytes:
            raise ApiError(413, f"the body is larger than the limit of {self.max_bytes} bytes")

    def check_time(self, seconds: float) -> None:
        if seconds > self.seconds:
            raise self.too_slow()

    def too_slow(self) -> ApiError:
        return ApiError(408, f"the body did not arrive within {self.seconds:g} s")


@dataclass(eq=False)
class Guard:
    """Routes find `body`, `request_id`, `route` and `access` in `scope["state"]`.

    They may raise ApiError.

    A request is matched once. Each check then gets its `route`: the path that the matched route
    declares, such as "/links/{id}", or "" if there is none. No check sees the client's own path,
    which it might read otherwise than the match did.
    """

    routes: Sequence[Route]
    check_access: Callable[[str, Headers], object]  # gives the `access`, or raises ApiError
    limits: BodyLimits
    answer_error: Callable[[ApiError, Scope], Response] = lambda error, _: error.response()
    # Takes the place of both the check and the route for a browser's preflight, which has no key.
    answer_preflight: Callable[[str, Headers], Response] | None = None
    more_headers: Callable[[Scope, Headers], RawHeaders] = lambda *_: ()  # for any response
    # Such a route gets no `body`, and must keep limits of its own. See `body_in_pieces`.
    reads_own_body: Callable[[str], bool] = lambda route: False
    # Before the match, it may move the start of the path into the state. Only a caller who has
    # access learns from the check, which raises ApiError, whether that names anything.
    take_prefix: Callable[[Scope], None] = lambda scope: None
    check_prefix: Callable[[Scope], object] = lambda scope: None
    # A prefix may itself be a key. Then this gives a check, which takes `check_access`'s place.
    access_by_prefix: Callable[[Scope], Awaitable[object] | None] = lambda scope: None

    closing: bool = False  # while set, each reply tells its client not to reuse the connection
    _posting: set[Connection] = field(default_factory=set)

    def is_answering_posts(self) -> bool:
        """Whether a client still waits for a call that it may not be able to repeat."""
        return any(not connection.closed for connection in self._posting)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # Without an app in the scope, a route would send its own 405 in plain text.
        # With one it raises that, and it gets the same shape as our other errors.
        scope["app"] = self
        if not scope["raw_path"].startswith(b"/"):
            _remove_scheme_and_host(scope)
        connection = connection_of(scope)
        headers = dict(scope["headers"])
        request_id = headers.get(b"x-request-id", b"")
        if not _PRINTABLE_ID.fullmatch(request_id):
            request_id = random.randbytes(16).hex().encode()  # it is no secret
        scope["state"]["request_id"] = request_id.decode()
        self.take_prefix(scope)
        route = _match(self.routes, scope)
        declared_path = scope["state"]["route"] = route.path if route else ""
        reply_started = False
        reply_ended = False

        async def send_with_headers(message: Message) -> None:
            nonlocal reply_started, reply_ended
            if message["type"] == "http.response.start":
                reply_started = True
                message["headers"] = [*message["headers"], (b"x-request-id", request_id)]
                message["headers"] += self.more_headers(scope, headers)
                if self.closing or not connection.clients.keeps_alive():
                    message["headers"].append((b"connection", b"close"))
                await send(message)
            else:
                await send(message)
                reply_ended = not message.get("more_body")

        try:
            if headers.get(b"upgrade", b"").lower() == b"websocket":
                raise _no_websockets()
            if self.answer_preflight and _is_preflight(scope, headers):
                response = self.answer_preflight(declared_path, headers)
                await self._send_early(response, scope, receive, send_with_headers)
                return
            by_prefix = self.access_by_prefix(scope)
            access = await by_prefix if by_prefix else self.check_access(declared_path, headers)
            scope["state"]["access"] = access
            self.check_prefix(scope)
            if not route:
                raise HTTPException(404)
            if not self.reads_own_body(declared_path):
                scope["state"]["body"] = await self._read_body(connection, headers, receive)
                if scope["state"]["body"] is None:
                    return
                scope["state"][_BODY_READ] = True
            if scope["method"] == "POST":
                self._posting.add(connection)
            try:
                await route.handle(scope, receive, send_with_headers)
            finally:
                self._posting.discard(connection)
        except BaseException as error:
            # A panic in a Rust library is no Exception, nor is the cancellation of something that
            # the route awaited. Both are the route's failures.
            if _ends_this_task(error):
                raise
            api_error = _as_api_error(error, scope)
            api_error.__traceback__ = None  # it holds this frame, which holds it
            if not reply_started:
                response = self.answer_error(api_error, scope)
                await self._send_early(response, scope, receive, send_with_headers)
        finally:
            # Hypercorn would send a 500 to a client that has only closed its sending half, and a
            # clean end of half a reply would pass for success. A cut connection misleads neither.
            if not reply_ended:
                connection.drop()

    async def _read_body(
        self, connection: Connection, headers: Headers, receive: Receive
    ) -> bytes | None:
        """None if the client left first."""
        self.limits.check_size(int(headers.get(b"content-length", 0)))
        if connection.has_whole_request:  # as is usual, and then no timer is needed
            return await self._gather_body(receive)
        try:
            async with asyncio.timeout(self.limits.seconds):
                return await self._gather_body(receive)
        except TimeoutError:
            raise self.limits.too_slow() from None

    async def _gather_body(self, receive: Receive) -> bytes | None:
        pieces: list[bytes] = []
        received = 0
        while True:
            message = await receive()
            if message["type"] == "http.disconnect":
                return None
            # Hypercorn ends every body with an empty message, so the limit sees each byte.
            if not message["more_body"]:
                return b"".join(pieces)
            pieces.append(message["body"])
            received += len(message["body"])
            self.limits.check_size(received)

    async def _send_early(
        self, response: Response, scope: Scope, receive: Receive, send: Send
    ) -> None:
        timed_out = response.status_code == 408
        if timed_out:
            response.headers["connection"] = "close"
        head = {
            "type": "http.response.start",
            "status": response.status_code,
            "headers": response.raw_headers,
        }
        await send(head)
        await send({"type": "http.response.body", "body": response.body, "more_body": True})
        # Hypercorn hangs at the end of a reply while unread pieces of the request fill its queue.
        # So the reply is ended only after they have been read.
        if _BODY_READ not in scope["state"]:
            await _discard_body(scope, receive, seconds=0 if timed_out else self.limits.seconds)
        await send({"type": "http.response.body"})


async def body_in_pieces(request: Request, limits: BodyLimits) -> AsyncIterator[bytes]:
    """For a route that reads its own body. The time limit is for each piece."""
    while True:
        try:
            async with asyncio.timeout(limits.seconds):
                message = await request.receive()
        except TimeoutError:
            raise limits.too_slow() from None
        if not message.get("more_body"):
            break
        yield message["body"]
    request.scope["state"][_BODY_READ] = True
    if message["type"] == "http.disconnect":
        raise ApiError(400, "the connection closed in the middle of the body")


def announced_size(request: Request, limits: BodyLimits) -> int:
    if "content-length" not in request.headers or "transfer-encoding" in request.headers:
        raise ApiError(411, "this route needs a Content-Length")
    size = int(request.headers["content-length"])
    limits.check_size(size)
    return size


def _match(routes: Sequence[Route], scope: Scope) -> Route | None:
    """The route for this path and method, or else one for this path, which will answer 405."""
    for_other_methods = None
    for route in routes:
        # Up to 1.11.0, Starlette's own match also takes the path with a newline after it.
        if not route.path_regex.fullmatch(scope["path"]):
            continue
        if not route.methods or scope["method"] in route.methods:
            if route.param_convertors:
                _, parameters = route.matches(scope)
                scope.update(parameters)
            return route
        for_other_methods = for_other_methods or route
    return for_other_methods


def _no_websockets() -> ApiError:
    refusal = ApiError(403, "no route speaks WebSocket; use plain HTTP")
    refusal.headers["connection"] = "close"
    return refusal


def _is_preflight(scope: Scope, headers: Headers) -> bool:
    return scope["method"] == "OPTIONS" and b"access-control-request-method" in headers


def _remove_scheme_and_host(scope: Scope) -> None:
    """A client that takes us for a proxy sends a whole URL where others send a path."""
    prefix = _SCHEME_AND_HOST.match(scope["raw_path"])
    if prefix:
        scope["raw_path"] = scope["raw_path"][prefix.end() :] or b"/"
        scope["path"] = unquote(scope["raw_path"].decode("ascii"))


def _ends_this_task(error: BaseException) -> bool:
    if isinstance(error, asyncio.CancelledError):
        task = asyncio.current_task()
        return bool(task and task.cancelling())
    return isinstance(error, GeneratorExit)


def _as_api_error(error: BaseException, scope: Scope) -> ApiError:
    if isinstance(error, ApiError):
        return error
    path = scope["path"][:LONGEST_QUOTED_PATH]
    if isinstance(error, HTTPException):
        refusal = ApiError(error.status_code, f"{error.detail}: {scope['method']} {path}")
        refusal.headers.update(error.headers or {})
        return refusal
    log.error("a route failed", exc_info=error, extra={"fields": {"path": path}})
    return ApiError(500, "internal error; the server's log has the cause")


async def _discard_body(scope: Scope, receive: Receive, seconds: float) -> None:
    """Read the rest of the request, and close the connection if that takes over `seconds`."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            while (await receive()).get("more_body"):
                pass
            return
    connection_of(scope).transport.close()
    while (await receive())["type"] != "http.disconnect":
        pass
