"""Spans of requests, pauses and updates. Each is made when it has ended, off the tokens' path.

None has a prompt, an output or an error's message, which could quote either.
"""

import logging
import os
import time
from collections.abc import Iterator, Mapping
from importlib.metadata import version
from typing import Any
from urllib.parse import urlsplit

import anyio
from opentelemetry.context import Context
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import SpanKind, StatusCode, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
from opentelemetry.util.re import parse_env_headers

from gateway.dispatch.output import RequestOutput
from gateway.dispatch.request import LiveRequest
from gateway.dispatch.timeline import Stretch, Timeline
from gateway.settings import GatewaySettings
from readiness.records import Intent
from tidegate.runtime.lifetime import Fatal
from tidegate.runtime.threads import in_thread

_FLUSH_SECONDS = 2
_NANOSECONDS_PER_MS = 1_000_000
_TRACE_HEADERS = (b"traceparent", b"tracestate")
_OPERATIONS = {
    **dict.fromkeys(("/v1/chat/completions", "/v1/responses", "/v1/messages"), "chat"),
    **dict.fromkeys(("/classify", "/score", "/rerank"), "score"),
    **dict.fromkeys(("/v1/score", "/v1/rerank", "/v2/rerank"), "score"),
    "/v1/embeddings": "embeddings",
}

Attributes = dict[str, Any]

log = logging.getLogger("tidegate.tracing")

_PROTOCOL_VARIABLES = ("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL")


class Tracing:
    def __init__(self, provider: TracerProvider) -> None:
        self._provider = provider
        self._tracer = provider.get_tracer("tidegate")

    def request_ended(
        self,
        request: LiveRequest,
        scope: Mapping[str, Any],
        caller: str,
        status: int,
        code: str | None,
    ) -> None:
        ended_at = time.monotonic()
        offset = time.time() - ended_at

        def nanoseconds(moment: float) -> int:
            return round((moment + offset) * 1e9)

        output = request.output
        operation = _OPERATIONS.get(scope["path"], "text_completion")
        span = self._tracer.start_span(
            f"{operation} {_model_asked_for(output)}" if output.choices else operation,
            context=_callers_context(scope),
            kind=SpanKind.SERVER,
            start_time=nanoseconds(request.timeline.arrived_at),
        )
        if not span.is_recording():
            return
        span.set_attributes(
            {
                "gen_ai.operation.name": operation,
                "gen_ai.provider.name": "tidegate",
                "http.request.method": "POST",
                "http.route": scope["path"],
                "http.response.status_code": status,
                "tidegate.request_id": request.ids[0],
                "tidegate.caller": caller,
                **({"tidegate.fleet": request.fleet} if request.fleet else {}),
                **(_generation(request) if output.choices else {}),
            }
        )
        if status != 200:
            span.set_attribute("error.type", code or str(status))
        if status >= 500:
            span.set_status(StatusCode.ERROR)

        inside = set_span_in_context(span)
        for name, stretch, attributes in _phases(request.timeline, ended_at):
            if stretch.worker:
                attributes = attributes | {"tidegate.worker": stretch.worker}
            start = nanoseconds(stretch.start)
            phase = self._tracer.start_span(name, inside, attributes=attributes, start_time=start)
            phase.end(nanoseconds(stretch.end))
        span.end(nanoseconds(ended_at))

    def pause_ended(self, fleet: str, began: Intent, now: Intent) -> None:
        attributes = {
            "tidegate.fleet": fleet,
            "tidegate.pause.mode": began.pause,
            "tidegate.pause.sleep": bool(began.sleep),
        }
        self._between_epochs("pause", began.epoch, now.pause_epoch, attributes)

    def update_ended(self, fleet: str, intent: Intent) -> None:
        outcome = intent.outcome
        assert outcome
        attributes = {
            "tidegate.fleet": fleet,
            "tidegate.update.id": outcome.update,
            "tidegate.update.result": outcome.result,
            "tidegate.weight_version": intent.weights.version,
        }
        failed = outcome.result not in ("committed", "cancelled")
        self._between_epochs("update", outcome.update, intent.epoch, attributes, failed=failed)

    async def flush(self) -> None:
        with anyio.move_on_after(_FLUSH_SECONDS):
            await in_thread(self._provider.force_flush)

    def _between_epochs(
        self, name: str, start: int, end: int, attributes: Attributes, *, failed: bool = False
    ) -> None:
        """An epoch is a time by Redis's clock, in milliseconds."""
        start_time = start * _NANOSECONDS_PER_MS
        span = self._tracer.start_span(
            name, Context(), attributes=attributes, start_time=start_time
        )
        if failed:
            span.set_status(StatusCode.ERROR)
        span.end(end * _NANOSECONDS_PER_MS)


def _callers_context(scope: Mapping[str, Any]) -> Context:
    headers = {
        name.decode(): value.decode("latin-1")
        for name, value in scope["headers"]
        if name in _TRACE_HEADERS
    }
    return TraceContextTextMapPropagator().extract(headers)


def _model_asked_for(output: RequestOutput) -> str:
    """It may be an alias."""
    return output.valid.model_name or output.valid.adapter or output.model.card.name


def _generation(request: LiveRequest) -> Attributes:
    output = request.output
    sampling = output.valid.sampling
    choices = output.choices
    attributes: Attributes = {
        "gen_ai.request.model": _model_asked_for(output),
        "gen_ai.response.id": request.ids[-1],
        "gen_ai.response.model": output.valid.adapter or output.model.card.name,
        "gen_ai.usage.input_tokens": output.valid.prompt_tokens,
        "tidegate.weight_versions": output.versions(),
        "tidegate.workers": request.timeline.workers,
    }
    if output.valid.pooled:
        return attributes | {"tidegate.inputs": len(choices)}
    attributes |= {
        "gen_ai.request.max_tokens": sampling.max_tokens,
        "gen_ai.request.temperature": sampling.temperature,
        "gen_ai.request.top_p": sampling.top_p,
        "gen_ai.request.choice.count": output.valid.n,
        "gen_ai.response.finish_reasons": [
            each.finish_reason for each in choices if each.finish_reason
        ],
        "gen_ai.usage.cache_read.input_tokens": output.cached_tokens(),
        "gen_ai.usage.output_tokens": sum(len(choice.tokens) for choice in choices),
        "gen_ai.usage.reasoning.output_tokens": sum(choice.reasoning_tokens for choice in choices),
    }
    if output.valid.adapter:
        attributes["tidegate.base_versions"] = output.base_versions()
    return attributes


def _phases(timeline: Timeline, ended_at: float) -> Iterator[tuple[str, Stretch, Attributes]]:
    if timeline.dispatched_at is None:
        return
    waiting_since = timeline.dispatched_at
    for prefill in timeline.prefills:
        yield "queued", Stretch(waiting_since, prefill.start), {}
        yield "prefill", prefill, {}
        waiting_since = prefill.end
    if not timeline.prefills:
        yield "queued", Stretch(waiting_since, timeline.first_token_at or ended_at), {}
    if timeline.first_token_at:
        yield "decode", Stretch(timeline.first_token_at, ended_at), {}
    for pause in timeline.pauses.within(timeline.dispatched_at, ended_at):
        yield "paused", pause, {}
    for move in timeline.moves:
        name = "requeue" if move.departure == "requeued" else "failover"
        gap = Stretch(move.left_at, move.resumed_at or ended_at, move.worker)
        yield name, gap, {"tidegate.move.cause": move.departure}


def open_provider(settings: GatewaySettings) -> TracerProvider:
    """It sends spans by OTLP over HTTP from a thread, and drops them if the collector is away."""
    protocol = next(filter(None, map(os.environ.get, _PROTOCOL_VARIABLES)), "http/protobuf")
    if protocol != "http/protobuf":
        log.warning(f"traces go as http/protobuf, usually to port 4318, and not as {protocol}")
    endpoint = settings.otlp_traces_endpoint
    if endpoint and not urlsplit(endpoint).path.strip("/"):
        endpoint = f"{endpoint.rstrip('/')}/v1/traces"

    ours = {
        "service.name": "tidegate",
        "service.version": version("tidegate"),
    }
    if len(settings.fleet_names) == 1:
        ours["tidegate.fleet"] = settings.fleet
    logging.getLogger(parse_env_headers.__module__).addFilter(_hide_header)
    resource = Resource.create(ours).merge(OTELResourceDetector().detect())
    try:
        provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(endpoint)))
    except ValueError as error:
        raise Fatal(f"an OTEL_ variable is wrong: {error}") from None
    return provider


def _hide_header(warning: logging.LogRecord) -> bool:
    """The SDK would quote a malformed header, which usually holds the collector's key."""
    warning.msg = "a header in an OTEL_ variable is not name=value, URL-encoded, and is left out"
    warning.args = ()
    return True
