"""What is recorded of an inference request once it has ended: its metrics, log line and trace."""

import logging
import time

from starlette.types import Scope

from gateway.api.state import Gateway
from gateway.dispatch.request import LiveRequest
from tidegate.runtime.logs import log_often

log = logging.getLogger("tidegate.request")


def account(
    gateway: Gateway,
    request: LiveRequest,
    scope: Scope,
    status: int,
    failure: dict[str, str | None],
) -> None:
    ended_at = time.monotonic()
    path = scope["path"]
    caller = scope["state"]["access"].caller.name
    timeline = request.timeline
    output = request.output
    choices = output.choices
    prompt_tokens = output.valid.prompt_tokens if choices else 0
    completion_tokens = sum(len(choice.tokens) for choice in choices)
    causes = [move.cause for move in timeline.moves]
    gateway.metrics.request_ended(path, status, causes)
    if timeline.prefills or completion_tokens:
        gateway.metrics.count_tokens(caller, prompt_tokens, completion_tokens)

    seconds = timeline.seconds(ended_at)
    fields = {
        "request_id": request.ids[0],
        "id": request.ids[-1],
        "route": path,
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
        "workers": list(dict.fromkeys(timeline.workers)),
        "moves": len(causes) - causes.count("requeued"),
        "requeues": causes.count("requeued"),
        "seconds": round(ended_at - timeline.arrived_at, 4),
        "queued_seconds": round(seconds.queued, 4),
        "paused_seconds": round(seconds.paused, 4),
        "prefill_seconds": round(seconds.prefill, 4),
        "first_token_seconds": seconds.first_token and round(seconds.first_token, 4),
        "decode_seconds": round(seconds.decode, 4),
    }
    log_often(log, "request", fields)
    if gateway.tracing:
        code = failure.get("code")
        gateway.tracing.request_ended(request, scope, caller, status, code)
