"""Requests that have more to send on a link than other streams should wait behind.

That is a prompt's routed experts, which may take many megabytes. They go a piece at a time, and
only their own request's later messages wait for them. So no token arrives ahead of its rows.
"""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace

from tidegate.protocol.experts import Rows, encode_rows
from tidegate.protocol.messages import Message, Step
from tidegate.runtime.tasks import run_in_background

# At this pace a gateway keeps up, so tokens don't queue behind pieces in the kernel's buffers.
_PIECE_BYTES = 128 << 10
_SECONDS_BETWEEN_PIECES = 0.001


@dataclass(slots=True, eq=False)
class _Backlog:
    keys: list[int]  # of all its request's choices
    # Each is a message, or the pieces that are left of a prompt's rows.
    items: deque[Message | Iterator[tuple[Step, int]]] = field(default_factory=deque)


class Backlogs:
    def __init__(
        self, send: Callable[[Message], None], drained: Callable[[], Awaitable[None]]
    ) -> None:
        self.by_key: dict[int, _Backlog] = {}
        self._send = send
        self._drained = drained
        self._turns: deque[_Backlog] = deque()
        self._is_sending = False

    def add_rows(self, keys: list[int], key: int, labels: Step, start: int, rows: Rows) -> None:
        """For the choice `key`, of a request with these `keys`."""
        if key not in self.by_key:
            backlog = _Backlog(keys)
            self.by_key |= dict.fromkeys(keys, backlog)
            self._turns.append(backlog)
        self.by_key[key].items.append(_pieces(key, labels, start, rows))
        if not self._is_sending:
            self._is_sending = True
            run_in_background(self._send_all())

    def send(self, key: int, message: Message) -> None:
        """Behind its request's backlog, if there is one."""
        if key in self.by_key:
            self.by_key[key].items.append(message)
        else:
            self._send(message)

    def drop(self, keys: Iterable[int]) -> None:
        """Nobody waits for these choices' requests any more."""
        for key in keys:
            if key in self.by_key:
                self.by_key[key].items.clear()

    async def _send_all(self) -> None:
        sent_bytes = 0
        while self._turns:
            backlog = self._turns.popleft()
            sent_bytes += self._send_a_piece(backlog)
            if backlog.items:
                self._turns.append(backlog)
            else:
                for key in backlog.keys:
                    del self.by_key[key]
            if sent_bytes >= _PIECE_BYTES:
                sent_bytes = 0
                await asyncio.sleep(_SECONDS_BETWEEN_PIECES)
                await self._drained()
        self._is_sending = False

    def _send_a_piece(self, backlog: _Backlog) -> int:
        """With the messages ahead of it. Returns its size."""
        while backlog.items:
            item = backlog.items[0]
            if not isinstance(item, Iterator):
                self._send(item)
            elif piece := next(item, None):
                step, size = piece
                self._send(step)
                return size
            backlog.items.popleft()
        return 0


def _pieces(key: int, labels: Step, start: int, rows: Rows) -> Iterator[tuple[Step, int]]:
    count = max(1, _PIECE_BYTES // rows[0].nbytes)
    for first in range(0, len(rows), count):
        piece = rows[first : first + count]
        encoded = encode_rows(start + first, piece)
        yield replace(labels, outputs=[(key, None, {"prompt_experts": encoded})]), piece.nbytes
