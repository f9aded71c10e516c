"""Taking in a gateway's calls, which are the lines of one endless upload."""

import asyncio
import time

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from engine_worker.membership.links import Link
from engine_worker.membership.worker import Worker
from tidegate.protocol.commands import decode_call
from tidegate.protocol.lines import LineSplitter
from tidegate.protocol.malformed import describe
from tidegate.protocol.messages import Acknowledged
from tidegate.runtime.connection import connection_of
from tidegate.runtime.errors import ApiError
from tidegate.runtime.guard import BodyLimits


class TakeUpload:
    """Reads its own body, which never ends. `limits` hold for each call in it."""

    def __init__(self, worker: Worker, limits: BodyLimits) -> None:
        self._worker = worker
        self._limits = limits

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        link = self._worker.links.get(scope["path_params"]["id"])
        if not link:
            raise ApiError(404, "no such link")
        link.replace_upload(connection_of(scope))
        splitter = LineSplitter()
        call_began = 0.0
        while True:
            message = await receive()
            if not message.get("more_body"):
                break
            link.silent_beats = 0  # a large call may take longer than a lease
            if splitter.unfinished_bytes:
                self._limits.check_time(time.monotonic() - call_began)
            lines = splitter.push(message["body"])
            if lines or splitter.unfinished_bytes == len(message["body"]):
                call_began = time.monotonic()
            await self._take_calls(lines, link)
            self._limits.check_size(splitter.unfinished_bytes)
        if message["type"] == "http.request":
            await Response(status_code=204)(scope, receive, send)

    async def _take_calls(self, lines: list[bytes], link: Link) -> None:
        while lines and not link.closed.is_set():
            self._limits.check_size(len(lines[0]))
            _carry_out(lines.pop(0), link, self._worker)
            link.send(Acknowledged(link.last_call))
            await asyncio.sleep(0)  # calls that have piled up must not hold up the steps


def _carry_out(body: bytes, link: Link, worker: Worker) -> None:
    try:
        call = decode_call(body)
    except ValueError as error:
        raise ApiError(400, f"the call is malformed: {describe(error)}") from None
    if call.number > link.last_call:
        link.last_call = call.number
        if call.intent:
            worker.view.offer(call.intent)
        for command in call.commands:
            worker.commands.handle(link, command)
