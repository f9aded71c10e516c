"""A gateway's routes, and who may call which."""

import functools
from collections.abc import Sequence

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Scope

from gateway.api.accounting import answer_error
from gateway.api.control.adapter_push import PUSH_ADAPTER
from gateway.api.control.calls import Call
from gateway.api.control.routes import control_routes
from gateway.api.endpoint import describe
from gateway.api.episode_routes import episode_routes
from gateway.api.inference import inference_routes
from gateway.api.model_routes import model_routes
from gateway.api.probes import probe_routes
from gateway.api.split_endpoints import split_endpoints
from gateway.api.state import Gateway
from gateway.api.status import status_route
from gateway.api.turns.routes import episodes_access, open_to_episodes, take_episode
from gateway.callers import Access
from tidegate.runtime.errors import ApiError, json_response
from tidegate.runtime.guard import BodyLimits, Guard, RawHeaders
from tidegate.runtime.keys import Headers, from_another_site, is_loopback

_FLEETS = "/fleets/"
_EXPOSED = b"x-request-id, request-id, retry-after, x-should-retry, x-tidegate-ignored-fields"


def build_app(gateway: Gateway) -> Guard:
    settings = gateway.settings

    def as_call(request: Request) -> Call:
        fleet = gateway.fleet_of(request.scope)
        if fleet.view.fault:
            message = f"the fleet's records in Redis can't be read: {fleet.view.fault}"
            raise ApiError(503, message, code="unreadable")
        others = functools.partial(gateway.catalogs.others_with_name, fleet)
        return Call(request, fleet.control, fleet.settings, others)

    groups = {
        "inference": [
            *inference_routes(gateway),
            *model_routes(gateway),
            gateway.stored.route(),
        ],
        "probes": probe_routes(gateway),
        "control": [
            status_route(gateway),
            *split_endpoints(gateway),
            *control_routes(as_call, settings),
        ],
        "episodes": episode_routes(gateway),
    }
    open_to_episodes(gateway, groups["inference"])
    probe_paths = {route.path for route in groups["probes"]}
    control_paths = {route.path for route in groups["control"] + groups["episodes"]}
    on_loopback = is_loopback(settings.host)
    keys = gateway.keys
    keyless = Access()
    cors = _Cors(settings.allowed_origins or [], groups["inference"])

    def check_access(route: str, headers: Headers) -> Access:
        """A route in no group needs an API key, and so does the lack of a route."""
        access = keys.access_of(headers)
        if route in probe_paths or (access and access.is_admin):
            return access or keyless
        if route in control_paths and keys.has_admin:
            raise ApiError(401, "this route needs the admin key", code="invalid_api_key")
        if keys.guards_inference and not access:
            message = "this route needs a key, as a Bearer token or in x-api-key"
            raise ApiError(401, message, code="invalid_api_key")
        if route in control_paths and keys.guards_inference:
            raise ApiError(403, "control routes are off until the gateway is given an --admin-key")
        if (
            not access
            and not cors.allows(route, headers)
            and from_another_site(headers, on_loopback)
        ):
            message = "a server without a key refuses requests from other sites"
            raise ApiError(403, message, code="origin_not_allowed")
        return access or keyless

    def more_headers(scope: Scope, headers: Headers) -> RawHeaders:
        added = cors.headers(scope["state"]["route"], headers)
        if b"anthropic-version" in headers:  # Anthropic's SDKs look for the id under this name
            added.append((b"request-id", scope["state"]["request_id"].encode()))
        return added

    document = functools.cache(lambda: describe(groups))

    async def openapi(request: Request) -> Response:
        fleet = request.scope["state"].get("fleet")
        servers = {"servers": [{"url": _FLEETS + fleet}]} if fleet else {}
        return json_response(document() | servers)

    routes: list[Route] = [route for group in groups.values() for route in group]
    routes.append(Route("/openapi.json", openapi))
    return Guard(
        routes,
        check_access,
        BodyLimits(settings.max_body_size, settings.body_timeout),
        answer_error=functools.partial(answer_error, gateway),
        answer_preflight=cors.answer_preflight,
        more_headers=more_headers,
        reads_own_body=lambda route: route == PUSH_ADAPTER,
        take_prefix=_take_prefixes,
        check_prefix=gateway.fleet_named_by,
        access_by_prefix=functools.partial(episodes_access, gateway),
    )


def _take_prefixes(scope: Scope) -> None:
    _take_fleet(scope)
    take_episode(scope)


def _take_fleet(scope: Scope) -> None:
    """Under /fleets/<name> is every route, for that fleet alone."""
    if scope["path"].startswith(_FLEETS):
        scope["state"]["fleet"], _, rest = scope["path"].removeprefix(_FLEETS).partition("/")
        scope["path"] = f"/{rest}"


class _Cors:
    """Which other sites' pages may call the inference routes, and how a browser is told.

    Starlette's middleware would answer outside the guard, where a preflight's unread body can hang
    Hypercorn and a refusal is neither logged nor counted. A `route` is the path that the matched
    route declares, as the guard gives it.
    """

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
            "access-control-allow-methods": "GET, POST, DELETE",
            "access-control-allow-headers": asked.decode("latin-1"),
            "access-control-allow-private-network": "true",
            "access-control-max-age": "600",
        }
        return Response(headers=allowed)
