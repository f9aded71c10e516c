"""The engine loop: what turns a worker's sequences into tokens, and applies the intent between steps."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from engine_worker.backends.stepped.handoff import Handoffs
from engine_worker.engines.interface import Engine
from engine_worker.scheduling.scheduler import Scheduler
from tidegate.protocol.commands import Submit
from tidegate.protocol.messages import Refusal
from tidegate.runtime.worker_settings import WorkerSettings

if TYPE_CHECKING:
    from engine_worker.membership.worker import Worker

T = TypeVar("T")


class Backend(Protocol):
    scheduler: Scheduler
    handoffs: Handoffs | None  # None where KV can't be reached

    @property
    def healthy(self) -> bool:
        """While false, the worker renews no lease and keeps no link."""

    @property
    def stuck(self) -> bool:
        """While true, the worker's liveness fails too."""

    def refusal(self, submit: Submit) -> Refusal | None:
        """Why this engine can't honour a request."""

    async def run(self, worker: "Worker") -> None:
        """Never returns. Waits on `worker.work`, and calls `worker.settle` whenever nothing is sampling."""


class SteppedBackend:
    """Steps an engine of our own, on one thread."""

    def __init__(
        self,
        engine: Engine,
        blocks: int,
        max_model_len: int,
        thread: ThreadPoolExecutor,
        settings: WorkerSettings,
    ) -> None:
        self.scheduler = Scheduler(
            blocks, max_model_len, settings.max_num_seqs, engine.max_num_batched_tokens
        )
        self.handoffs: Handoffs | None = Handoffs(self.scheduler, engine, thread, settings)
        self._engine, self._thread, self._timeout = engine, thread, settings.step_timeout
        self._busy_since: float | None = None

    @property
    def healthy(self) -> bool:
        return not self.stuck

    @property
    def stuck(self) -> bool:
        return self._busy_for() > self._timeout

    def refusal(self, submit: Submit) -> None:
        return None

    async def run(self, worker: "Worker") -> None:
        await asyncio.gather(self._loop(worker), self._give_up_when_hung())

    async def _loop(self, worker: "Worker") -> None:
        member, scheduler = worker.member, self.scheduler
        while True:
            if due := worker.updater.take_due():
                await self._on_thread(due.staged.commit)
                worker.updater.committed(due)
                del due
                continue  # the intent may have moved on meanwhile
            worker.settle()
            worker.work.clear()
            chunks = scheduler.schedule() if member.may_sample else []
            if self.handoffs:
                self.handoffs.pull_for_started(member, worker.work.set)
            if chunks:
                weights = member.weights
                worker.emit(
                    weights, scheduler.complete(await self._on_thread(self._engine.step, chunks))
                )
            else:
                await worker.work.wait()

    async def _on_thread(self, call: Callable[..., T], *arguments: Any) -> T:
        self._busy_since = time.monotonic()
        result = await asyncio.get_running_loop().run_in_executor(self._thread, call, *arguments)
        self._busy_since = None
        return result

    async def _give_up_when_hung(self) -> None:
        """Where no liveness probe restarts a stuck worker, its exit lets a supervisor do so."""
        while self._busy_for() < 2 * self._timeout:
            await asyncio.sleep(self._timeout / 4)
        raise RuntimeError(f"the engine has been in one step for {self._busy_for():.0f} s")

    def _busy_for(self) -> float:
        return 0 if self._busy_since is None else time.monotonic() - self._busy_since
