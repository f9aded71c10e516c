"""A gateway's own Prometheus metrics."""

import functools
import os
from collections.abc import Iterable, Iterator, Mapping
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
from tidegate.runtime.stderr import stderr

_UPDATE_SECONDS = (0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600)
_WORKER_STATES = ("serving", "stale", "draining")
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


@dataclass(frozen=True, slots=True)
class FleetGauges:
    """The fleet as this gateway sees it at a scrape."""

    reason: Reason | None
    paused: bool
    redis_up: bool
    keys_file_error: bool
    version: str
    workers: list[str]  # each one's state
    unreachable_workers: int

    def collect(self) -> Iterator[Metric]:
        yield GaugeMetricFamily("tidegate_ready", "Whether /ready is 200.", self.reason is None)
        yield GaugeMetricFamily("tidegate_paused", "Whether a pause is recorded.", self.paused)
        yield GaugeMetricFamily(
            "tidegate_redis_up", "Whether this gateway reaches Redis.", self.redis_up
        )
        yield GaugeMetricFamily(
            "tidegate_keys_file_error",
            "Whether the keys file can't be used, so that its last good keys are still in force.",
            self.keys_file_error,
        )
        yield GaugeMetricFamily(
            "tidegate_unreachable_workers",
            "Members that no gateway has a link to.",
            self.unreachable_workers,
        )
        yield _labelled_gauge(
            "tidegate_unready",
            "Why /ready is 503.",
            label="reason",
            values={reason: reason == self.reason for reason in get_args(Reason)},
        )
        yield _labelled_gauge(
            "tidegate_weight_version_info",
            "The label of the fleet's weights.",
            label="version",
            values={self.version: 1},
        )
        yield _labelled_gauge(
            "tidegate_workers",
            "Members of the fleet.",
            label="state",
            values={state: self.workers.count(state) for state in _WORKER_STATES},
        )


def _labelled_gauge(name: str, help: str, *, label: str, values: Mapping[str, float]) -> Metric:
    family = GaugeMetricFamily(name, help, labels=[label])
    for label_value, value in values.items():
        family.add_metric([label_value], value)
    return family


class GatewayMetrics:
    def __init__(self, inference_paths: Iterable[str]) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self._registry = CollectorRegistry()
        self._requests = Counter(
            "tidegate_requests",
            "Inference requests ended; 499 is a client that left.",
            ["route", "status"],
            registry=self._registry,
        )
        self._requests_with = functools.cache(self._requests.labels)  # which is slow
        self._refusals = Counter(
            "tidegate_refusals",
            "Calls to any route that were answered with an error's status.",
            ["status", "cause"],
            registry=self._registry,
        )
        self._failovers = Counter(
            "tidegate_failovers",
            "Requests that had to leave a worker.",
            ["cause"],
            registry=self._registry,
        )
        self._requeues = Counter(
            "tidegate_requeues",
            "Requests that hadn't started, and moved to a worker with room.",
            registry=self._registry,
        )
        self._tokens = Counter(
            "tidegate_caller_tokens",
            "Tokens of the requests that have ended.",
            ["caller", "kind"],
            registry=self._registry,
        )
        self._tokens_by_caller: dict[str, tuple[Counter, Counter]] = {}
        self._updates = Histogram(
            "tidegate_update_duration_seconds",
            "From an update's start to its end. "
            "Every gateway sees every update: take the max, not the sum.",
            ["outcome"],
            registry=self._registry,
            buckets=_UPDATE_SECONDS,
        )
        dropped_lines = Counter(
            "tidegate_log_lines_dropped",
            "Log lines that standard error did not take.",
            registry=self._registry,
        )
        stderr.on_drop = dropped_lines.inc
        # Prometheus sees no increase in a series that first appears at 1, so the first event of
        # each kind would be missed. The usual series are therefore created now, at 0.
        for cause in ("lost", "handed_over"):
            self._failovers.labels(cause)
        for route in inference_paths:
            for status in (200, 400, 429, 499, 500, 502, 503):
                self._requests.labels(route, status)
        for status, cause in _USUAL_REFUSALS:
            self._refusals.labels(status, cause)
        for outcome in ("committed", "rejected", "failed", "cancelled", "timed_out"):
            self._updates.labels(outcome)

    def request_ended(self, route: str, status: int, moves: Iterable[str]) -> None:
        """`moves` has the cause of each."""
        self._requests_with(route, status).inc()
        for cause in moves:
            (self._requeues if cause == "requeued" else self._failovers.labels(cause)).inc()

    def count_tokens(self, caller: str, prompt: int, output: int) -> None:
        counters = self._tokens_by_caller.get(caller)
        if not counters:
            counters = self._tokens.labels(caller, "prompt"), self._tokens.labels(caller, "output")
            self._tokens_by_caller[caller] = counters
        counters[0].inc(prompt)
        counters[1].inc(output)

    def refused(self, status: int, cause: str) -> None:
        self._refusals.labels(status, cause).inc()

    def update_ended(self, outcome: str, seconds: float) -> None:
        self._updates.labels(outcome).observe(seconds)

    def page(self, fleet: FleetGauges) -> bytes:
        # With --processes the counts are in shared files, so any process can give the sum.
        if "PROMETHEUS_MULTIPROC_DIR" in os.environ:
            shared = MultiProcessCollector(None)  # type: ignore[no-untyped-call]
            return generate_latest(fleet) + generate_latest(shared)
        return generate_latest(fleet) + generate_latest(self._registry)
