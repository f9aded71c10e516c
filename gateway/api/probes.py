"""The probes and /metrics."""

import asyncio
import time
from collections.abc import Iterator, Mapping
from typing import get_args

from prometheus_client import CONTENT_TYPE_LATEST
from prometheus_client.core import GaugeMetricFamily
from starlette.requests import Request
from starlette.responses import Response

from gateway.api.endpoint import Endpoint, query_parameter
from gateway.api.fleet import Fleet
from gateway.api.state import Gateway
from gateway.api.worker_metrics import WorkerTotals, merge_pages, page_of
from readiness.changes.adapters import why_lost
from readiness.rules import Reason
from tidegate.runtime.errors import ApiError, json_response

_WORKER_SECONDS = 1.5  # how long a worker gets to answer
_TOTALS_SECONDS = 1  # how long a page of totals is served again
_WORKER_STATES = ("serving", "stale", "draining")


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
        reasons = await asyncio.gather(*map(gateway.why_unready, fleets_of(request)))
        reason = reasons[0] if all(reasons) else None
        return json_response({"ready": not reason, "reason": reason}, 503 if reason else 200)

    pages_by_fleet = {name: _MetricsPages(gateway, fleet) for name, fleet in gateway.fleets.items()}

    async def metrics(request: Request) -> Response:
        pages = pages_by_fleet[gateway.fleet_of(request.scope).name]
        by_scope = {"gateway": pages.gateway, "totals": pages.totals}
        page = by_scope.get(request.query_params.get("scope", ""), pages.fleet)
        return Response(await page(), media_type=CONTENT_TYPE_LATEST)

    async def totals(request: Request) -> Response:
        """For a scraper that can be given a path, but no query."""
        pages = pages_by_fleet[gateway.fleet_of(request.scope).name]
        return Response(await pages.totals(), media_type=CONTENT_TYPE_LATEST)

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


class _MetricsPages:
    """What /metrics gives for each scope."""

    def __init__(self, gateway: Gateway, fleet: Fleet) -> None:
        self._gateway = gateway
        self._fleet = fleet
        self._last_pages: dict[str, bytes] = {}  # by worker
        self._worker_totals = WorkerTotals()
        self._totals_page = b""
        self._totals_expire_at = 0.0
        self._totalling = asyncio.Lock()

    async def gateway(self) -> bytes:
        reason = await self._gateway.why_unready(self._fleet)
        return page_of(_gauges(self._gateway, self._fleet, reason)) + self._gateway.metrics.page()

    async def fleet(self) -> bytes:
        return await self.gateway() + merge_pages((await self._ask_workers()).values())

    async def totals(self) -> bytes:
        """Kept for a moment, since an endpoint picker asks for it every 50 ms."""
        async with self._totalling:
            if time.monotonic() >= self._totals_expire_at:
                own = await self.gateway()
                self._totals_page = own + self._worker_totals.page(await self._ask_workers())
                self._totals_expire_at = time.monotonic() + _TOTALS_SECONDS
            return self._totals_page

    async def _ask_workers(self) -> dict[str, bytes]:
        """A linked worker that doesn't answer keeps its last page, so that no sum falls."""
        links = {id: link for id, link in self._fleet.workers.links.items() if link.report}

        async def ask(id: str) -> None:
            page = await links[id].client.try_get("/metrics", _WORKER_SECONDS)
            if page:
                self._last_pages[id] = page

        await asyncio.gather(*map(ask, links))
        still_linked = self._fleet.workers.links
        self._last_pages = {id: page for id, page in self._last_pages.items() if id in still_linked}
        return {id: page for id, page in self._last_pages.items() if id in links}


def _gauges(gateway: Gateway, fleet: Fleet, reason: Reason | None) -> Iterator[GaugeMetricFamily]:
    """The fleet as this gateway sees it."""
    view = fleet.view
    members = fleet.workers.members()
    gauge = GaugeMetricFamily
    yield gauge("tidegate_ready", "Whether /ready is 200.", reason is None)
    yield gauge("tidegate_paused", "Whether a pause is recorded.", bool(view.intent.pause))
    yield gauge("tidegate_redis_up", "Whether this gateway reaches Redis.", view.redis_up)
    yield gauge(
        "tidegate_keys_file_error",
        "Whether the keys file can't be used, so that its last good keys are still in force.",
        gateway.keys.file_error is not None,
    )
    unlinked = sum(member.unreachable for member in members)
    yield gauge("tidegate_unreachable_workers", "Members that no gateway has a link to.", unlinked)
    reasons = {each: each == reason for each in get_args(Reason)}
    yield _by("reason", reasons, "tidegate_unready", "Why /ready is 503.")
    label = {view.intent.weights.version: 1}
    yield _by("version", label, "tidegate_weight_version_info", "The label of the fleet's weights.")
    states: list[str] = [member.state for member in members]
    counts = {state: states.count(state) for state in _WORKER_STATES}
    yield _by("state", counts, "tidegate_workers", "Members of the fleet.")
    lost = sum(why_lost(adapter, members) is not None for adapter in view.intent.adapters)
    counts = {"loaded": len(view.intent.adapters) - lost, "lost": lost}
    yield _by("state", counts, "tidegate_adapters", "LoRA adapters. No worker holds a lost one.")


def _by(label: str, values: Mapping[str, float], name: str, help: str) -> GaugeMetricFamily:
    family = GaugeMetricFamily(name, help, labels=[label])
    for label_value, value in values.items():
        family.add_metric([label_value], value)
    return family
