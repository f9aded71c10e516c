"""A link's commands, from when they are queued until the worker has carried them out.

They go as the lines of one endless request, the upload. The link brings the answers.
"""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator
from typing import NamedTuple

import anyio

from gateway.dispatch.sockets import CONNECTION_ERRORS, LinkBroken, WorkerRoute
from readiness.records import Intent
from tidegate.protocol.commands import Command, encode_call
from tidegate.runtime.wakeup import Signal

# A worker carries out one call's commands in one turn of its event loop.
_MOST_COMMANDS_PER_CALL = 256
_PIECE_BYTES = 1 << 20


class _SentCall(NamedTuple):
    number: int
    body: bytes
    commands: int


class Outbox:
    """Commands leave in order, in numbered calls, so an abort can't overtake its submit."""

    def __init__(self, intent_to_send: Callable[[], Intent | None]) -> None:
        self.call_wanted = asyncio.Event()
        self._unacknowledged: deque[_SentCall] = deque()
        self._intent_to_send = intent_to_send
        self._unsent: list[Command] = []
        self._last_number = 0
        self._queued = 0
        self._delivered = 0
        self._delivery = Signal()

    def add(self, command: Command) -> None:
        self._unsent.append(command)
        self._queued += 1
        self.call_wanted.set()

    def acknowledge(self, number: int) -> None:
        """The worker has carried out every call up to this one."""
        while self._unacknowledged and self._unacknowledged[0].number <= number:
            self._delivered += self._unacknowledged.popleft().commands
        self._delivery.notify()

    async def delivered(self) -> None:
        """Wait until the worker has the commands queued so far, or they have been discarded."""
        queued = self._queued
        while self._delivered < queued:
            await self._delivery.wait()

    def discard_all(self) -> None:
        """For a link that is lost. Its worker ends all of the link's requests by itself."""
        self._unsent = []
        self._unacknowledged.clear()
        self._delivered = self._queued
        self._delivery.notify()

    async def upload(self, route: WorkerRoute, interval: float) -> None:
        """Ends only by raising. A stuck upload is silent, so the worker closes the link."""
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._ask_for_heartbeats, interval)
            cause = await self._upload_while_it_helps(route)
            # A worker that exits closes its upload at once, while its last tokens may still be on
            # their way. So the link gets one interval to end by itself, unless a command waits.
            with anyio.move_on_after(interval):
                while self._delivered == self._queued:
                    self.call_wanted.clear()  # a call without commands is no reason to hurry
                    await self.call_wanted.wait()
            raise LinkBroken(f"a command was not delivered: {cause}")

    async def _ask_for_heartbeats(self, interval: float) -> None:
        while True:
            await anyio.sleep(interval)
            self.call_wanted.set()

    async def _upload_while_it_helps(self, route: WorkerRoute) -> str:
        """Replaces each upload that breaks, until a replacement delivers nothing. Returns why."""
        acknowledged_at_last_break = None
        while True:
            cause = await self._upload_once(route)
            acknowledged = self._last_number - len(self._unacknowledged)
            if acknowledged == acknowledged_at_last_break:
                return cause
            acknowledged_at_last_break = acknowledged

    async def _upload_once(self, route: WorkerRoute) -> str:
        """Returns why it ended."""
        is_over = False

        def end() -> None:
            """httpcore reads only after the body's end, so it would miss a refusal or a close."""
            nonlocal is_over
            is_over = True
            self.call_wanted.set()

        async def lines() -> AsyncIterator[bytes]:
            # An earlier upload may have lost these. The worker skips those that it has seen.
            for call in list(self._unacknowledged):
                for piece in _line_in_pieces(call.body):
                    yield piece
            while await self.call_wanted.wait() and not is_over:
                for piece in _line_in_pieces(self._next_call()):
                    yield piece

        try:
            async with route.new_connection(on_input=end) as connection:
                response = await connection.request(
                    "POST", route.url, headers=route.headers, content=lines()
                )
        except CONNECTION_ERRORS as error:
            return repr(error)
        return f"the worker answered {response.status}"

    def _next_call(self) -> bytes:
        """It is kept until it has been acknowledged."""
        commands = self._unsent[:_MOST_COMMANDS_PER_CALL]
        del self._unsent[:_MOST_COMMANDS_PER_CALL]
        if not self._unsent:
            self.call_wanted.clear()
        self._last_number += 1
        # Our intent goes first, so that a continuation never meets older weights.
        body = encode_call(self._last_number, self._intent_to_send(), commands)
        self._unacknowledged.append(_SentCall(self._last_number, body, len(commands)))
        return body


def _line_in_pieces(body: bytes) -> Iterator[bytes]:
    """Each layer below copies what it is given, and a large call would stall the event loop."""
    for start in range(0, len(body), _PIECE_BYTES):
        end = start + _PIECE_BYTES
        yield body[start:end] if end < len(body) else body[start:] + b"\n"
