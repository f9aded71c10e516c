"""Which other sites' pages may call the inference routes, and how a browser is told.

Starlette's middleware would answer outside the guard, where a preflight's unread body can hang
Hypercorn and a refusal is neither logged nor counted.
"""

from collections.abc import Sequence

from starlette.responses import Response
from starlette.routing import Route

from tidegate.runtime.errors import ApiError
from tidegate.runtime.keys import Headers

_EXPOSED = b"x-request-id, request-id, retry-after, x-should-retry, x-tidegate-ignored-fields"


class Cors:
    """A `route` is the path that the matched route declares, as the guard gives it."""

    def __init__(self, origins: Sequence[str], routes: Sequence[Route]) -> None:
        self._origins = {origin.encode() for origin in origins}
        self._routes = {route.path for route in routes}

    def allows(self, route: str, headers: Headers) -> bool:
        origin = headers.get(b"origin")
        if origin is None or self._origins.isdisjoint((origin, b"*")):
            return False
        return route in self._routes

    def headers(self, route: str, headers: Headers) -> list[tuple[bytes, bytes]]:
        """For any response, so that a page can read errors too."""
        if not self._origins:
            return []
        added = [(b"vary", b"origin")]
        if self.allows(route, headers):
            added.append((b"access-control-allow-origin", headers[b"origin"]))
            added.append((b"access-control-expose-headers", _EXPOSED))
        return added

    def answer_preflight(self, route: str, headers: Headers) -> Response:
        if not self.allows(route, headers):
            message = "a page may call only inference routes, from one of the --allowed-origins"
            raise ApiError(403, message, code="origin_not_allowed")
        # Each SDK sends headers of its own, so all that are asked for are allowed.
        asked = headers.get(b"access-control-request-headers", b"")
        allowed = {
            "access-control-allow-methods": "GET, POST",
            "access-control-allow-headers": asked.decode("latin-1"),
            "access-control-allow-private-network": "true",
            "access-control-max-age": "600",
        }
        return Response(headers=allowed)
