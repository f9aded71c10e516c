"""Slow work that lasts only as long as the intent wants it."""

import asyncio
import contextlib
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

from engine_worker.checkpoints.tensor import WeightsError
from engine_worker.updates.checker import UpdateChecker
from engine_worker.updates.target import UpdateTarget
from readiness.view import FleetView
from tidegate.runtime.threads import in_thread, return_freed_memory
from tidegate.runtime.wakeup import Signal

T = TypeVar("T")


class Superseded(BaseException):
    """The intent has moved on. Like a cancellation, this is no failure of the work in hand."""


@dataclass
class Job(ABC):
    target: UpdateTarget
    view: FleetView
    changed: Signal  # is notified whenever the answer of `is_wanted` may have changed

    @abstractmethod
    def is_wanted(self) -> bool: ...

    async def run(self, work: Awaitable[T]) -> T:
        """The result of `work`. Raises Superseded, without waiting for it, if it isn't wanted."""
        future = asyncio.ensure_future(work)
        future.add_done_callback(lambda _: self.changed.notify())
        while self.is_wanted():
            if future.done():
                try:
                    return future.result()
                finally:
                    # An error refers to this frame. If the frame led back to the error, the staged
                    # weights would stay until a full collection.
                    del future, work
            await self.changed.wait()
        future.add_done_callback(_discard)
        raise Superseded

    async def run_in_thread(self, work: Callable[..., T], *arguments: Any) -> T:
        return await self.run(in_thread(lambda: work(*arguments)))

    @contextlib.contextmanager
    def counting(self, checker: UpdateChecker, on_count: Callable[[int], None]) -> Iterator[None]:
        """A new count of tensors needs no announcing: the next heartbeat carries it."""

        async def follow() -> None:
            counted = checker.count
            while True:
                await asyncio.sleep(self.view.heartbeat / 2)
                if checker.count != counted:
                    counted = checker.count
                    on_count(counted)

        following = asyncio.create_task(follow())
        try:
            yield
        finally:
            following.cancel()


def describe(error: Exception) -> str:
    """A failure in words that are fit for a report, although a file's name may be any bytes."""
    text = str(error) if isinstance(error, WeightsError) else f"{type(error).__name__}: {error}"
    return text.encode(errors="backslashreplace").decode()[:1000]


def _discard(abandoned: asyncio.Future[Any]) -> None:
    if not abandoned.cancelled():
        abandoned.exception()  # or asyncio would warn of a failure that no longer matters
    # Its thread holds the staged tensors for a moment longer.
    asyncio.get_running_loop().call_later(0.5, in_thread, return_freed_memory)
