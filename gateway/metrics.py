"""What a gateway counts for Prometheus. Its gauges are read at each scrape, in api/probes.py."""

import functools
import os
from collections.abc import Iterable

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Histogram,
    disable_created_metrics,
    generate_latest,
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


class GatewayMetrics:
    def __init__(self, inference_paths: Iterable[str]) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self._registry = CollectorRegistry()
        counter = functools.partial(Counter, registry=self._registry)
        requests = counter(
            "tidegate_requests",
            "Inference requests ended; 499 is a client that left.",
            ["route", "status"],
        )
        self.refusals = counter(
            "tidegate_refusals",
            "Calls to any route that were answered with an error's status.",
            ["status", "cause"],
        )
        self.failovers = counter(
            "tidegate_failovers", "Requests that had to leave a worker.", ["cause"]
        )
        self.requeues = counter(
            "tidegate_requeues", "Requests that hadn't started, and moved to a worker with room."
        )
        tokens = counter(
            "tidegate_caller_tokens", "Tokens of the requests that have ended.", ["caller", "kind"]
        )
        stored = counter(
            "tidegate_stored_responses", "Responses that were to be stored.", ["outcome"]
        )
        self.stored_responses = {
            outcome: stored.labels(outcome) for outcome in ("stored", "full", "unavailable")
        }
        self.updates = Histogram(
            "tidegate_update_duration_seconds",
            "From an update's start to its end. "
            "Every gateway sees every update: take the max, not the sum.",
            ["outcome"],
            registry=self._registry,
            buckets=_UPDATE_SECONDS,
        )
        stderr.on_drop = counter(
            "tidegate_log_lines_dropped", "Log lines that standard error did not take."
        ).inc
        # Every request needs these series, and looking one up by its labels is slow.
        self.requests_with = functools.cache(requests.labels)
        self.tokens_with = functools.cache(tokens.labels)
        # Prometheus sees no increase in a series that first appears at 1, so the first event of
        # each kind would be missed. The usual series are therefore created now, at 0.
        for cause in ("lost", "handed_over"):
            self.failovers.labels(cause)
        for route in inference_paths:
            for status in (200, 400, 429, 499, 500, 502, 503):
                requests.labels(route, status)
        for status, cause in _USUAL_REFUSALS:
            self.refusals.labels(status, cause)
        for outcome in ("committed", "rejected", "failed", "cancelled", "timed_out"):
            self.updates.labels(outcome)

    def page(self) -> bytes:
        # With --processes the counts are in shared files, so any process can give the sum.
        if "PROMETHEUS_MULTIPROC_DIR" in os.environ:
            return generate_latest(MultiProcessCollector(None))  # type: ignore[no-untyped-call]
        return generate_latest(self._registry)
