"""The probes and /metrics."""

import asyncio

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.requests import Request
from starlette.responses import Response

from gateway.api.endpoint import Endpoint, query_parameter
from gateway.api.fleet import Fleet, Unready
from gateway.api.metrics_pages import MetricsPages
from gateway.api.state import Gateway
from tidegate.runtime.errors import ApiError, json_response


def probe_routes(gateway: Gateway) -> list[Endpoint]:
    def fleets_of(request: Request) -> list[Fleet]:
        fleet = gateway.fleet_named_by(request.scope)
        return [fleet] if fleet else list(gateway.fleets.values())

    async def live(request: Request) -> Response:
        return json_response({"live": True})

    async def health(request: Request) -> Response:
        started = [fleet.workers for fleet in fleets_of(request) if fleet.workers.started]
        if not started:
            raise ApiError(503, "the gateway is starting")
        links = (link for workers in started if workers.model for link in workers.links.values())
        if not any(link.report for link in links):
            raise ApiError(503, "no worker has its model loaded")
        return json_response({"healthy": True})

    async def ready(request: Request) -> Response:
        fleet = gateway.fleet_named_by(request.scope)
        reason = await (gateway.why_unready(fleet) if fleet else _why_none_is_ready(gateway))
        return json_response({"ready": not reason, "reason": reason}, 503 if reason else 200)

    pages = MetricsPages(gateway)

    async def metrics(request: Request) -> Response:
        by_scope = {"gateway": pages.own, "totals": pages.totals}
        page = by_scope.get(request.query_params.get("scope", ""), pages.with_workers)
        return Response(await page(fleets_of(request)), media_type=CONTENT_TYPE_LATEST)

    async def totals(request: Request) -> Response:
        """For a scraper that can be given a path, but no query."""
        return Response(await pages.totals(fleets_of(request)), media_type=CONTENT_TYPE_LATEST)

    scope = query_parameter("scope", enum=["fleet", "gateway", "totals"], default="fleet")
    return [
        Endpoint("GET", "/live", live),
        Endpoint("GET", "/health", health),
        Endpoint("GET POST", "/ping", health),
        Endpoint("GET", "/health_generate", health),  # SGLang's name
        Endpoint("GET", "/liveness", health),  # prime-rl's
        Endpoint("GET", "/ready", ready, other_responses={"503": "Not ready, with the reason"}),
        Endpoint("GET", "/metrics", metrics, parameters=[scope]),
        Endpoint("GET", "/metrics/totals", totals),
    ]


async def _why_none_is_ready(gateway: Gateway) -> Unready | None:
    """The first fleet's reason. Usually one read of Redis shows that a fleet is still ready."""
    fleets = gateway.fleets.values()
    likely = next((fleet for fleet in fleets if fleet.offer.is_ready), None)
    if likely and not _is_connecting(gateway) and not await gateway.why_unready(likely):
        return None
    reasons = await asyncio.gather(*map(gateway.why_unready, fleets))
    if all(reasons):
        return reasons[0]
    return "starting" if _is_connecting(gateway) else None


def _is_connecting(gateway: Gateway) -> bool:
    """Until that is over, it would refuse requests that the gateway it replaces can answer."""
    return any(fleet.is_connecting for fleet in gateway.fleets.values())
