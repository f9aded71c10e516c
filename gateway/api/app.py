"""A gateway's routes, and who may call which."""

import functools

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from gateway.api.control.service import weight_routes
from gateway.api.control.vllm_routes import control_routes
from gateway.api.inference import inference_routes
from gateway.api.openapi import describe
from gateway.api.probes import probe_routes, status_route
from gateway.api.state import Gateway
from tidegate.runtime.errors import ApiError, json_response
from tidegate.runtime.guard import BodyLimits, Guard
from tidegate.runtime.keys import Headers, from_another_site, is_loopback, shows_key


def build_app(gateway: Gateway) -> Guard:
    settings, on_loopback = gateway.settings, is_loopback(gateway.settings.host)
    groups = {
        "inference": inference_routes(gateway),
        "probes": probe_routes(gateway),
        "control": [status_route(gateway), *control_routes(gateway), *weight_routes(gateway)],
    }
    probes, control = ({route.path for route in groups[name]} for name in ("probes", "control"))
    document = functools.cache(lambda: describe(groups))

    def guard(path: str, headers: Headers) -> None:
        """Judges the very path that the router matches. What is not listed needs the API key."""
        if path in probes or shows_key(headers, settings.admin_key):
            return
        has_api_key = shows_key(headers, settings.api_key)
        if path in control and settings.admin_key:
            raise ApiError(401, "this route needs the admin key", code="invalid_api_key")
        if settings.api_key and not has_api_key:
            raise ApiError(401, "this route needs a key, as a Bearer token", code="invalid_api_key")
        if path in control and (settings.api_key or not (on_loopback or settings.insecure)):
            raise ApiError(403, "control routes are off until the gateway is given an --admin-key")
        if not has_api_key and from_another_site(headers, on_loopback):
            raise ApiError(403, "a server without a key refuses requests from other sites")

    async def openapi(request: Request) -> Response:
        return json_response(document())

    routes = [route for group in groups.values() for route in group] + [
        Route("/openapi.json", openapi)
    ]
    return Guard(routes, guard, BodyLimits(settings.max_body_size, settings.body_timeout))
