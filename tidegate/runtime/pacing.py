"""Spreads a burst of requests over many turns of the event loop."""

import asyncio
from collections import deque
from collections.abc import Callable

# Requests that start together share one call to their worker, so ordinary load gets large batches.
_STARTS_PER_TURN = 64
# A burst fills every turn for seconds, and a token needs several turns to get through.
_STARTS_PER_TURN_IN_BURST = 16
_WAITING_IN_BURST = 256


class Pacer:
    """Lets only so many requests start in each turn, and has the others wait in order.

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
        in_burst = len(self._waiting) >= _WAITING_IN_BURST
        self._allowance = _STARTS_PER_TURN_IN_BURST if in_burst else _STARTS_PER_TURN
        while self._waiting and self._allowance:
            self.start(self._waiting.popleft())
