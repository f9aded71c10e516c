"""A broadcast that something has changed."""

import asyncio


class Signal:
    """An event that holds no state: a waiter checks its own condition, then waits for a notify."""

    def __init__(self) -> None:
        self._event = asyncio.Event()

    def notify(self) -> None:
        self._event.set()
        self._event.clear()

    async def wait(self) -> None:
        await self._event.wait()
