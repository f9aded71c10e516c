"""A worker's Prometheus metrics, under vLLM's names where vLLM has one."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from itertools import accumulate

from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)

from engine_worker.backends.stepped.handoff import Handoffs
from engine_worker.scheduling.scheduler import Output, Scheduler
from engine_worker.scheduling.sequence import Sequence
from engine_worker.scheduling.step import BLOCK_SIZE
from tidegate.protocol.sampling import EndReason

_BOUNDS = (
    0.001,
    0.005,
    0.01,
    0.025,
    0.05,
    0.075,
    0.1,
    0.25,
    0.5,
    1,
    2.5,
    5,
    10,
    20,
    40,
    80,
    160,
    640,
    2560,
)
_LABELS = ["model_name", "engine"]


class _Histogram:
    """Observed for every token, where the library's lock and linear search would show."""

    def __init__(self) -> None:
        self.counts = [0] * (len(_BOUNDS) + 1)
        self.sum = 0.0

    def observe(self, seconds: float) -> None:
        self.counts[bisect_left(_BOUNDS, seconds)] += 1
        self.sum += seconds


class WorkerMetrics:
    def __init__(
        self, worker: str, model_name: str, scheduler: Scheduler, handoffs: Handoffs | None
    ) -> None:
        self._labels = [model_name, worker]
        self._scheduler, self._handoffs = scheduler, handoffs
        self._first_token, self._next_token, self._whole = _Histogram(), _Histogram(), _Histogram()
        self._ends: Counter[str] = Counter(dict.fromkeys(("stop", "length", "abort", "error"), 0))
        self._aborts: Counter[str] = Counter(
            dict.fromkeys(("queued", "prefill", "retained", "transfer", "decode", "preempted"), 0)
        )

    def stepped(self, outputs: list[Output], now: float) -> None:
        for sequence, _, extra in outputs:
            if sequence.last_token_at:
                self._next_token.observe(now - sequence.last_token_at)
            # A continuation had its first token elsewhere, and a prefill worker samples none.
            elif extra and "cached_tokens" in extra and not sequence.retains:
                self._first_token.observe(now - sequence.arrived_at)
            sequence.last_token_at = now
            if extra and "finish" in extra:
                self.ended(sequence, extra["finish"], now)

    def ended(self, sequence: Sequence, reason: EndReason, now: float, stage: str = "") -> None:
        if reason != "moved" and not sequence.retains:
            self._ends[reason] += 1
            self._whole.observe(now - sequence.arrived_at)
        if reason == "abort":
            self._aborts[stage] += 1

    def collect(self) -> Iterator[Metric]:
        scheduler, totals, pool = self._scheduler, self._scheduler.totals, self._scheduler.pool
        waiting = scheduler.queued
        for kind, name, value, text in (
            (
                GaugeMetricFamily,
                "num_requests_running",
                len(scheduler.running),
                "Choices in the batch.",
            ),
            (GaugeMetricFamily, "num_requests_waiting", waiting, "Choices in the queue."),
            (
                GaugeMetricFamily,
                "kv_cache_usage_perc",
                pool.used / pool.size,
                "Share of KV blocks held, 0 to 1.",
            ),
            (
                CounterMetricFamily,
                "prompt_tokens",
                totals.prompt_tokens,
                "Prompt tokens, cached or not.",
            ),
            (CounterMetricFamily, "generation_tokens", totals.generated_tokens, "Tokens sampled."),
            (
                CounterMetricFamily,
                "num_preemptions",
                totals.preemptions,
                "Choices preempted for lack of blocks.",
            ),
            (
                CounterMetricFamily,
                "prefix_cache_queries",
                totals.prompt_tokens,
                "Prompt tokens looked up.",
            ),
            (
                CounterMetricFamily,
                "prefix_cache_hits",
                totals.cached_tokens,
                "Prompt tokens found cached.",
            ),
        ):
            family = kind(f"vllm:{name}", text, labels=_LABELS)
            family.add_metric(self._labels, value)
            yield family
        sizes = {
            "block_size": BLOCK_SIZE,
            "num_gpu_blocks": pool.size,
            "kv_cache_size_tokens": pool.size * BLOCK_SIZE,
        }
        info = GaugeMetricFamily(
            "vllm:cache_config_info", "The KV pool's size.", labels=[*_LABELS, *sizes]
        )
        info.add_metric([*self._labels, *map(str, sizes.values())], 1)
        yield info
        retained = GaugeMetricFamily(
            "tidegate_handoffs_retained", "Prompts that await a pull.", labels=_LABELS
        )
        retained.add_metric(self._labels, len(scheduler.retained))
        pulled = CounterMetricFamily(
            "tidegate_handoff_blocks", "KV blocks received.", labels=_LABELS
        )
        pulled.add_metric(self._labels, self._handoffs.received_blocks if self._handoffs else 0)
        yield from (retained, pulled)
        for name, label, counts, text in (
            (
                "tidegate_handoffs",
                "outcome",
                self._handoffs.outcomes if self._handoffs else {},
                "Pulls of a prompt's KV.",
            ),
            ("vllm:request_success", "finished_reason", self._ends, "Choices ended."),
            (
                "tidegate_aborts",
                "stage",
                self._aborts,
                "Choices aborted in the engine, by where they were.",
            ),
        ):
            counter = CounterMetricFamily(name, text, labels=[*_LABELS, label])
            for key, count in counts.items():
                counter.add_metric([*self._labels, key], count)
            yield counter
        for name, histogram, text in (
            (
                "time_to_first_token_seconds",
                self._first_token,
                "From a choice's arrival to its first token.",
            ),
            ("inter_token_latency_seconds", self._next_token, "Between two tokens of a choice."),
            ("e2e_request_latency_seconds", self._whole, "From a choice's arrival to its end."),
        ):
            bounds = [*(str(float(bound)) for bound in _BOUNDS), "+Inf"]
            times = HistogramMetricFamily(f"vllm:{name}", text, labels=_LABELS)
            times.add_metric(
                self._labels,
                list(zip(bounds, accumulate(histogram.counts), strict=True)),
                histogram.sum,
            )
            yield times
