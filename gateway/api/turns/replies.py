"""The reply to a call under an episode, which is held back until the call has been recorded.

Agents run a tool as soon as its call has arrived, and some act on plain text as it comes. So even
a stream has nothing but keep-alives until the end. Its head waits for the first of those, so that
most failures get a real status, which clients know how to retry.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import replace

from starlette.types import Scope, Send

from gateway.api.dialect import CLIENT_LEFT, Reply
from gateway.api.streaming import STREAM_HEADERS
from gateway.api.turns.call import EpisodeCall
from gateway.api.whole_reply import INLINE_SCORES, rendering_cost, send_whole
from gateway.dispatch.request import LiveRequest
from gateway.text.choice import Choice
from gateway.text.events import Delta
from tidegate.runtime.connection import connection_of
from tidegate.runtime.errors import ApiError

Store = Callable[[list[Choice]], Awaitable[None]]


class HeldReply:
    """For a request that has begun. Its methods raise ApiError."""

    def __init__(
        self,
        call: EpisodeCall,
        request: LiveRequest,
        reply: Reply,
        store: Store | None,
        scope: Scope,
        send: Send,
    ) -> None:
        self._call = call
        self._request = request
        self._output = request.output
        self._reply = reply
        self._store = store
        self._scope = scope
        self._send = send
        self._has_head = False
        self._is_generated = False

    async def send_whole(self) -> Awaitable[None] | None:
        try:
            await self._generate_and_record()
            await self._store_response()
            return await send_whole(self._output, self._reply, self._scope, self._send)
        except ApiError:
            await self._call.abandon()
            raise

    async def send_stream(self, keepalive_interval: float) -> None:
        try:
            await self._keep_alive_during(self._generate_and_record(), keepalive_interval)
            events = await self._events()
            await self._store_response()
        except ApiError as error:
            await self._call.abandon()
            if not self._has_head or error.status == CLIENT_LEFT:
                raise
            self._output.fail(error)
            events = b""
        events += self._reply.last_events(self._output.choices, self._output.error)
        # Some clients take any clean end for success, so a stream that failed here is cut off.
        await self._write(events, is_last=not (self._output.error and self._is_generated))

    async def _generate_and_record(self) -> None:
        await self._call.generate(self._request)
        self._is_generated = True
        self._check_client()
        await self._call.record(self._request)

    async def _store_response(self) -> None:
        if self._store:
            await self._store(self._output.choices)
        self._check_client()

    def _check_client(self) -> None:
        if connection_of(self._scope).closed:
            raise ApiError(CLIENT_LEFT, "the client left")

    async def _keep_alive_during(self, work: Awaitable[None], interval: float) -> None:
        task = asyncio.ensure_future(work)
        try:
            while True:
                await asyncio.wait([task], timeout=interval)
                if task.done():
                    return task.result()
                await self._write(self._reply.keepalive_events(), is_last=False)
        finally:
            task.cancel()

    async def _events(self) -> bytes:
        if rendering_cost(self._output) < INLINE_SCORES:
            return self._render(self._output.choices)
        events = await self._output.render_on_thread(self._render, self._output.choices)
        if self._output.error:
            raise self._output.error
        return events or b""

    def _render(self, choices: list[Choice]) -> bytes:
        deltas = (part for choice in choices for part in _one_for_each_event(choice.take_delta()))
        return b"".join(map(self._reply.events_of, deltas))

    async def _write(self, data: bytes, *, is_last: bool) -> None:
        connection = connection_of(self._scope)
        connection.cork()
        if not self._has_head:
            self._has_head = True
            head = {"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS}
            await self._send(head)
        await self._send({"type": "http.response.body", "body": data, "more_body": not is_last})
        if not is_last:
            connection.uncork()


def _one_for_each_event(delta: Delta) -> Iterator[Delta]:
    """Clients expect a thought, a text and a call in chunks of their own. The last has the rest."""
    for event in delta.events:
        yield replace(
            delta,
            events=[event],
            tokens=[],
            packed_scores=bytearray(),
            scored_tokens=None,
            finish=None,
        )
        delta = replace(delta, first=False, prompt_scores=None)
    yield replace(delta, events=[])
