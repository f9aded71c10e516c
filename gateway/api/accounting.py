"""What is recorded of a call once it has ended: its metrics, its log line and its trace."""

import logging
import time
from http import HTTPStatus

from starlette.responses import Response
from starlette.types import Scope

from gateway.api.dialects import DIALECTS
from gateway.api.splits.attempts import chosen_side
from gateway.api.state import Gateway
from gateway.dispatch.request import LiveRequest
from tidegate.runtime.errors import ApiError
from tidegate.runtime.guard import LONGEST_QUOTED_PATH
from tidegate.runtime.logs import log_often

log = logging.getLogger("tidegate.request")

# Set in the scope of a call that has its log line already. It holds the name of its fleet, if any.
_COUNTED_FOR = "tidegate.counted_for"
_LONGEST_CAUSE = 500


def account(
    gateway: Gateway,
    request: LiveRequest,
    scope: Scope,
    status: int,
    failure: dict[str, str | None],
) -> None:
    """For an inference request."""
    path = scope["path"]
    caller = scope["state"]["access"].caller.name
    timeline = request.timeline
    output = request.output
    choices = output.choices
    prompt_tokens = output.valid.prompt_tokens if choices else 0
    completion_tokens = sum(len(choice.tokens) for choice in choices)
    causes = [move.departure for move in timeline.moves]
    fleet = request.fleet
    metrics = gateway.metrics.of(fleet)
    metrics.requests(path, status).inc()
    for cause in causes:
        (metrics.requeues() if cause == "requeued" else metrics.failovers(cause)).inc()
    if timeline.prefills or completion_tokens:
        metrics.tokens(caller, "prompt").inc(prompt_tokens)
        metrics.tokens(caller, "output").inc(completion_tokens)

    fields = {
        "request_id": request.ids[0],
        "id": request.ids[-1],
        "route": path,
        **_fleet_field(gateway, fleet),
        "caller": caller,
        "status": status,
        **failure,
        "finish": sorted({choice.finish_reason for choice in choices if choice.finish_reason}),
        "prompt_tokens": prompt_tokens,
        "cached_tokens": output.cached_tokens(),
        "completion_tokens": completion_tokens,
        "version": (choices[0].label or None) if choices else None,
        "versions": output.versions(),
        "worker": timeline.last_decoder,
        "workers": timeline.workers,
        "moves": len(causes) - causes.count("requeued"),
        "requeues": causes.count("requeued"),
        **timeline.seconds(ended_at=time.monotonic()),
    }
    if choices and output.valid.adapter:
        fields |= {"adapter": output.valid.adapter, "base_versions": output.base_versions()}
    if output.vectors:
        fields |= {"inputs": len(choices), "recomputed": output.vectors.recomputed}
    if chosen := chosen_side(scope):
        fields |= {"model_route": chosen.split, "side": chosen.side}
    log_often(log, "request", fields)
    if gateway.tracing:
        gateway.tracing.request_ended(request, scope, caller, status, failure.get("code"))
    scope[_COUNTED_FOR] = fleet


def answer_error(gateway: Gateway, error: ApiError, scope: Scope) -> Response:
    """For a call to any route that ends in an error's status."""
    path = scope["path"]
    request_id = scope["state"]["request_id"]
    # Codes are never a caller's text, so there are few of them.
    cause = error.code or HTTPStatus(error.status).name.lower()
    fleet = scope.get(_COUNTED_FOR) or scope["state"].get("fleet")
    gateway.metrics.of(fleet).refusals(error.status, cause).inc()
    if _COUNTED_FOR not in scope:
        fields = {
            "request_id": request_id,
            "route": path[:LONGEST_QUOTED_PATH],
            **_fleet_field(gateway, fleet),
            "status": error.status,
            **log_fields(error),
        }
        log.info("refused", extra={"fields": fields})
    for dialect in DIALECTS:
        if dialect.error_stream and path == dialect.path:
            events = dialect.error_stream(error, dict(scope["headers"]))
            if events:
                return Response(events, media_type="text/event-stream")
        if dialect.error_body and f"{path}/".startswith(f"{dialect.path}/"):
            body = dialect.error_body(error, request_id)
            return Response(body, error.status, error.headers, media_type="application/json")
    return error.response()


def _fleet_field(gateway: Gateway, name: str | None) -> dict[str, str | None]:
    """A sole fleet goes without saying."""
    return {"fleet": name if name in gateway.fleets else None} if len(gateway.fleets) > 1 else {}


def log_fields(error: ApiError) -> dict[str, str | None]:
    cause = error.cause[:_LONGEST_CAUSE].encode(errors="replace").decode()
    return {"code": error.code, "cause": cause}
