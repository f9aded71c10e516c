"""A worker's Prometheus metrics, under vLLM's names where vLLM has one."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import accumulate, chain

from prometheus_client.core import CounterMetricFamily as Total
from prometheus_client.core import GaugeMetricFamily as Gauge
from prometheus_client.core import HistogramMetricFamily, Metric
from prometheus_client.core import InfoMetricFamily as Info

from engine_worker.membership.backend import Backend, LoadedBackend
from engine_worker.scheduling.queue import Output
from engine_worker.scheduling.sequence import Sequence
from engine_worker.scheduling.step import BLOCK_SIZE
from tidegate.protocol.sampling import EndReason

_SUBSECOND_BOUNDS = (0.001, 0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5)
_BOUNDS = (*_SUBSECOND_BOUNDS, 1, 2.5, 5, 10, 20, 40, 80, 160, 640, 2560)
_END_REASONS = ("stop", "length", "abort", "error")
_STAGES = ("queued", "prefill", "retained", "transfer", "decode", "preempted")
_LATENCIES = {
    "time_to_first_token": "From a choice's arrival to its first token.",
    "inter_token_latency": "Between two tokens of a choice.",
    "e2e_request_latency": "From a choice's arrival to its end.",
    "request_queue_time": (
        "From a choice's arrival to its first step, or to its end if it had none."
    ),
    "request_prefill_time": "From a choice's first step to its first output.",
    "request_decode_time": "From a choice's first output to its end.",
    "request_inference_time": "From a choice's first step to its end.",
}


class _Histogram:
    """Observed for every token, where the library's lock and linear search would show."""

    def __init__(self) -> None:
        self.counts = [0] * (len(_BOUNDS) + 1)
        self.sum = 0.0

    def observe(self, seconds: float) -> None:
        self.counts[bisect_left(_BOUNDS, seconds)] += 1
        self.sum += seconds

    def as_metric(self, name: str, help: str) -> Metric:
        bounds = [str(float(bound)) for bound in _BOUNDS] + ["+Inf"]
        buckets = list(zip(bounds, accumulate(self.counts), strict=True))
        return HistogramMetricFamily(name, help, buckets, self.sum)


class WorkerMetrics:
    def __init__(
        self, worker: str, loaded: LoadedBackend, backend: Backend, engine_name: str
    ) -> None:
        self._labels = {"model_name": loaded.card.name, "engine": worker}
        self._queue = backend.queue
        self._handoffs = backend.handoff_counts
        self._engine_name = engine_name
        self._engine_status = loaded.engine_status
        self._latencies = {name: _Histogram() for name in _LATENCIES}
        self._next_token = self._latencies["inter_token_latency"]
        self._ends: Counter[str] = Counter(dict.fromkeys(_END_REASONS, 0))
        self._aborts: Counter[str] = Counter(dict.fromkeys(_STAGES, 0))
        self._last_token_at: dict[Sequence, float] = {}

    def stepped(self, outputs: list[Output], now: float) -> None:
        for sequence, _, extra in outputs:
            previous = self._last_token_at.get(sequence)
            if previous:
                self._next_token.observe(now - previous)
            # A continuation had its first token elsewhere, and a prefill worker samples none.
            elif extra and "cached_tokens" in extra and not sequence.prefill_only:
                self._latencies["time_to_first_token"].observe(now - sequence.arrived_at)
            self._last_token_at[sequence] = now
            if extra and "finish" in extra:
                self.ended(sequence, extra["finish"], now)

    def ended(self, sequence: Sequence, reason: EndReason, now: float, stage: str = "") -> None:
        self._last_token_at.pop(sequence, None)
        if reason not in ("moved", "requeued") and not sequence.prefill_only:
            self._observe_latencies(sequence, now)
            self._ends[reason] += 1
        if reason == "abort":
            self._aborts[stage] += 1

    def _observe_latencies(self, sequence: Sequence, ended_at: float) -> None:
        latencies = self._latencies
        latencies["e2e_request_latency"].observe(ended_at - sequence.arrived_at)
        started_at = sequence.started_at
        latencies["request_queue_time"].observe((started_at or ended_at) - sequence.arrived_at)
        if started_at:
            latencies["request_inference_time"].observe(ended_at - started_at)
        if started_at and sequence.first_output_at:
            latencies["request_prefill_time"].observe(sequence.first_output_at - started_at)
            latencies["request_decode_time"].observe(ended_at - sequence.first_output_at)

    def collect(self) -> Iterator[Metric]:
        """What prometheus_client asks of a collector."""
        for metric in chain(self._queue_metrics(), self._choice_metrics(), self._engine_metrics()):
            for sample in metric.samples:
                sample.labels.update(self._labels)
            yield metric

    def _queue_metrics(self) -> Iterator[Metric]:
        queue = self._queue
        yield Gauge("vllm:num_requests_running", "Choices in the batch.", len(queue.running))
        yield Gauge("vllm:num_requests_waiting", "Choices in the queue.", queue.queued)
        yield Gauge("vllm:kv_cache_usage_perc", "Share of KV blocks held, 0 to 1.", queue.kv_usage)
        pool = {
            "block_size": str(BLOCK_SIZE),
            "num_gpu_blocks": str(queue.kv_blocks),
            "kv_cache_size_tokens": str(queue.kv_tokens),
        }
        yield Info("vllm:cache_config", "The KV pool's size.", pool)
        totals = queue.totals
        for name, help, value in (
            ("vllm:prompt_tokens", "Prompt tokens, cached or not.", totals.prompt_tokens),
            ("vllm:generation_tokens", "Tokens sampled.", totals.generated_tokens),
            ("vllm:num_preemptions", "Choices preempted for lack of blocks.", totals.preemptions),
            ("vllm:prefix_cache_queries", "Prompt tokens looked up.", totals.prompt_tokens),
            ("vllm:prefix_cache_hits", "Prompt tokens found cached.", totals.cached_tokens),
        ):
            yield Total(name, help, value)

    def _choice_metrics(self) -> Iterator[Metric]:
        yield _totals_by("finished_reason", "vllm:request_success", "Choices ended.", self._ends)
        help = "Choices aborted in the engine, by where they were."
        yield _totals_by("stage", "tidegate_aborts", help, self._aborts)
        retained = len(self._queue.retained)
        handoffs = self._handoffs
        yield Gauge("tidegate_handoffs_retained", "Prompts that await a pull.", retained)
        yield Total("tidegate_handoff_blocks", "KV blocks received.", handoffs.received_blocks)
        help = "Pulls of a prompt's KV."
        yield _totals_by("outcome", "tidegate_handoffs", help, handoffs.outcomes)
        for name, help in _LATENCIES.items():
            yield self._latencies[name].as_metric(f"vllm:{name}_seconds", help)

    def _engine_metrics(self) -> Iterator[Metric]:
        status = self._engine_status()
        engine = {
            "kind": self._engine_name,
            "path": status.path or "",
            "overlap": {True: "on", False: "off", None: ""}[status.overlap],
            "staging": status.staging or "",
        }
        yield Info("tidegate_engine", "How the engine runs.", engine)
        help = "A fast path that the engine does without."
        fallbacks = Gauge("tidegate_engine_fallback", help, labels=["part", "cause"])
        for component, cause in status.fallbacks.items():
            fallbacks.add_metric([component, cause], 1)
        yield fallbacks


def _totals_by(label: str, name: str, help: str, counts: Mapping[str, int]) -> Metric:
    metric = Total(name, help, labels=[label])
    for key, count in counts.items():
        metric.add_metric([key], count)
    return metric
