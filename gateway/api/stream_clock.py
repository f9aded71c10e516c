"""The deadlines of all of a gateway's streams, so that no request has to set a timer."""

import asyncio
from typing import Protocol

# A reply's head waits this long at most for the first token, with which it can share a write.
_HOLD_SECONDS = 0.05
_CHECKS_PER_INTERVAL = 8
_CHECKS_PER_TURN = 256


class TimedStream(Protocol):
    silent_checks: int  # since its last write, which sets it to 0

    def release_head(self) -> None: ...
    def send_comment(self) -> None: ...


class StreamClock:
    def __init__(self, keepalive_interval: float) -> None:
        self._keepalive_interval = keepalive_interval
        self._open: set[TimedStream] = set()
        self._holding: set[TimedStream] = set()
        self._release_is_due = False

    def add(self, stream: TimedStream, *, holds_head: bool) -> None:
        self._open.add(stream)
        if not holds_head:
            return
        self._holding.add(stream)
        if not self._release_is_due:
            self._release_is_due = True
            asyncio.get_running_loop().call_later(_HOLD_SECONDS, self._release_heads)

    def remove(self, stream: TimedStream) -> None:
        self._open.discard(stream)
        self._holding.discard(stream)

    async def comment_on_silence(self) -> None:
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
                stream.send_comment()

    def _release_heads(self) -> None:
        self._release_is_due = False
        while self._holding:
            self._holding.pop().release_head()
