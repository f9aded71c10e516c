"""Faults of processes. Each returns once its victim, or the victim's replacement, is back."""

import asyncio
import random
import signal
from collections.abc import Awaitable, Callable
from functools import partial

from loadtest.chaos.history import Fault, History
from loadtest.chaos.stack import GATEWAYS, WORKERS, Stack
from loadtest.chaos.watch import WAIT_SECONDS, Stalled, Watcher

Inject = Callable[[Fault, random.Random], Awaitable[None]]


class Outages:
    def __init__(self, stack: Stack, history: History, watcher: Watcher) -> None:
        self._stack, self._history, self._watcher = stack, history, watcher

    def of_workers(self) -> dict[str, Inject]:
        names = tuple(WORKERS)
        return {
            "kill-worker": partial(self._replace, names, signal.SIGKILL),
            "term-worker": partial(self._replace, names, signal.SIGTERM),
            "stall-worker": partial(self._freeze, names, (0.1, 0.6)),
            "freeze-worker": partial(self._freeze, names, (1.2, 2)),
        }

    def of_gateways_and_redis(self) -> dict[str, Inject]:
        return {
            "kill-gateway": partial(self._replace, GATEWAYS, signal.SIGKILL),
            "term-gateway": partial(self._replace, GATEWAYS, signal.SIGTERM),
            "freeze-gateway": partial(self._freeze, GATEWAYS, (0.5, 2.5)),
            "restart-redis": self._restart_redis,
        }

    async def until_back(self, name: str) -> None:
        server = self._stack.servers[name]
        if name in WORKERS:
            await self._watcher.until(
                lambda reading: reading.serving(server.url), f"{name} to serve"
            )
        else:
            await self._watcher.until_ok(server.port, "/health")

    async def _replace(
        self, names: tuple[str, ...], number: int, fault: Fault, rng: random.Random
    ) -> None:
        fault.target = rng.choice(names)
        server = self._stack.servers[fault.target]
        server.signal(number)
        while (status := server.popen.poll()) is None:
            if self._history.now() > fault.period.began + WAIT_SECONDS:
                raise Stalled(
                    f"{fault.target} has not exited {WAIT_SECONDS} s after signal {number}"
                )
            await asyncio.sleep(0.01)
        if status != (0 if number == signal.SIGTERM else -number):
            self._history.breach(
                "no crash", f"{server.log.name} ended with {status} on signal {number}"
            )
        fault.period.ended = self._history.now()
        await asyncio.sleep(rng.uniform(0, 0.5))
        self._stack.launch(fault.target)
        await self.until_back(fault.target)

    async def _freeze(
        self, names: tuple[str, ...], leases: tuple[float, float], fault: Fault, rng: random.Random
    ) -> None:
        fault.target = rng.choice(names)
        with self._stack.servers[fault.target].frozen():
            await asyncio.sleep(rng.uniform(*leases) * self._stack.lease)
        fault.period.ended = self._history.now()
        await self.until_back(fault.target)

    async def _restart_redis(self, fault: Fault, rng: random.Random) -> None:
        self._stack.redis.kill()
        await asyncio.sleep(rng.uniform(0, 1) * self._stack.lease)
        await asyncio.to_thread(self._stack.redis.start)
        fault.period.ended = self._history.now()
        await self._watcher.until(lambda reading: reading.intent, "the intent to be written back")
