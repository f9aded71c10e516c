"""A few slots for slow work. A free one goes to the caller who has had the least of their time."""

import asyncio
import time
from collections import Counter, defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from tidegate.protocol.commands import Caller

Turn = asyncio.Future[None]  # done once its holder has a slot


class FairSlots:
    def __init__(self, slots: int) -> None:
        self._slots = slots
        self._held: Counter[str] = Counter()
        # By caller's name, oldest first. A dict lets one that gives up leave at no cost.
        self._waiting: dict[str, dict[Turn, None]] = {}
        self._used: dict[str, float] = defaultdict(float)  # seconds, divided by the caller's weight
        self._used_at_last_start = 0.0

    @asynccontextmanager
    async def taken_by(self, caller: Caller) -> AsyncIterator[None]:
        await self._wait_for_slot(caller.name)
        started_at = time.monotonic()
        try:
            yield
        finally:
            self._used[caller.name] += (time.monotonic() - started_at) / caller.weight
            self._give_back(caller.name)

    async def _wait_for_slot(self, name: str) -> None:
        # A caller saves up no credit while it asks for nothing.
        self._used[name] = max(self._used[name], self._used_at_last_start)
        turn: Turn = asyncio.get_running_loop().create_future()
        self._waiting.setdefault(name, {})[turn] = None
        self._hand_out()
        try:
            await asyncio.shield(turn)
        except asyncio.CancelledError:
            if turn.done():
                self._give_back(name)
            else:
                self._leave_queue(name, turn)
            raise

    def _give_back(self, name: str) -> None:
        self._held[name] -= 1
        if not self._waiting and not self._held.total():  # time that nobody else wanted is no debt
            self._used.clear()
            self._used_at_last_start = 0.0
        self._hand_out()

    def _hand_out(self) -> None:
        while self._waiting and self._held.total() < self._slots:
            # Work that still runs has not been counted yet, so its caller comes last.
            name = min(self._waiting, key=lambda name: (self._held[name], self._used[name]))
            turn = next(iter(self._waiting[name]))
            self._leave_queue(name, turn)
            self._held[name] += 1
            self._used_at_last_start = min(self._used[each] for each in (name, *self._waiting))
            turn.set_result(None)

    def _leave_queue(self, name: str, turn: Turn) -> None:
        del self._waiting[name][turn]
        if not self._waiting[name]:
            del self._waiting[name]
