"""The thread on which an engine steps, and noticing that it is stuck."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from engine_worker.engines.interface import Sleeper
from engine_worker.updates.job import describe
from readiness.records import MemoryState

T = TypeVar("T")


class StepThread:
    def __init__(
        self, thread: ThreadPoolExecutor, timeout: float, worked_at: Callable[[], float]
    ) -> None:
        """`worked_at` gives the last sign of life from work that may outlast the timeout."""
        self._thread = thread
        self._timeout = timeout
        self._worked_at = worked_at
        self._busy_since: float | None = None

    @property
    def stuck(self) -> bool:
        return self._busy_for() > self._timeout

    async def run(self, call: Callable[..., T], *arguments: Any) -> T:
        self._busy_since = time.monotonic()
        try:
            return await asyncio.get_running_loop().run_in_executor(self._thread, call, *arguments)
        finally:
            self._busy_since = None

    async def exit_when_hung(self) -> None:
        """Where no liveness probe restarts a stuck worker, its exit lets a supervisor do so."""
        while self._busy_for() < 2 * self._timeout:
            await asyncio.sleep(self._timeout / 4)
        raise RuntimeError(f"the engine has been in one step for {self._busy_for():.0f} s")

    def _busy_for(self) -> float:
        if self._busy_since is None:
            return 0
        return time.monotonic() - max(self._busy_since, self._worked_at())


def change_memory(engine: Sleeper, target: MemoryState) -> str | None:
    """Runs on the steps' thread. Returns the cause of a failure, such as a GPU that is full."""
    try:
        if target > MemoryState.AWAKE:
            engine.release_pool()
        if target > MemoryState.NO_KV_CACHE:
            engine.release_weights(keep_on_host=target == MemoryState.WEIGHTS_ON_HOST)
        else:
            engine.restore_weights()
        if target == MemoryState.AWAKE:
            engine.restore_pool()
    except Exception as error:  # a worker that exited would lose weights that only it may hold
        return describe(error)
    return None
