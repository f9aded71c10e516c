"""The series that compare the sides of each split."""

from collections.abc import Iterable

from prometheus_client import CollectorRegistry, Counter, Histogram

from gateway.api.splits.table import Split
from gateway.api.validation.side_choice import Chosen
from gateway.dispatch.request import LiveRequest

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 120, 300)
_USUAL_STATUSES = (200, 400, 499, 500, 503)
# A series lasts as long as its process, even if its split is deleted.
_MOST_SIDES = 1000
_PAST_THE_LIMIT = ("(other)", "(other)")


class SplitMetrics:
    def __init__(self, registry: CollectorRegistry) -> None:
        side = ["route", "model"]
        self._sides: set[tuple[str, str]] = set()
        self._requests = Counter(
            "tidegate_route_requests",
            "Requests for a route that have ended, by the side that had them last.",
            [*side, "status"],
            registry=registry,
        )
        self._yields = Counter(
            "tidegate_route_yields",
            "Requests that went to another side, since this one was not ready.",
            side,
            registry=registry,
        )
        self._tokens = Counter(
            "tidegate_route_tokens",
            "Tokens of a route's requests that have ended.",
            [*side, "kind"],
            registry=registry,
        )
        self._first_token = Histogram(
            "tidegate_route_first_token_seconds",
            "From a request's arrival at a side to its first token.",
            side,
            registry=registry,
            buckets=_SECONDS,
        )
        self._duration = Histogram(
            "tidegate_route_request_seconds",
            "From a request's arrival at a side to its end, if it succeeded.",
            side,
            registry=registry,
            buckets=_SECONDS,
        )

    def begin_at_zero(self, splits: Iterable[Split]) -> None:
        """Prometheus sees no increase in a series that first appears at 1."""
        for split in splits:
            for side in split.sides:
                self._labels(split.name, side.model)

    def count_yield(self, split: str, side: str) -> None:
        self._yields.labels(*self._labels(split, side)).inc()

    def count_request(
        self, chosen: Chosen, request: LiveRequest, status: int, ended_at: float
    ) -> None:
        labels = self._labels(chosen.split, chosen.side)
        timeline = request.timeline
        output = request.output
        self._requests.labels(*labels, status).inc()
        if status == 200:
            self._duration.labels(*labels).observe(ended_at - timeline.arrived_at)
        if timeline.first_token_at:
            self._first_token.labels(*labels).observe(timeline.first_token_at - timeline.arrived_at)
        output_tokens = sum(len(choice.tokens) for choice in output.choices)
        if timeline.prefills or output_tokens:
            self._tokens.labels(*labels, "prompt").inc(output.valid.prompt_tokens)
            self._tokens.labels(*labels, "output").inc(output_tokens)

    def _labels(self, split: str, side: str) -> tuple[str, str]:
        labels = (split, side)
        if labels in self._sides:
            return labels
        if len(self._sides) >= _MOST_SIDES:
            return _PAST_THE_LIMIT
        self._sides.add(labels)
        self._yields.labels(*labels)
        for status in _USUAL_STATUSES:
            self._requests.labels(*labels, status)
        return labels
