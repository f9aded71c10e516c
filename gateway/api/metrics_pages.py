"""What /metrics gives in each scope, for one fleet or for all."""

import asyncio
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import get_args

from prometheus_client.core import GaugeMetricFamily

from gateway.api.fleet import Fleet, Unready
from gateway.api.state import Gateway
from gateway.api.worker_metrics import WorkerTotals, merge_pages, page_of, with_fleet
from readiness.changes.adapters import why_lost
from readiness.rules import Reason

_WORKER_SECONDS = 1.5  # how long a worker gets to answer
_TOTALS_SECONDS = 1  # how long a page of totals is served again
_WORKER_STATES = ("serving", "stale", "draining")


class MetricsPages:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._workers = {fleet: _WorkerPages(fleet) for fleet in gateway.fleets.values()}
        self._totals: dict[tuple[Fleet, ...], _RecentPage] = {}

    async def own(self, fleets: Sequence[Fleet]) -> bytes:
        gateway = self._gateway
        reasons = await asyncio.gather(*map(gateway.why_unready, fleets))
        gauges = [page_of(_gauges(*each)) for each in zip(fleets, reasons, strict=True)]
        keys = GaugeMetricFamily(
            "tidegate_keys_file_error",
            "Whether the keys file can't be used, so that its last good keys are still in force.",
            gateway.keys.file_error is not None,
        )
        counts = gateway.metrics.families(fleets[0].name if len(fleets) == 1 else None)
        return self._merge(fleets, gauges) + page_of([keys, *counts])

    async def with_workers(self, fleets: Sequence[Fleet]) -> bytes:
        own = await self.own(fleets)
        pages = await asyncio.gather(*(self._workers[fleet].each() for fleet in fleets))
        return own + self._merge(fleets, pages)

    async def totals(self, fleets: Sequence[Fleet]) -> bytes:
        """Kept for a moment, since an endpoint picker asks for it every 50 ms."""
        recent = self._totals.setdefault(tuple(fleets), _RecentPage())
        async with recent.renewing:
            if time.monotonic() >= recent.expires_at:
                own = await self.own(fleets)
                pages = await asyncio.gather(*(self._workers[fleet].total() for fleet in fleets))
                recent.page = own + self._merge(fleets, pages)
                recent.expires_at = time.monotonic() + _TOTALS_SECONDS
            return recent.page

    def _merge(self, fleets: Sequence[Fleet], pages: Sequence[bytes]) -> bytes:
        """A page of each fleet. A gateway's sole fleet needs no label."""
        if len(self._gateway.fleets) == 1:
            return pages[0]
        return merge_pages(map(with_fleet, [fleet.name for fleet in fleets], pages))


class _RecentPage:
    def __init__(self) -> None:
        self.page = b""
        self.expires_at = 0.0
        self.renewing = asyncio.Lock()


class _WorkerPages:
    """Those of one fleet."""

    def __init__(self, fleet: Fleet) -> None:
        self._workers = fleet.workers
        self._last_pages: dict[str, bytes] = {}  # by worker
        self._totals = WorkerTotals()

    async def each(self) -> bytes:
        return merge_pages((await self._ask()).values())

    async def total(self) -> bytes:
        return self._totals.page(await self._ask())

    async def _ask(self) -> dict[str, bytes]:
        """A linked worker that doesn't answer keeps its last page, so that no sum falls."""
        links = {id: link for id, link in self._workers.links.items() if link.report}

        async def ask(id: str) -> None:
            page = await links[id].client.try_get("/metrics", _WORKER_SECONDS)
            if page:
                self._last_pages[id] = page

        await asyncio.gather(*map(ask, links))
        still_linked = self._workers.links
        self._last_pages = {id: page for id, page in self._last_pages.items() if id in still_linked}
        return {id: page for id, page in self._last_pages.items() if id in links}


def _gauges(fleet: Fleet, reason: Unready | None) -> Iterator[GaugeMetricFamily]:
    """The fleet as this gateway sees it."""
    view = fleet.view
    members = fleet.workers.members()
    gauge = GaugeMetricFamily
    yield gauge("tidegate_ready", "Whether /ready is 200.", reason is None)
    yield gauge("tidegate_paused", "Whether a pause is recorded.", bool(view.intent.pause))
    yield gauge("tidegate_redis_up", "Whether this gateway reaches Redis.", view.redis_up)
    unlinked = sum(member.unreachable for member in members)
    yield gauge("tidegate_unreachable_workers", "Members that no gateway has a link to.", unlinked)
    reasons = {each: each == reason for each in get_args(Reason)}
    if reason:
        reasons[reason] = True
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
