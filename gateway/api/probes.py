"""Routes that only look: the probes, /status and /metrics."""

import asyncio
from typing import Any

import orjson
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from gateway.api.state import Gateway
from gateway.metrics import FleetGauges, merge_pages
from readiness.records import Report
from tidegate.runtime.errors import ApiError, json_response

_WORKER_SECONDS = 1.5
_COUNTS = ("running", "waiting", "kv_blocks_used", "prefilled_tokens", "generated_tokens")


def probe_routes(gateway: Gateway) -> list[Route]:
    workers, view = gateway.workers, gateway.view

    async def live(request: Request) -> Response:
        return json_response({"live": True})

    async def health(request: Request) -> Response:
        if not (
            workers.started
            and workers.model
            and any(link.report for link in workers.links.values())
        ):
            raise ApiError(
                503,
                "no worker has its model loaded" if workers.started else "the gateway is starting",
            )
        return json_response({"healthy": True})

    async def ready(request: Request) -> Response:
        reason = await gateway.why_unready()
        return json_response({"ready": not reason, "reason": reason}, 503 if reason else 200)

    async def metrics(request: Request) -> Response:
        reason, intent = await gateway.why_unready(), view.intent
        states = [str(member.state) for member in workers.members()]
        page = gateway.metrics.page(
            FleetGauges(reason, bool(intent.pause), view.redis_up, intent.weights.version, states)
        )
        if request.query_params.get("scope") != "gateway":
            links = [link for link in workers.links.values() if link.report]
            page += merge_pages(
                filter(
                    None,
                    await asyncio.gather(
                        *(link.get("/metrics", _WORKER_SECONDS) for link in links)
                    ),
                )
            )
        return Response(page, media_type=CONTENT_TYPE_LATEST)

    return [
        Route("/live", live),
        Route("/health", health),
        Route("/ping", health, methods=["GET", "POST"]),
        Route("/ready", ready),
        Route("/metrics", metrics),
    ]


def status_route(gateway: Gateway) -> Route:
    async def describe(member: Report) -> dict[str, Any]:
        link = gateway.workers.links.get(member.id)
        stats = await link.get("/stats", _WORKER_SECONDS) if link else None
        staging = member.staging
        return {
            "id": member.id,
            "url": member.url,
            "role": member.role,
            "state": member.state,
            "weight_version": member.version,
            "epoch": member.epoch,
            "frozen": member.frozen,
            "error": member.error or (link and link.error),
            "staged": staging
            and {
                "tensors": staging.tensors,
                "total": staging.total,
                "done": bool(staging.fingerprint),
            },
            **(orjson.loads(stats) if stats else dict.fromkeys(_COUNTS)),
        }

    async def status(request: Request) -> Response:
        reason, intent = await gateway.why_unready(), gateway.view.intent
        update = intent.update
        return json_response(
            {
                "ready": not reason,
                "reason": reason,
                "epoch": intent.epoch,
                "model": intent.model and intent.model.name,
                "pause": intent.pause,
                "weight_version": intent.weights.version,
                "update": update
                and {"id": update.id, "parts": len(update.parts), "committing": update.commit},
                "last_update": intent.outcome,
                "redis_up": gateway.view.redis_up,
                "gateway_requests": len(gateway.requests),
                "workers": await asyncio.gather(
                    *map(describe, sorted(gateway.workers.members(), key=lambda m: m.id))
                ),
            }
        )

    return Route("/status", status)
