"""A worker's HTTP routes. Only the probes and /metrics are for anyone but gateways and peers."""

import time

import orjson
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from engine_worker.membership.worker import Worker
from readiness.records import WeightsId, parse_intent
from tidegate.runtime.errors import ApiError, json_response
from tidegate.runtime.guard import BodyLimits, Guard
from tidegate.runtime.keys import Headers, from_another_site, is_loopback, shows_key
from tidegate.runtime.server import connection_of
from tidegate.runtime.worker_settings import WorkerSettings

_OPEN = ("/live", "/health", "/ready", "/metrics")
# A call carries every request that arrived while the last one was in flight.
_LIMITS = BodyLimits(max_bytes=2 << 30, seconds=60)


class _LinkStream:
    def __init__(self, worker: Worker) -> None:
        self._worker = worker

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        worker, id, connection = self._worker, scope["path_params"]["id"], connection_of(scope)
        if not worker.runner.healthy or worker.links.get(id):
            raise ApiError(503, "the engine is stuck, or the link's id is taken")
        await send(
            {
                "type": "http.response.start",
                "status": 200,
                "headers": [(b"content-type", b"application/x-ndjson")],
            }
        )
        if not connection.closed:
            link = worker.links.open(id, connection)
            worker.greet(link)
            await link.closed.wait()


def build_app(worker: Worker, settings: WorkerSettings) -> Guard:
    def guard(path: str, headers: Headers) -> None:
        if path in _OPEN:
            return
        if settings.worker_key and not shows_key(headers, settings.worker_key):
            raise ApiError(401, "this route needs the --worker-key")
        if not settings.worker_key and from_another_site(headers, is_loopback(settings.host)):
            raise ApiError(403, "a server without a key refuses requests from other sites")

    async def commands(request: Request) -> Response:
        link = worker.links.get(request.path_params["id"])
        if not link:
            raise ApiError(404, "no such link")
        call = orjson.loads(request.state.body)
        link.heard_at = time.monotonic()
        if call["number"] > link.commands_seen:
            link.commands_seen = call["number"]
            if call["intent"]:
                worker.view.offer(parse_intent(call["intent"]))
            for name, argument in call["commands"]:
                worker.command(link, name, argument)
        return Response(status_code=204)

    async def live(request: Request) -> Response:
        if worker.runner.stuck:
            raise ApiError(503, f"the engine has been stuck for over {settings.step_timeout:g} s")
        return json_response({"live": True})

    async def ready(request: Request) -> Response:
        """Blind to pauses. A rollout that waits for this never removes the last copy of the weights."""
        state = worker.report().state if worker.runner.healthy else "stuck"
        return json_response(
            {"ready": state == "serving", "state": state}, 200 if state == "serving" else 503
        )

    async def stats(request: Request) -> Response:
        return json_response(worker.stats())

    async def metrics(request: Request) -> Response:
        return Response(generate_latest(worker.metrics), media_type=CONTENT_TYPE_LATEST)

    async def model(request: Request) -> Response:
        return json_response(worker.model.card)

    async def tokenizer(request: Request) -> Response:
        return json_response(worker.model.tokenizer)

    async def weights(request: Request) -> Response:
        wanted = WeightsId(
            request.path_params["generation"], fingerprint=request.path_params["fingerprint"]
        )
        if not worker.updater.can_export(wanted):
            raise ApiError(409, "this worker holds other weights")
        return StreamingResponse(
            worker.updater.export(wanted), media_type="application/octet-stream"
        )

    async def blocks(request: Request) -> Response:
        id, query = (request.path_params["id"], request.path_params["key"]), request.query_params
        try:
            start, end, generation = (
                int(query.get(name, "")) for name in ("start", "end", "generation")
            )
        except ValueError:
            raise ApiError(400, "start, end and generation must be whole numbers") from None
        handoffs = worker.runner.handoffs
        if not handoffs or not handoffs.can_send(
            worker.member, id, generation, query.get("layout", "")
        ):
            raise ApiError(409, "the blocks are gone, or are of other weights or another type")
        return StreamingResponse(
            handoffs.send(worker.member, id, start, end), media_type="application/octet-stream"
        )

    routes = [
        Route("/links/{id}/commands", commands, methods=["POST"]),
        Route("/links/{id}", _LinkStream(worker), methods=["POST"]),
        Route("/links/{id}/blocks/{key:int}", blocks),
        Route("/live", live),
        Route("/health", live),
        Route("/ready", ready),
        Route("/stats", stats),
        Route("/metrics", metrics),
        Route("/model", model),
        Route("/tokenizer", tokenizer),
        Route("/weights/{generation:int}/{fingerprint}", weights),
    ]
    return Guard(routes, guard, _LIMITS)
