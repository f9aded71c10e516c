"""A worker's HTTP routes. All but the probes and /metrics are for gateways and peers."""

import asyncio
import hashlib
import os
import time
from dataclasses import asdict, dataclass
from functools import partial

import orjson
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from engine_worker.checkpoints.tensor import WeightsError
from engine_worker.membership.backend import BlockRequest
from engine_worker.membership.images import ImageTexts
from engine_worker.membership.links import Link
from engine_worker.membership.upload_routes import (
    ADAPTER_UPLOAD,
    HoldAdapter,
    adapter_response,
    send_upload,
)
from engine_worker.membership.worker import Worker
from engine_worker.updates.samples import sample_of
from readiness.changes.adapters import lacks_adapters
from readiness.records import WeightsId
from tidegate.protocol import wire
from tidegate.protocol.commands import decode_call
from tidegate.protocol.image_files import MOST_PIXELS
from tidegate.protocol.messages import Acknowledged, NewIntent
from tidegate.runtime.connection import connection_of
from tidegate.runtime.errors import ApiError, json_response
from tidegate.runtime.guard import BodyLimits, Guard
from tidegate.runtime.keys import Headers, from_another_site, is_loopback, shows_key
from tidegate.runtime.threads import in_thread
from tidegate.runtime.worker_settings import WorkerSettings

_OPEN_PATHS = ("/live", "/health", "/ready", "/metrics")
_UPLOAD = "/links/{id}/upload"
# One call of commands may carry many large requests, over a slow link.
_LIMITS = BodyLimits(max_bytes=2 << 30, seconds=3600)


def build_app(worker: Worker, settings: WorkerSettings) -> Guard:
    def check_access(route: str, headers: Headers) -> None:
        if route in _OPEN_PATHS:
            return
        if settings.worker_key and not shows_key(headers, settings.worker_key):
            worker.reporter.note_wrong_key()
            raise ApiError(401, "this route needs the --worker-key")
        if not settings.worker_key and from_another_site(headers, is_loopback(settings.host)):
            raise ApiError(403, "a server without a key refuses requests from other sites")

    image_text = worker.loaded.image_text
    handlers = _Handlers(worker, settings, ImageTexts(image_text) if image_text else None)
    routes = [
        # For gateways
        Route(_UPLOAD, _TakeUpload(worker), methods=["POST"]),
        Route("/links/{id}", _OpenLink(worker), methods=["POST"]),
        Route("/links/{id}/images/{key:int}/{digest}", handlers.take_image, methods=["PUT"]),
        Route("/image-text", handlers.image_text),
        Route("/model", partial(_constant, worker.loaded.card)),
        Route("/tokenizer", partial(_constant, worker.loaded.tokenizer)),
        Route("/config", partial(_constant, worker.boot_config)),
        Route("/stats", handlers.stats),
        Route("/weights/{generation:int}/{fingerprint}/sample", handlers.sample),
        Route(ADAPTER_UPLOAD, HoldAdapter(worker), methods=["PUT"]),
        # For peers
        Route(ADAPTER_UPLOAD, partial(send_upload, worker)),
        Route("/adapters/{fingerprint}", handlers.adapter),
        Route("/links/{id}/blocks/{key:int}", handlers.blocks),
        Route("/weights/{generation:int}/{fingerprint}", handlers.weights),
        Route("/weights/{generation:int}/{fingerprint}/save", handlers.save, methods=["POST"]),
        # For anyone
        Route("/live", handlers.live),
        Route("/health", handlers.live),
        Route("/ready", handlers.ready),
        Route("/metrics", handlers.metrics),
    ]
    streamed = (_UPLOAD, ADAPTER_UPLOAD)
    return Guard(routes, check_access, _LIMITS, reads_own_body=lambda route: route in streamed)


@dataclass
class _OpenLink:
    """The endless response. The link writes to its connection directly."""

    worker: Worker

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        worker = self.worker
        request = Request(scope)
        id = request.path_params["id"]
        try:
            wire.check_version(request.headers)
        except wire.NoCommonVersion as error:
            raise ApiError(409, str(error)) from None
        if not worker.backend.healthy or worker.links.get(id):
            raise ApiError(503, "the engine is stuck, or the link's id is taken")
        headers = {"content-type": "application/x-ndjson", wire.VERSION_HEADER: wire.VERSION}
        raw_headers = [(name.encode(), value.encode()) for name, value in headers.items()]
        await send({"type": "http.response.start", "status": 200, "headers": raw_headers})
        connection = connection_of(scope)
        if not connection.closed:
            link = worker.links.open(id, connection)
            link.send(NewIntent(worker.member.intent))
            link.send(worker.reporter.heartbeat())
            worker.reporter.send_room()
            worker.reporter.announce()
            await link.closed.wait()


@dataclass
class _TakeUpload:
    """A gateway's calls, each a line of a body that never ends. `_LIMITS` hold for each call."""

    worker: Worker

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        link = self.worker.links.get(scope["path_params"]["id"])
        if not link:
            raise ApiError(404, "no such link")
        link.replace_upload(connection_of(scope))
        splitter = wire.LineSplitter()
        call_began = 0.0
        while True:
            message = await receive()
            if not message.get("more_body"):
                break
            link.silent_heartbeats = 0  # a large call may take longer than a lease
            if splitter.unfinished_bytes:
                _LIMITS.check_time(time.monotonic() - call_began)
            lines = splitter.push(message["body"])
            if lines or splitter.unfinished_bytes == len(message["body"]):
                call_began = time.monotonic()
            await self._take_calls(lines, link)
            _LIMITS.check_size(splitter.unfinished_bytes)
        if message["type"] == "http.request":
            await Response(status_code=204)(scope, receive, send)

    async def _take_calls(self, lines: list[bytes], link: Link) -> None:
        while lines and not link.closed.is_set():
            _LIMITS.check_size(len(lines[0]))
            self._carry_out(lines.pop(0), link)
            link.send(Acknowledged(link.last_call))
            await asyncio.sleep(0)  # calls that have piled up must not hold up the steps

    def _carry_out(self, body: bytes, link: Link) -> None:
        try:
            call = decode_call(body)
        except ValueError as error:
            raise ApiError(400, f"the call is malformed: {wire.describe(error)}") from None
        if call.number > link.last_call:
            link.last_call = call.number
            if call.intent:
                self.worker.view.learn(call.intent)
            for command in call.commands:
                self.worker.commands.handle(link, command)


async def _constant(value: object, request: Request) -> Response:
    return json_response(value)


@dataclass
class _Handlers:
    worker: Worker
    settings: WorkerSettings
    image_texts: ImageTexts | None

    async def take_image(self, request: Request) -> Response:
        path = request.path_params
        file = request.state.body
        if await asyncio.to_thread(lambda: hashlib.sha256(file).hexdigest()) != path["digest"]:
            raise ApiError(400, "the file has another digest")
        self.worker.commands.image_files.receive((path["id"], path["key"]), path["digest"], file)
        return Response(status_code=204)

    async def image_text(self, request: Request) -> Response:
        if not self.image_texts:
            raise ApiError(409, "this worker takes no images")
        try:
            width, height = (int(request.query_params[name]) for name in ("width", "height"))
        except (KeyError, ValueError):
            raise ApiError(400, "width and height must be whole numbers") from None
        if width < 1 or not 0 < width * height <= MOST_PIXELS:
            raise ApiError(400, f"an image has from 1 to {MOST_PIXELS} pixels")
        return json_response(await self.image_texts.of_size(width, height))

    async def stats(self, request: Request) -> Response:
        queue = self.worker.member.queue
        counts = {
            "pid": os.getpid(),
            "running": len(queue.running),
            "waiting": queue.queued,
            "retained": len(queue.retained),
            "kv_blocks_used": queue.kv_blocks_used,
            "kv_blocks": queue.kv_blocks,
            "kv_tokens": queue.kv_tokens,
            "state_slots_used": queue.state_slots_used,
            "prefilled_tokens": queue.totals.prefilled_tokens,
            "generated_tokens": queue.totals.generated_tokens,
            "engine": {"name": self.settings.engine, **asdict(self.worker.loaded.engine_status())},
        }
        return json_response(counts)

    def _held_weights(self, request: Request) -> WeightsId:
        path = request.path_params
        wanted = WeightsId(path["generation"], fingerprint=path["fingerprint"])
        if not self.worker.updater.can_export(wanted):
            raise ApiError(409, "this worker holds other weights, or can't read its engine's")
        return wanted

    async def weights(self, request: Request) -> Response:
        with_tower = "tower" in request.query_params
        pieces = self.worker.updater.export(self._held_weights(request), with_tower=with_tower)
        return StreamingResponse(pieces, media_type="application/octet-stream")

    async def sample(self, request: Request) -> Response:
        self._held_weights(request)
        loaded = self.worker.loaded
        name = request.query_params.get("name", "")
        sample = await in_thread(lambda: sample_of(name, loaded.weight_holder, loaded.spec))
        self._held_weights(request)  # or a commit has come between
        return json_response(sample)

    async def save(self, request: Request) -> Response:
        wanted = self._held_weights(request)
        path = orjson.loads(request.state.body)["path"]
        try:
            saved = await in_thread(lambda: self.worker.updater.save(wanted, path))
        except WeightsError as error:
            status = 400 if self.worker.updater.can_export(wanted) else 409
            raise ApiError(status, str(error)) from error
        return json_response(saved)

    async def adapter(self, request: Request) -> Response:
        held = self.worker.member.adapters
        prepared = held and held.with_fingerprint(request.path_params["fingerprint"])
        if not prepared:
            raise ApiError(404, "this worker holds no such adapter")
        return await adapter_response(prepared.files)

    async def blocks(self, request: Request) -> Response:
        query = request.query_params
        try:
            wanted = BlockRequest(
                id=(request.path_params["id"], request.path_params["key"]),
                start=int(query.get("start", "")),
                end=int(query.get("end", "")),
                generation=int(query.get("generation", "")),
                layout=query.get("layout", ""),
            )
        except ValueError:
            raise ApiError(400, "start, end and generation must be whole numbers") from None
        pieces = self.worker.backend.send_blocks(wanted)
        if pieces is None:
            raise ApiError(409, "the blocks are gone, or are of other weights or another type")
        return StreamingResponse(pieces, media_type="application/octet-stream")

    async def live(self, request: Request) -> Response:
        if self.worker.backend.stuck:
            timeout = self.settings.step_timeout
            raise ApiError(503, f"the engine has been stuck for over {timeout:g} s")
        return json_response({"live": True})

    async def ready(self, request: Request) -> Response:
        """Whether it holds the fleet's weights and adapters, and gateways reach it, paused or not.

        A Kubernetes rolling update waits for this, so it never removes their last copy.
        """
        report = self.worker.reporter.report()
        state: str = "unreachable" if report.unreachable else report.state
        if state == "serving" and lacks_adapters(report, self.worker.view.snapshot):
            state = "stale"
        if not self.worker.backend.healthy:
            state = "stuck"
        serving = state == "serving"
        return json_response({"ready": serving, "state": state}, 200 if serving else 503)

    async def metrics(self, request: Request) -> Response:
        return Response(generate_latest(self.worker.metrics), media_type=CONTENT_TYPE_LATEST)
