"""A gateway's own Prometheus metrics, and the merging of its workers' into one page."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import get_args

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Histogram,
    disable_created_metrics,
    generate_latest,
)
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.multiprocess import MultiProcessCollector

from readiness.rules import Reason

_UPDATE_SECONDS = (0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600)


@dataclass(frozen=True, slots=True)
class FleetGauges:
    """The fleet as this gateway sees it at a scrape."""

    reason: Reason | None
    paused: bool
    redis_up: bool
    version: str
    workers: list[str]  # each one's state

    def collect(self) -> Iterator[Metric]:
        yield GaugeMetricFamily("tidegate_ready", "Whether /ready is 200.", self.reason is None)
        yield GaugeMetricFamily("tidegate_paused", "Whether a pause is recorded.", self.paused)
        yield GaugeMetricFamily(
            "tidegate_redis_up", "Whether this gateway reaches Redis.", self.redis_up
        )
        states = {state: self.workers.count(state) for state in ("serving", "stale", "draining")}
        for name, label, values, text in (
            (
                "tidegate_unready",
                "reason",
                {r: r == self.reason for r in get_args(Reason)},
                "Why /ready is 503.",
            ),
            (
                "tidegate_weight_version_info",
                "version",
                {self.version: 1},
                "The label of the fleet's weights.",
            ),
            ("tidegate_workers", "state", states, "Members of the fleet."),
        ):
            family = GaugeMetricFamily(name, text, labels=[label])
            for key, value in values.items():
                family.add_metric([key], value)
            yield family


class GatewayMetrics:
    def __init__(self) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self._registry = registry = CollectorRegistry()
        self._requests = Counter(
            "tidegate_requests",
            "Inference requests ended; 499 is a client that left.",
            ["route", "status"],
            registry=registry,
        )
        self._failovers = Counter(
            "tidegate_failovers",
            "Requests that had to leave a worker.",
            ["cause"],
            registry=registry,
        )
        self._updates = Histogram(
            "tidegate_update_duration_seconds",
            "From an update's start to its end. Every gateway sees every update: take the max, not the sum.",
            ["outcome"],
            registry=registry,
            buckets=_UPDATE_SECONDS,
        )
        # A series that first appears at 1 shows no increase.
        self._lost, self._handed_over = (
            self._failovers.labels("lost"),
            self._failovers.labels("handed_over"),
        )
        for route in ("/v1/chat/completions", "/v1/completions", "/inference/v1/generate"):
            for status in (200, 400, 499, 500, 502, 503):
                self._requests.labels(route, status)
        for outcome in ("committed", "rejected", "failed", "cancelled", "timed_out"):
            self._updates.labels(outcome)

    def request_ended(self, route: str, status: int, losses: int, handovers: int) -> None:
        self._requests.labels(route, status).inc()
        if losses or handovers:
            self._lost.inc(losses)
            self._handed_over.inc(handovers)

    def update_ended(self, outcome: str, seconds: float) -> None:
        self._updates.labels(outcome).observe(seconds)

    def page(self, fleet: FleetGauges) -> bytes:
        # With --processes the counts are in shared files, so any process can give the sum.
        if "PROMETHEUS_MULTIPROC_DIR" in os.environ:
            shared = MultiProcessCollector(None)  # type: ignore[no-untyped-call]
            return generate_latest(fleet) + generate_latest(shared)
        return generate_latest(fleet) + generate_latest(self._registry)


def merge_pages(pages: Iterable[bytes]) -> bytes:
    """One page from several, with each family's samples together under one header, as the format demands."""
    families: dict[bytes, list[bytes]] = {}
    for page in pages:
        for family in (b"\n" + page).split(b"\n# HELP ")[1:]:
            help, kind, *samples = family.rstrip(b"\n").split(b"\n")
            families.setdefault(kind, [b"# HELP " + help, kind]).extend(samples)
    return b"".join(line + b"\n" for lines in families.values() for line in lines)
