"""Spreads a burst of requests over many turns of the event loop."""

import asyncio
from collections import deque
from collections.abc import Callable

_STARTS_PER_TURN = 8


class Pacer:
    """Lets a few requests start in each turn, and has the others wait in order.

    Thousands that started in one turn would hold up every token and heartbeat for seconds.
    """

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._waiting: deque[Callable[[], None]] = deque()
        # Renewed only when it has run out, so that most requests schedule nothing.
        self._allowance = _STARTS_PER_TURN

    def start(self, begin: Callable[[], None]) -> None:
        """Call `begin`, now or in a later turn."""
        if not self._allowance:
            self._waiting.append(begin)
            return
        self._allowance -= 1
        if not self._allowance:
            self._loop.call_soon(self._renew)
        begin()

    def _renew(self) -> None:
        self._allowance = _STARTS_PER_TURN
        while self._waiting and self._allowance:
            self.start(self._waiting.popleft())
