"""Sends a link's calls as the lines of one endless request. The link brings the answers."""

from collections.abc import AsyncIterator, Iterator

import anyio

from gateway.dispatch.outbox import Outbox
from gateway.dispatch.sockets import CONNECTION_ERRORS, LinkBroken, WorkerRoute

_PIECE_BYTES = 1 << 20


async def upload_calls(outbox: Outbox, route: WorkerRoute, interval: float) -> None:
    """Ends only by raising. An upload that is stuck is silent, so the worker closes the link."""
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(_ask_for_heartbeats, outbox, interval)
        cause = await _upload_while_it_helps(outbox, route)
        # A worker that exits closes its upload at once, while its last tokens may still be on their
        # way. So the link gets one interval to end by itself, unless that would hold up a command.
        with anyio.move_on_after(interval):
            await outbox.until_a_command_waits()
        raise LinkBroken(f"a command was not delivered: {cause}")


async def _upload_while_it_helps(outbox: Outbox, route: WorkerRoute) -> str:
    """Replaces each upload that breaks, until a replacement delivers nothing. Returns why."""
    acknowledged_at_last_break = None
    while True:
        cause = await _Upload(outbox, route).run()
        if outbox.last_acknowledged == acknowledged_at_last_break:
            return cause
        acknowledged_at_last_break = outbox.last_acknowledged


async def _ask_for_heartbeats(outbox: Outbox, interval: float) -> None:
    while True:
        await anyio.sleep(interval)
        outbox.call_wanted.set()


class _Upload:
    def __init__(self, outbox: Outbox, route: WorkerRoute) -> None:
        self._outbox = outbox
        self._route = route
        self._is_over = False

    async def run(self) -> str:
        """Returns why it ended."""
        route = self._route
        try:
            async with route.new_connection(on_input=self._end) as connection:
                response = await connection.request(
                    "POST", route.url, headers=route.headers, content=self._lines()
                )
        except CONNECTION_ERRORS as error:
            return repr(error)
        return f"the worker answered {response.status}"

    def _end(self) -> None:
        """httpcore reads only after the body's end, so it would miss a refusal or a close."""
        self._is_over = True
        self._outbox.call_wanted.set()

    async def _lines(self) -> AsyncIterator[bytes]:
        outbox = self._outbox
        # An earlier upload may have lost these. The worker skips those that it has seen.
        for body in [call.body for call in outbox.unacknowledged]:
            for piece in _line_in_pieces(body):
                yield piece
        while True:
            await outbox.call_wanted.wait()
            if self._is_over:
                return
            for piece in _line_in_pieces(outbox.next_call().body):
                yield piece


def _line_in_pieces(body: bytes) -> Iterator[bytes]:
    """Each layer below copies what it is given, and a large call would stall the event loop."""
    for start in range(0, len(body), _PIECE_BYTES):
        end = start + _PIECE_BYTES
        yield body[start:end] if end < len(body) else body[start:] + b"\n"
