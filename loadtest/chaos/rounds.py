"""The run itself: rounds of faults under load, each followed by an audit of the idle fleet.

Faults come in three lanes that run side by side, so that a pause can meet a frozen worker and an empty
Redis. Within a lane they come one at a time, so that some worker and some gateway are always left.
"""

import asyncio
import random
from dataclasses import dataclass

from loadtest.chaos.audit import audit
from loadtest.chaos.controls import Controls
from loadtest.chaos.history import Fault, History, Period
from loadtest.chaos.outages import Inject, Outages
from loadtest.chaos.stack import GATEWAYS, Stack
from loadtest.chaos.traffic import Traffic
from loadtest.chaos.watch import Stalled, Watcher

# An abort pause or a kill also sweeps away lost cancellations, so some must come after the last fault.
_CALM_HANG_UPS = 5


@dataclass(frozen=True, slots=True)
class Goal:
    seed: int
    requests: int
    faults: int
    clients: int
    rest: float
    max_seconds: float
    only: tuple[str, ...]  # kinds of fault; empty for all


class Rounds:
    def __init__(self, stack: Stack, history: History, goal: Goal) -> None:
        self._stack, self._history, self._goal = stack, history, goal
        self._watcher, self._traffic = Watcher(stack, history), Traffic(stack, history)
        self._outages = Outages(stack, history, self._watcher)
        # Each lane with its share of the rest between faults, such that the three take about as long.
        self._lanes = [
            (Controls(stack, history, self._watcher, self._traffic).faults(), goal.rest),
            (self._outages.of_workers(), 3 * goal.rest),
            (self._outages.of_gateways_and_redis(), 2 * goal.rest),
        ]
        self.kinds = [kind for faults, _ in self._lanes for kind in faults]

    async def run(self) -> None:
        history, watcher = self._history, self._watcher
        watching = asyncio.gather(watcher.follow_redis(), *map(watcher.follow_gateway, GATEWAYS))
        try:
            async with asyncio.timeout(self._goal.max_seconds):
                await self._until_whole()
                while not history.breaches and not (history.audits and self._reached()):
                    await self._round(f"{self._goal.seed}/{len(history.audits)}")
        except* Stalled as stalls:
            for stall in stalls.exceptions:
                history.breach("recovery", str(stall))
        except* TimeoutError:
            history.breach("recovery", "the run has not reached its size within --max-seconds")
        finally:
            watcher.stopped = True
            await watching

    def _reached(self) -> bool:
        history, goal = self._history, self._goal
        return history.accepted() >= goal.requests and len(history.faults) >= goal.faults

    async def _round(self, seed: str) -> None:
        history, stop = self._history, asyncio.Event()
        async with asyncio.TaskGroup() as clients:
            for index in range(self._goal.clients):
                clients.create_task(
                    self._traffic.client(random.Random(f"{seed}/client/{index}"), stop)
                )
            async with asyncio.TaskGroup() as lanes:
                for index, (faults, rest) in enumerate(self._lanes):
                    lanes.create_task(
                        self._lane(faults, rest, random.Random(f"{seed}/lane/{index}"))
                    )
            await self._until_whole()
            calm = len(history.exchanges)
            while (
                sum((e.ending, e.status) == ("hung up", 200) for e in history.exchanges[calm:])
                < _CALM_HANG_UPS
            ):
                await asyncio.sleep(0.05)
            stop.set()
        began = history.now()
        await audit(self._stack, history)
        history.audits.append(Period(began, history.now()))
        print(
            f"{began:6.0f} s: {history.accepted():,} requests, {len(history.faults)} faults",
            flush=True,
        )

    async def _lane(self, faults: dict[str, Inject], rest: float, rng: random.Random) -> None:
        history = self._history
        kinds = [kind for kind in faults if not self._goal.only or kind in self._goal.only]
        for kind in rng.sample(kinds, len(kinds)):
            await asyncio.sleep(rng.uniform(0, rest))
            fault = Fault(kind, Period(history.now()))
            history.faults.append(fault)
            await faults[kind](fault, rng)
            fault.period.ended = min(fault.period.ended, history.now())

    async def _until_whole(self) -> None:
        stack = self._stack
        for name in stack.servers:
            await self._outages.until_back(name)
        await self._watcher.until(lambda reading: reading.ready, "the ready key")
        for port in (
            *(stack.servers[g].port for g in GATEWAYS),
            stack.inference_port,
            stack.control_port,
        ):
            await self._watcher.until_ok(port, "/ready")
