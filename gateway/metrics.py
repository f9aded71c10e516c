"""What a gateway counts for Prometheus. Its gauges are read when scraped: api/metrics_pages.py."""

import functools
import os
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple, TypeVar

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Histogram,
    Metric,
    disable_created_metrics,
)
from prometheus_client.multiprocess import MultiProcessCollector

from tidegate.runtime.stderr import stderr

_UPDATE_SECONDS = (0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600)
_USUAL_REFUSALS = (
    (400, "bad_request"),
    (400, "context_length_exceeded"),
    (401, "invalid_api_key"),
    (404, "model_not_found"),
    (404, "not_found"),
    (429, "caller_limit"),
    (503, "overloaded"),
    (503, "paused"),
)


Series = TypeVar("Series", Counter, Histogram)


class FleetMetrics(NamedTuple):
    """Each function takes the labels that follow the fleet's, and gives that series."""

    requests: Callable[..., Counter]
    refusals: Callable[..., Counter]
    failovers: Callable[..., Counter]
    requeues: Callable[[], Counter]
    tokens: Callable[..., Counter]
    updates: Callable[..., Histogram]

    def start_at_zero(self, inference_paths: Collection[str]) -> None:
        """Prometheus sees no increase in a series that first appears at 1, and misses the event."""
        self.requeues()
        for cause in ("lost", "handed_over"):
            self.failovers(cause)
        for route in inference_paths:
            for status in (200, 400, 429, 499, 500, 502, 503):
                self.requests(route, status)
        for status, cause in _USUAL_REFUSALS:
            self.refusals(status, cause)
        for outcome in ("committed", "rejected", "failed", "cancelled", "timed_out"):
            self.updates(outcome)


class GatewayMetrics:
    def __init__(self, inference_paths: Collection[str], fleets: Collection[str]) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = CollectorRegistry()
        counter = functools.partial(Counter, registry=self.registry)
        by_fleet = ["fleet"] if len(fleets) > 1 else []
        self._requests = counter(
            "tidegate_requests",
            "Inference requests ended; 499 is a client that left.",
            [*by_fleet, "route", "status"],
        )
        self._refusals = counter(
            "tidegate_refusals",
            "Calls to any route that were answered with an error's status.",
            [*by_fleet, "status", "cause"],
        )
        self._failovers = counter(
            "tidegate_failovers", "Requests that had to leave a worker.", [*by_fleet, "cause"]
        )
        self._requeues = counter(
            "tidegate_requeues",
            "Requests that hadn't started, and moved to a worker with room.",
            by_fleet,
        )
        self._tokens = counter(
            "tidegate_caller_tokens",
            "Tokens of the requests that have ended.",
            [*by_fleet, "caller", "kind"],
        )
        stored = counter(
            "tidegate_stored_responses", "Responses that were to be stored.", ["outcome"]
        )
        self.stored_responses = {
            outcome: stored.labels(outcome) for outcome in ("stored", "full", "unavailable")
        }
        self._updates = Histogram(
            "tidegate_update_duration_seconds",
            "From an update's start to its end. "
            "Every gateway sees every update: take the max, not the sum.",
            [*by_fleet, "outcome"],
            registry=self.registry,
            buckets=_UPDATE_SECONDS,
        )
        stderr.on_drop = counter(
            "tidegate_log_lines_dropped", "Log lines that standard error did not take."
        ).inc
        self._by_fleet = {name: self._series_of(name) for name in fleets if by_fleet}
        self._of_the_rest = self._series_of("") if by_fleet else self._series_of()
        for series in self._by_fleet.values() or [self._of_the_rest]:
            series.start_at_zero(inference_paths)
        for status, cause in _USUAL_REFUSALS:
            self._of_the_rest.refusals(status, cause)

    def of(self, fleet: str | None) -> FleetMetrics:
        """Among several fleets, a call that was for none of them has an empty label."""
        return self._by_fleet.get(fleet or "", self._of_the_rest)

    def families(self, fleet: str | None) -> Iterator[Metric]:
        """Without other fleets' series, or else with those of all."""
        # With --processes the counts are in shared files, so any process can give the sum.
        shared = "PROMETHEUS_MULTIPROC_DIR" in os.environ
        source = MultiProcessCollector(None) if shared else self.registry  # type: ignore[no-untyped-call]
        for family in source.collect():
            if fleet:
                samples = family.samples
                family.samples = [one for one in samples if one.labels.get("fleet", fleet) == fleet]
            yield family

    def _series_of(self, *fleet: str) -> FleetMetrics:
        def by_labels(metric: Series) -> Callable[..., Series]:
            # Every request needs some series, and looking one up by its labels is slow.
            return functools.cache(functools.partial(metric.labels, *fleet))

        return FleetMetrics(
            requests=by_labels(self._requests),
            refusals=by_labels(self._refusals),
            failovers=by_labels(self._failovers),
            requeues=by_labels(self._requeues) if fleet else lambda: self._requeues,
            tokens=by_labels(self._tokens),
            updates=by_labels(self._updates),
        )
