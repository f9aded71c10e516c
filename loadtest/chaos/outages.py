"""Faults of processes. Each returns once its victim, or the victim's replacement, is back."""

import asyncio
import random
import signal
from collections.abc import Awaitable, Callable
from functools import partial

from loadtest.chaos.history import Fault, History
from loadtest.chaos.stack import GATEWAYS, WORKERS, Stack
from loadtest.chaos.watch import WAIT_SECONDS, Stalled, Watcher

# Injects one kind of fault, and fills in the record that it is given.
Injector = Callable[[Fault, random.Random], Awaitable[None]]


class Outages:
    def __init__(self, stack: Stack, history: History, watcher: Watcher) -> None:
        self._stack = stack
        self._history = history
        self._watcher = watcher

    def of_workers(self) -> dict[str, Injector]:
        workers = tuple(WORKERS)
        return {
            "kill-worker": partial(self._replace, workers, signal.SIGKILL),
            "term-worker": partial(self._replace, workers, signal.SIGTERM),
            "stall-worker": partial(self._freeze, workers, min_leases=0.1, max_leases=0.6),
            "freeze-worker": partial(self._freeze, workers, min_leases=1.2, max_leases=2),
        }

    def of_gateways(self) -> dict[str, Injector]:
        return {
            "kill-gateway": partial(self._replace, GATEWAYS, signal.SIGKILL),
            "term-gateway": partial(self._replace, GATEWAYS, signal.SIGTERM),
            "freeze-gateway": partial(self._freeze, GATEWAYS, min_leases=0.5, max_leases=2.5),
        }

    async def until_back(self, name: str) -> None:
        server = self._stack.servers[name]
        if name in WORKERS:
            # Behind the proxy, a dead predecessor's report has the same URL until its lease ends.
            await self._watcher.until_ok(server.port, "/live")
            url = self._stack.advertised_url(name)
            what = f"{name} to serve"
            await self._watcher.until(lambda snapshot: snapshot.is_serving(url), what)
        else:
            await self._watcher.until_ok(server.port, "/health")

    async def _replace(
        self, names: tuple[str, ...], signal_number: int, fault: Fault, rng: random.Random
    ) -> None:
        """End one of the named processes with a signal, and start another in its place."""
        name = rng.choice(names)
        fault.target = name
        server = self._stack.servers[name]
        server.signal(signal_number)
        while server.popen.poll() is None:
            if self._history.now() > fault.period.began + WAIT_SECONDS:
                raise Stalled(
                    f"{name} has not exited {WAIT_SECONDS} s after signal {signal_number}"
                )
            await asyncio.sleep(0.01)

        status = server.popen.returncode
        expected_status = 0 if signal_number == signal.SIGTERM else -signal_number
        if status != expected_status:
            detail = f"{server.log.name} ended with {status} on signal {signal_number}"
            self._history.breach("no crash", detail)
        fault.period.ended = self._history.now()

        await asyncio.sleep(rng.uniform(0, 0.5))
        self._stack.launch(name)
        await self.until_back(name)

    async def _freeze(
        self,
        names: tuple[str, ...],
        fault: Fault,
        rng: random.Random,
        min_leases: float,
        max_leases: float,
    ) -> None:
        """Stop one of the named processes with SIGSTOP, for a time that is counted in leases."""
        fault.target = rng.choice(names)
        with self._stack.servers[fault.target].frozen():
            await asyncio.sleep(rng.uniform(min_leases, max_leases) * self._stack.lease)
        fault.period.ended = self._history.now()
        await self.until_back(fault.target)
