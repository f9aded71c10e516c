"""The outermost ASGI layer: access, the body and its limits, request ids, and errors in one shape."""

import asyncio
import contextlib
import logging
import re
import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from starlette.exceptions import HTTPException
from starlette.routing import BaseRoute, Router
from starlette.types import Message, Receive, Scope, Send

from readiness.changes import Refused
from tidegate.runtime.errors import ApiError
from tidegate.runtime.keys import Headers
from tidegate.runtime.server import connection_of

log = logging.getLogger("tidegate.http")

_PRINTABLE_ID = re.compile(rb"[ -~]{1,512}")


@dataclass(frozen=True, slots=True)
class BodyLimits:
    max_bytes: int
    seconds: float


class Guard:
    """Routes find `body` and `request_id` in `scope["state"]`, and may raise ApiError or Refused."""

    def __init__(
        self, routes: Sequence[BaseRoute], guard: Callable[[str, Headers], None], limits: BodyLimits
    ) -> None:
        self._router = Router(routes, redirect_slashes=False)
        self._guard = guard
        self._limits = limits
        self.closing = False  # while set, each reply tells its client not to reuse the connection

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await send({"type": "websocket.close"})
            return
        scope["app"] = self  # makes the router raise its 404 and 405, which then get our shape
        headers = dict(scope["headers"])
        given = headers.get(b"x-request-id", b"")
        request_id = given if _PRINTABLE_ID.fullmatch(given) else secrets.token_hex(16).encode()
        scope["state"]["request_id"] = request_id.decode()
        started, body = False, None

        async def send_marked(message: Message) -> None:
            nonlocal started
            if message["type"] == "http.response.start":
                started = True
                message["headers"] = [*message["headers"], (b"x-request-id", request_id)]
                if self.closing:
                    message["headers"].append((b"connection", b"close"))
            await send(message)

        try:
            self._guard(scope["path"], headers)
            body = scope["state"]["body"] = await self._read_body(headers, receive)
            if body is not None:
                await self._router(scope, receive, send_marked)
            return
        except ApiError as error:
            response = error.response()
        except Refused as error:
            response = ApiError(error.status, error.message, code=error.code).response()
        except HTTPException as error:
            message = f"{error.detail}: {scope['method']} {scope['path'][:200]}"
            response = ApiError(error.status_code, message).response()
            response.headers.update(error.headers or {})
        except Exception:
            log.exception("a route failed", extra={"fields": {"path": scope["path"][:200]}})
            response = ApiError(500, "internal error; the server's log has the cause").response()
        if started:
            connection_of(
                scope
            ).drop()  # a cut connection is an error to the client; a clean end is not
            return
        if response.status_code == 408:
            response.headers["connection"] = "close"
        await send_marked(
            {
                "type": "http.response.start",
                "status": response.status_code,
                "headers": response.raw_headers,
            }
        )
        await send({"type": "http.response.body", "body": response.body, "more_body": True})
        if body is None:
            await self._discard_body(
                scope, receive, 0 if response.status_code == 408 else self._limits.seconds
            )
        await send({"type": "http.response.body"})

    async def _read_body(self, headers: Headers, receive: Receive) -> bytes | None:
        """None if the client left first."""
        limits = self._limits
        pieces: list[bytes] = []
        length = 0
        announced = int(headers.get(b"content-length", 0))
        try:
            async with asyncio.timeout(limits.seconds):
                while max(length, announced) <= limits.max_bytes:
                    message = await receive()
                    if message["type"] == "http.disconnect":
                        return None
                    # Hypercorn ends every body with an empty message, so the limit sees each byte.
                    if not message["more_body"]:
                        return b"".join(pieces)
                    pieces.append(message["body"])
                    length += len(message["body"])
        except TimeoutError:
            raise ApiError(408, f"the body did not arrive within {limits.seconds:g} s") from None
        raise ApiError(413, f"the body is larger than the limit of {limits.max_bytes} bytes")

    @staticmethod
    async def _discard_body(scope: Scope, receive: Receive, seconds: float) -> None:
        """Hypercorn can't end a reply while unread pieces of the request fill its queue."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while (await receive()).get("more_body"):
                    pass
                return
        connection_of(scope).transport.close()
        while (await receive())["type"] != "http.disconnect":
            pass
