"""The inference routes: a request from its body to its last byte."""

import asyncio
import logging
import secrets
import time

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from gateway.api.dialects.chat import ChatReply
from gateway.api.dialects.completions import CompletionReply
from gateway.api.dialects.generate import GenerateReply
from gateway.api.events import EventStream, ThreadedEventStream
from gateway.api.offload import INLINE_BYTES, Job
from gateway.api.planning import check_model
from gateway.api.reply import Json, Reply
from gateway.api.state import Gateway
from gateway.dispatch.request import LiveRequest
from gateway.valid_request import ValidRequest
from tidegate.runtime.errors import ApiError, json_response
from tidegate.runtime.server import connection_of

log = logging.getLogger("tidegate.request")

CLIENT_LEFT = 499
_MAX_UNKNOWN_NAMES = 1000
_INLINE_SCORES = 2000


class _Inference:
    def __init__(self, gateway: Gateway, kind: type[Reply]) -> None:
        self._gateway, self._kind = gateway, kind
        self._unknown: set[str] = set()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        gateway, connection, began = self._gateway, connection_of(scope), time.monotonic()
        ids = [scope["state"]["request_id"], self._kind.id_prefix + secrets.token_hex(16)]
        request = LiveRequest(ids, gateway.workers, gateway.settings)
        gateway.requests.add(request)

        def left() -> None:
            if request.open:
                request.fail(ApiError(CLIENT_LEFT, "the client left"))

        connection.on_close = left
        if connection.closed:
            left()
        status = 500
        try:
            await self._serve(request, scope, send)
            status = request.error.status if request.error else 200
        except ApiError as error:
            status = error.status
            if status != CLIENT_LEFT:
                raise
        finally:
            if connection.on_close is left:  # else the connection's next request has begun
                connection.on_close = None
            request.close()
            gateway.requests.discard(request)
            self._account(request, scope["path"], status, time.monotonic() - began)

    async def _serve(self, request: LiveRequest, scope: Scope, send: Send) -> None:
        gateway, connection, body = self._gateway, connection_of(scope), scope["state"].pop("body")
        if gateway.closing:
            raise ApiError(503, "this gateway is shutting down", code="draining")
        model = gateway.model()
        plan: ValidRequest
        if len(body) <= INLINE_BYTES:
            plan = gateway.offload.inline(self._kind.job, body, model)
        else:
            plan = await request.prepared(gateway.offload.start(self._kind.job, body, model))
        del body
        self._log_unknown(plan.unknown_fields)
        if plan.request_id:
            request.ids[-1] = plan.request_id
        reply = self._kind(
            request.ids[-1], plan, model, lambda: gateway.view.intent.weights.version
        )
        if not plan.reply.stream:
            request.begin(plan, model, None)
            await request.run()
            rivals = (plan.sampling.logprobs or 0) + 1
            scores = plan.prompt_scores + sum(
                len(choice.scores) * rivals + 8 for choice in request.choices
            )
            whole = (
                reply.whole(request.choices)
                if scores < _INLINE_SCORES
                else await asyncio.to_thread(reply.whole, request.choices)
            )
            headers = [
                (b"content-type", b"application/json"),
                (b"content-length", b"%d" % len(whole)),
            ]
            connection.cork()
            await send({"type": "http.response.start", "status": 200, "headers": headers})
            await send({"type": "http.response.body", "body": whole})
            return
        kind = EventStream if plan.prompt_scores < _INLINE_SCORES else ThreadedEventStream
        stream = kind(
            reply, connection, scope["http_version"] != "1.0", gateway.settings.keepalive_interval
        )
        request.begin(plan, model, stream.show)
        await request.run(until_accepted=True)
        try:
            connection.cork()
            await stream.open(send)
            if request.open or kind is ThreadedEventStream:
                connection.uncork()
            await request.run()
            last = reply.closing_events(request.choices)
        except ApiError as error:
            if error.status == CLIENT_LEFT:
                raise
            last = b"data: " + error.body() + b"\n\n"
        finally:
            await stream.close()
        connection.cork()
        await send({"type": "http.response.body", "body": last + b"data: [DONE]\n\n"})

    def _log_unknown(self, names: list[str]) -> None:
        for name in names:
            if name not in self._unknown and len(self._unknown) < _MAX_UNKNOWN_NAMES:
                self._unknown.add(name)
                log.warning("ignoring an unknown field", extra={"fields": {"field": name}})

    def _account(self, request: LiveRequest, path: str, status: int, seconds: float) -> None:
        self._gateway.metrics.request_ended(path, status, request.losses, request.handovers)
        choices = request.choices
        fields = {
            "request_id": request.ids[0],
            "id": request.ids[-1],
            "route": path,
            "status": status,
            "finish": sorted({choice.finish for choice in choices if choice.finish}),
            "prompt_tokens": sum(map(len, request.plan.prompts)) if choices else 0,
            "completion_tokens": sum(len(choice.tokens) for choice in choices),
            "version": choices[0].version if choices else None,
            "worker": request.worker,
            "moves": request.losses + request.handovers,
            "seconds": round(seconds, 4),
        }
        log.info("request", extra={"fields": fields})


def inference_routes(gateway: Gateway) -> list[Route]:
    def card() -> Json:
        served = gateway.model().card
        return {
            "id": served.name,
            "object": "model",
            "created": gateway.started_at,
            "owned_by": "tidegate",
            "max_model_len": served.max_model_len,
        }

    async def models(request: Request) -> Response:
        return json_response({"object": "list", "data": [card()]})

    async def model(request: Request) -> Response:
        check_model(request.path_params["id"], gateway.model().card)
        return json_response(card())

    def text_route(job: Job) -> Route:
        async def answer(request: Request) -> Response:
            work = gateway.offload.start(job, request.state.body, gateway.model())
            connection = connection_of(request.scope)
            connection.on_close = work.cancel
            if connection.closed:
                work.cancel()
            await asyncio.wait([work])
            connection.on_close = None
            if work.cancelled():
                return Response(status_code=CLIENT_LEFT)
            return Response(work.result(), media_type="application/json")

        return Route(f"/{job}", answer, methods=["POST"])

    return [
        Route("/v1/chat/completions", _Inference(gateway, ChatReply), methods=["POST"]),
        Route("/v1/completions", _Inference(gateway, CompletionReply), methods=["POST"]),
        Route("/inference/v1/generate", _Inference(gateway, GenerateReply), methods=["POST"]),
        Route("/v1/models", models),
        Route("/v1/models/{id:path}", model),
        text_route("tokenize"),
        text_route("detokenize"),
    ]
