"""A few places for slow work. A free one goes to the caller who has had the least of their time."""

import asyncio
import threading
import time
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import asynccontextmanager
from typing import Any, Generic, TypeVar

from tidegate.protocol.commands import Caller

T = TypeVar("T")


class _FairQueue(Generic[T]):
    def __init__(self) -> None:
        self._running: Counter[str] = Counter()
        # By caller's name, oldest first. A dict lets one that gives up leave at no cost.
        self._waiting: dict[str, dict[T, None]] = {}
        self._used: dict[str, float] = defaultdict(float)  # seconds, divided by the caller's weight
        self._used_at_last_start = 0.0

    @property
    def running(self) -> int:
        return self._running.total()

    def add(self, name: str, item: T) -> None:
        # A caller saves up no credit while it asks for nothing.
        self._used[name] = max(self._used[name], self._used_at_last_start)
        self._waiting.setdefault(name, {})[item] = None

    def discard(self, name: str, item: T) -> None:
        items = self._waiting.get(name, {})
        items.pop(item, None)
        if not items:
            self._waiting.pop(name, None)

    def start_next(self) -> T | None:
        if not self._waiting:
            return None
        # Work that still runs has not been counted yet, so its caller comes last.
        name = min(self._waiting, key=lambda name: (self._running[name], self._used[name]))
        item = next(iter(self._waiting[name]))
        self.discard(name, item)
        self._running[name] += 1
        self._used_at_last_start = min(self._used[each] for each in (name, *self._waiting))
        return item

    def finish(self, caller: Caller, seconds: float) -> None:
        self._used[caller.name] += seconds / caller.weight
        self._running[caller.name] -= 1
        if not self._waiting and not self.running:  # time that nobody else wanted is no debt
            self._used.clear()
            self._used_at_last_start = 0.0


class FairSlots:
    """For work that a task does."""

    def __init__(self, slots: int) -> None:
        self._slots = slots
        self._turns: _FairQueue[asyncio.Future[None]] = _FairQueue()  # each done once it has a slot

    @asynccontextmanager
    async def taken_by(self, caller: Caller) -> AsyncIterator[None]:
        await self._wait_for_slot(caller)
        started_at = time.monotonic()
        try:
            yield
        finally:
            self._give_back(caller, time.monotonic() - started_at)

    async def _wait_for_slot(self, caller: Caller) -> None:
        turn = asyncio.get_running_loop().create_future()
        self._turns.add(caller.name, turn)
        self._hand_out()
        try:
            await asyncio.shield(turn)
        except asyncio.CancelledError:
            if turn.done():
                self._give_back(caller, 0)
            else:
                self._turns.discard(caller.name, turn)
            raise

    def _give_back(self, caller: Caller, seconds: float) -> None:
        self._turns.finish(caller, seconds)
        self._hand_out()

    def _hand_out(self) -> None:
        while self._turns.running < self._slots and (turn := self._turns.start_next()):
            turn.set_result(None)


class FairThreads:
    """Each thread takes its next job itself. Asking the event loop adds a fifth to a short job."""

    def __init__(self, threads: int, name: str) -> None:
        self._threads = ThreadPoolExecutor(threads, name)
        self._jobs: _FairQueue[tuple[Caller, Callable[[], Any], Future[Any]]] = _FairQueue()
        self._lock = threading.Lock()

    async def run(self, caller: Caller, work: Callable[[], T]) -> T:
        """If this is cancelled, `work` doesn't start. It is for the caller to stop one that has."""
        outcome: Future[T] = Future()
        job = (caller, work, outcome)
        with self._lock:
            self._jobs.add(caller.name, job)
        self._threads.submit(self._run_next)
        try:
            return await asyncio.wrap_future(outcome)
        finally:
            with self._lock:
                self._jobs.discard(caller.name, job)
            del job, outcome  # an error refers to this frame, and they refer to the error

    def _run_next(self) -> None:
        with self._lock:
            job = self._jobs.start_next()
        if not job:
            return
        caller, work, outcome = job
        started_at = time.monotonic()
        try:
            if outcome.set_running_or_notify_cancel():
                outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)
        finally:
            with self._lock:
                self._jobs.finish(caller, time.monotonic() - started_at)
            del job, outcome
