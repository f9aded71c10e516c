"""Faults of processes. Each returns once its victim, or the victim's replacement, is back."""

import asyncio
import contextlib
import random
import signal
from collections.abc import Awaitable, Callable
from functools import partial

from loadtest.chaos.history import Fault, History
from loadtest.chaos.stack import GATEWAYS, SUPERVISED_GATEWAY, WORKERS, Stack
from loadtest.chaos.watch import WAIT_SECONDS, Stalled, Watcher
from loadtest.harness.processes import is_listening

# Injects one kind of fault, and fills in the record that it is given.
Injector = Callable[[Fault, random.Random], Awaitable[None]]

# A slow leak shows only in a process that lives long. So after the first rounds these two are
# still frozen, but no longer replaced.
_SPARED = ("worker-1", "gateway-1")
_ROUNDS_BEFORE_SPARING = 2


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
        faults: dict[str, Injector] = {
            "kill-gateway": partial(self._replace, GATEWAYS, signal.SIGKILL),
            "term-gateway": partial(self._replace, GATEWAYS, signal.SIGTERM),
            "freeze-gateway": partial(self._freeze, GATEWAYS, min_leases=0.5, max_leases=2.5),
        }
        if self._stack.process_count(SUPERVISED_GATEWAY) > 1:
            faults["kill-gateway-child"] = self._kill_child
        return faults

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
            if self._stack.process_count(name) > 1:
                # While one child can serve, a sibling answers nothing until it can too.
                await self._watcher.statuses(name)

    async def _replace(
        self, names: tuple[str, ...], signal_number: int, fault: Fault, rng: random.Random
    ) -> None:
        """End one of the named processes with a signal, and start another in its place."""
        if len(self._history.audits) >= _ROUNDS_BEFORE_SPARING:
            names = tuple(name for name in names if name not in _SPARED)
        name = rng.choice(names)
        fault.target = name
        server = self._stack.servers[name]
        server.signal(signal_number)

        def has_ended() -> bool:
            # The children of a killed supervisor hold its port for a moment longer.
            return server.popen.poll() is not None and not is_listening(server.port)

        await self._until_ended(fault, has_ended)
        status = server.popen.returncode
        expected_status = 0 if signal_number == signal.SIGTERM else -signal_number
        if status != expected_status:
            detail = f"{server.log.name} ended with {status} on signal {signal_number}"
            self._history.breach("no crash", detail)

        await asyncio.sleep(rng.uniform(0, 0.5))
        self._stack.launch(name)
        await self.until_back(name)

    async def _kill_child(self, fault: Fault, rng: random.Random) -> None:
        """Its supervisor must replace it, and its sibling must serve on meanwhile."""
        fault.target = SUPERVISED_GATEWAY
        children = self._stack.servers[fault.target].gateway_children()
        fault.child = rng.choice(sorted(children))
        child = children[fault.child]
        child.kill()
        await self._until_ended(fault, lambda: not child.is_running())
        await self.until_back(fault.target)

    async def _until_ended(self, fault: Fault, has_ended: Callable[[], bool]) -> None:
        while not has_ended():
            if self._history.now() > fault.period.began + WAIT_SECONDS:
                raise Stalled(f"{fault.target} has not ended {WAIT_SECONDS} s after {fault.kind}")
            await asyncio.sleep(0.01)
        fault.period.ended = self._history.now()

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
        with contextlib.ExitStack() as thaw:
            for process in self._stack.processes(fault.target):
                process.suspend()
                thaw.callback(process.resume)
            await asyncio.sleep(rng.uniform(min_leases, max_leases) * self._stack.lease)
        fault.period.ended = self._history.now()
        await self.until_back(fault.target)
