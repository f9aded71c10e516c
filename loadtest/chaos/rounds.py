"""The run itself: rounds of faults under load, each followed by an audit of the idle fleet.

Faults come in lanes that run side by side, so that a pause can meet a frozen worker and an
empty Redis. Within a lane they come one at a time, so some worker and some gateway are always left.
"""

import asyncio
import gc
import random
from collections.abc import Iterator
from dataclasses import dataclass

from loadtest.chaos.adapters import Adapters
from loadtest.chaos.audit import audit
from loadtest.chaos.control_calls import ControlCalls
from loadtest.chaos.controls import Controls
from loadtest.chaos.history import Exchange, Fault, History, Period
from loadtest.chaos.hostile import HostileCaller
from loadtest.chaos.network import NetworkFaults
from loadtest.chaos.outages import Injector, Outages
from loadtest.chaos.pushes import Pushes
from loadtest.chaos.restarts import Restarts
from loadtest.chaos.rollouts import Rollouts
from loadtest.chaos.stack import GATEWAYS, Stack
from loadtest.chaos.traffic import Traffic
from loadtest.chaos.trainer import Trainer
from loadtest.chaos.watch import Stalled, Watcher

# An abort pause or a kill also ends requests whose cancellation was lost, which would hide them
# from the audit. So a round goes on until this many clients have hung up after its last fault.
_HANG_UPS_AFTER_FAULTS = 5


@dataclass(frozen=True, slots=True)
class RunSettings:
    seed: int
    requests: int  # rounds go on until this many were accepted
    faults: int  # and until this many were injected
    clients: int
    rest: float  # the most seconds between two control faults
    max_seconds: float
    only: tuple[str, ...]  # kinds of fault; empty for all
    skip: tuple[str, ...]  # kinds to leave out, if `only` is empty


@dataclass(frozen=True, slots=True)
class _Lane:
    injectors: dict[str, Injector]  # by kind of fault
    rest: float  # the most seconds between two of them


class Rounds:
    def __init__(self, stack: Stack, history: History, settings: RunSettings) -> None:
        self._stack = stack
        self._history = history
        self._settings = settings
        self._watcher = Watcher(stack, history)
        self._traffic = Traffic(stack, history)
        self._outages = Outages(stack, history, self._watcher)
        self._calls = ControlCalls(stack, history, self._watcher)
        self._trainer = Trainer(stack)
        controls = Controls(stack, history, self._watcher, self._calls, self._traffic)
        pushes = Pushes(stack, history, self._watcher, self._calls, self._trainer)
        network = NetworkFaults(stack, history, self._watcher)
        adapters = Adapters(stack, history, self._calls, self._traffic)
        of_control = controls.faults() | pushes.faults() | Rollouts(self._calls).faults()
        of_workers = self._outages.of_workers() | network.of_links()
        # The faults of workers are fewer, so they rest longer.
        self._lanes = [
            _Lane(of_control, rest=settings.rest),
            _Lane(of_workers | {"burst": self._traffic.burst}, rest=3 * settings.rest),
            _Lane(self._outages.of_gateways() | network.of_redis(), rest=settings.rest),
            _Lane(HostileCaller(stack, history).faults(), rest=3 * settings.rest),
            _Lane(Restarts(stack.folder, stack.model, history).faults(), rest=3 * settings.rest),
            _Lane(adapters.faults(), rest=3 * settings.rest),
        ]
        self.kinds: list[str] = []
        for lane in self._lanes:
            self.kinds.extend(lane.injectors)

    async def run(self) -> None:
        history = self._history
        watcher = self._watcher
        watching = asyncio.gather(
            watcher.follow_redis(),
            watcher.follow_own_stalls(),
            *map(watcher.follow_gateway, GATEWAYS),
        )
        try:
            async with asyncio.timeout(self._settings.max_seconds):
                await self._until_fleet_is_ready()
                while not history.breaches and not self._has_run_enough():
                    await self._run_round(seed=f"{self._settings.seed}/{len(history.audits)}")
        except* Stalled as stalls:
            for stall in _flattened(stalls):
                history.breach("recovery", str(stall))
        except* TimeoutError:
            history.breach("recovery", "the run has not reached its size within --max-seconds")
        finally:
            watcher.stopped = True
            await self._trainer.kill()
            await watching

    def _has_run_enough(self) -> bool:
        return (
            len(self._history.audits) > 0
            and self._history.accepted() >= self._settings.requests
            and len(self._history.faults) >= self._settings.faults
        )

    async def _run_round(self, seed: str) -> None:
        history = self._history
        # A collection would scan the whole history, and stop the proxies for as long.
        gc.collect()
        gc.freeze()
        # Caches that filled from round to round would look like a leak.
        await self._calls.call("/reset_prefix_cache")
        await self._until_fleet_is_ready()

        stop = asyncio.Event()
        async with asyncio.TaskGroup() as clients:
            for index in range(self._settings.clients):
                rng = random.Random(f"{seed}/client/{index}")
                clients.create_task(self._traffic.run_client(rng, stop))
            await self._inject_faults(seed)
            await self._until_fleet_is_ready()
            await self._until_clients_hang_up()
            stop.set()

        began = history.now()
        await audit(self._stack, history, self._watcher)
        history.audits.append(Period(began, history.now()))
        progress = f"{history.accepted():,} requests, {len(history.faults)} faults"
        print(f"{began:6.0f} s: {progress}", flush=True)

    async def _inject_faults(self, seed: str) -> None:
        async with asyncio.TaskGroup() as lanes:
            for index, lane in enumerate(self._lanes):
                rng = random.Random(f"{seed}/lane/{index}")
                lanes.create_task(self._run_lane(lane, rng))

    async def _run_lane(self, lane: _Lane, rng: random.Random) -> None:
        """Inject each of the lane's faults once, in a random order."""
        history = self._history
        wanted = self._settings.only or set(self.kinds) - set(self._settings.skip)
        kinds = [kind for kind in lane.injectors if kind in wanted]
        for kind in rng.sample(kinds, len(kinds)):
            await asyncio.sleep(rng.uniform(0, lane.rest))
            fault = Fault(kind, Period(began=history.now()))
            history.faults.append(fault)
            await lane.injectors[kind](fault, rng)
            # An outage has set its own end, before it waited for the fleet to recover.
            fault.period.ended = min(fault.period.ended, history.now())
            fault.recovered_at = history.now()

    async def _until_fleet_is_ready(self) -> None:
        """Until every process is back, and Redis, the gateways and HAProxy all say "ready"."""
        stack = self._stack
        for name in stack.servers:
            await self._outages.until_back(name)
        await self._watcher.until(lambda snapshot: snapshot.ready, "the ready key")
        gateway_ports = [stack.servers[name].port for name in GATEWAYS]
        for port in [*gateway_ports, stack.inference_port, stack.control_port]:
            await self._watcher.until_ok(port, "/ready")

    async def _until_clients_hang_up(self) -> None:
        exchanges = self._history.exchanges
        first = len(exchanges)
        while _count_hang_ups(exchanges[first:]) < _HANG_UPS_AFTER_FAULTS:
            await asyncio.sleep(0.05)


def _flattened(error: BaseException) -> Iterator[BaseException]:
    """Each task group that an error leaves wraps it in another group."""
    if isinstance(error, BaseExceptionGroup):
        for inner in error.exceptions:
            yield from _flattened(inner)
    else:
        yield error


def _count_hang_ups(exchanges: list[Exchange]) -> int:
    """How many clients hung up on a request that had been accepted."""
    return sum(exchange.ending == "hung up" and exchange.status == 200 for exchange in exchanges)
