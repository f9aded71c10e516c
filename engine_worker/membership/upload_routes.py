"""The routes by which a worker takes a trainer's adapter from a gateway, and gives it to peers."""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import dataclass

from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from engine_worker.checkpoints.tensor import WeightsError
from engine_worker.membership.links import Link
from engine_worker.membership.worker import Worker
from engine_worker.updates.uploads import ArrivingAdapter
from tidegate.runtime.errors import ApiError
from tidegate.runtime.guard import BodyLimits, announced_size, body_in_pieces
from tidegate.runtime.threads import in_thread
from tidegate.transfer.adapter_files import MOST_BYTES, AdapterBody, LoraFiles

ADAPTER_UPLOAD = "/links/{id}/adapters/{upload}"
_LIMITS = BodyLimits(MOST_BYTES, seconds=3600)


@dataclass
class HoldAdapter:
    """The response never ends. The adapter is kept until the gateway hangs up, or is lost."""

    worker: Worker

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        link = self.worker.links.get(request.path_params["id"])
        if not link:
            raise ApiError(404, "no such link")
        with self.worker.uploads.holding(request.path_params["upload"], await _receive(request)):
            await send({"type": "http.response.start", "status": 200, "headers": []})
            await _until_gateway_leaves(receive, link)


async def _receive(request: Request) -> LoraFiles:
    adapter = ArrivingAdapter(announced_size(request, _LIMITS))
    async for piece in body_in_pieces(request, _LIMITS):
        adapter.add(piece)
    try:
        return await in_thread(adapter.files)
    except WeightsError as error:
        raise ApiError(400, str(error)) from None


async def _until_gateway_leaves(receive: Receive, link: Link) -> None:
    hang_up = asyncio.ensure_future(receive())
    link_closed = asyncio.ensure_future(link.closed.wait())
    try:
        await asyncio.wait([hang_up, link_closed], return_when=asyncio.FIRST_COMPLETED)
    finally:
        hang_up.cancel()
        link_closed.cancel()


async def send_upload(worker: Worker, request: Request) -> Response:
    files = worker.uploads.get(request.path_params["upload"])
    if not files:
        raise ApiError(404, "this worker holds no such upload")
    return await adapter_response(files)


async def adapter_response(files: LoraFiles) -> Response:
    """The other end of `fetch_adapter`."""
    body = await in_thread(lambda: AdapterBody(*files))

    async def pieces() -> AsyncIterator[bytes]:
        for piece in body:
            yield piece
            await asyncio.sleep(0)  # tokens and aborts go between the pieces

    return StreamingResponse(pieces(), headers=body.headers)
