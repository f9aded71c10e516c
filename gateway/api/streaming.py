"""A response of server-sent events."""

import asyncio
from collections import deque
from collections.abc import Callable, Iterable

from starlette.types import Scope, Send

from gateway.api.dialect import Reply
from gateway.dispatch.output import RequestOutput
from gateway.text.choice import Choice
from gateway.text.events import Delta
from tidegate.runtime.connection import connection_of

STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
# A reply's head waits this long at most for the first token, with which it can share a write.
_HOLD_SECONDS = 0.05
_CHECKS_PER_INTERVAL = 8
_CHECKS_PER_TURN = 256


class EventStream:
    """Writes go straight to the transport, from whichever task has the tokens, and never wait."""

    def __init__(self, reply: Reply, scope: Scope, clock: "StreamClock") -> None:
        self.silent_checks = 0  # the clock's, since its last write
        self._reply = reply
        self._connection = connection_of(scope)
        self._chunked = scope["http_version"] != "1.0"
        self._clock = clock
        # The first tokens may arrive before the request's own task has sent the response's head.
        self._before_head: list[bytes] = []
        self._write: Callable[[bytes], None] = self._before_head.append
        self._holds_head = False

    def show(self, choices: Iterable[Choice]) -> None:
        events = []
        for choice in choices:
            events.append(self._reply.next_events(choice))
        self._send(b"".join(events))

    async def open(self, send: Send) -> None:
        """The head goes out with the first output, or alone if that is slow to come."""
        connection = self._connection
        connection.cork()
        await send({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS})
        self._write = connection.write_chunk if self._chunked else connection.write
        self._holds_head = True
        self._send(b"".join(self._before_head))
        self._before_head.clear()
        self._clock.add(self, holds_head=self._holds_head)

    def gather_the_rest(self) -> None:
        """What is shown from now on goes out in one write with the response's end."""
        self._holds_head = False
        self._connection.cork()

    async def close(self) -> None:
        """Returns once all that was shown has been written."""
        self._clock.remove(self)

    # For the clock

    def release_head(self) -> None:
        if self._holds_head:
            self._holds_head = False
            self._connection.uncork()

    def keep_alive(self) -> None:
        self._send(self._reply.keepalive_events())

    def _send(self, data: bytes) -> None:
        if data:
            self.silent_checks = 0
            self._write(data)
            if self._holds_head:
                self.release_head()


class ThreadedEventStream(EventStream):
    """For a long prompt's scores, or for routed experts. Rendering them would hold up the link."""

    def __init__(
        self, reply: Reply, scope: Scope, clock: "StreamClock", output: RequestOutput
    ) -> None:
        super().__init__(reply, scope, clock)
        self._output = output
        self._backlog: deque[Delta] = deque()
        self._newest: dict[int, Delta] = {}  # in the backlog, by choice
        self._rendering: asyncio.Task[None] | None = None

    def show(self, choices: Iterable[Choice]) -> None:
        for choice in choices:
            delta = choice.take_delta()
            # While the reader lags, a choice's output merges, so that the backlog stays short.
            earlier = self._newest.get(delta.index)
            labels = (delta.version, delta.base_version)
            if earlier and (earlier.version, earlier.base_version) == labels:
                earlier.extend(delta)
            else:
                self._backlog.append(delta)
                self._newest[delta.index] = delta
        if not self._rendering or self._rendering.done():
            self._rendering = asyncio.create_task(self._render())

    def gather_the_rest(self) -> None:
        """The rest may be large, and goes at its reader's pace."""

    async def close(self) -> None:
        try:
            if self._rendering:
                await self._rendering
        finally:
            await super().close()

    async def _render(self) -> None:
        while self._backlog and not self._connection.closed:
            delta = self._backlog.popleft()
            if self._newest[delta.index] is delta:
                del self._newest[delta.index]
            data = await self._output.render_on_thread(self._reply.events_of, delta)
            if data is None:
                return
            await self._connection.drained()
            self._send(data)


class StreamClock:
    """The deadlines of all of a gateway's streams, so that no request has to set a timer."""

    def __init__(self, keepalive_interval: float) -> None:
        self._keepalive_interval = keepalive_interval
        self._open: set[EventStream] = set()
        self._holding: set[EventStream] = set()
        self._release_is_due = False

    def add(self, stream: EventStream, *, holds_head: bool) -> None:
        self._open.add(stream)
        if not holds_head:
            return
        self._holding.add(stream)
        if not self._release_is_due:
            self._release_is_due = True
            asyncio.get_running_loop().call_later(_HOLD_SECONDS, self._release_heads)

    def remove(self, stream: EventStream) -> None:
        self._open.discard(stream)
        self._holding.discard(stream)

    async def keep_silent_streams_alive(self) -> None:
        while True:
            await asyncio.sleep(self._keepalive_interval / _CHECKS_PER_INTERVAL)
            await self._check_streams()

    async def _check_streams(self) -> None:
        """Apart from the endless loop, where `stream` would keep an ended request's prompts."""
        for number, stream in enumerate(list(self._open), start=1):
            if number % _CHECKS_PER_TURN == 0:
                await asyncio.sleep(0)
            stream.silent_checks += 1
            if stream.silent_checks >= _CHECKS_PER_INTERVAL and stream in self._open:
                stream.keep_alive()

    def _release_heads(self) -> None:
        self._release_is_due = False
        while self._holding:
            self._holding.pop().release_head()
