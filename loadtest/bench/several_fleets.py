"""What a request costs a gateway that follows many fleets, beside one with a single fleet."""

import asyncio
import contextlib
import statistics
import tempfile
import time

import psutil
import uvloop

from loadtest.bench.client import Client, completion
from loadtest.bench.figures import Figure, in_turns
from loadtest.harness.checkpoints import write_checkpoint
from loadtest.harness.fleets import Fleets
from loadtest.harness.processes import Server

FLEETS = 20
CONNECTIONS = 32
REQUESTS = 15  # on each connection, one after another
IDLE_SECONDS = 5
# The machine's speed drifts by more than the gateways differ, so turns are short and many. Only
# their mean counts in full the polling that falls in some of them.
_TURNS_PER_ROUND = 40


def measure(rounds: int) -> list[Figure]:
    """Both gateways relay to the same worker, so that as many requests share each write."""
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.closing(Fleets(folder, write_checkpoint(folder))) as fleets,
    ):
        fleets.add("bench", step_ms=0)
        for number in range(1, FLEETS):
            fleets.add(f"another-{number}")
        gateways = {
            f"{FLEETS} fleets": fleets.add_gateway(),
            "1 fleet": fleets.add_gateway(fleet=["bench"]),
        }
        fleets.wait_ready()
        turns = in_turns(gateways, rounds * _TURNS_PER_ROUND, _microseconds)
        per_request = {name: statistics.mean(each) for name, each in turns.items()}
        load = f"One-token requests, {CONNECTIONS} at a time"
        return [
            Figure(load, "µs of CPU per request", per_request),
            Figure("Idle", "ms of CPU a second", _idle_milliseconds(gateways)),
        ]


def _microseconds(gateway: Server) -> float:
    """Per request, with all that the gateway does meanwhile for its other fleets."""
    before = _cpu_seconds(gateway)
    uvloop.run(_send_requests(gateway))
    return (_cpu_seconds(gateway) - before) / (CONNECTIONS * REQUESTS) * 1e6


async def _send_requests(gateway: Server) -> None:
    async def on_one_connection() -> None:
        client = await Client.connect(gateway.port)
        for _ in range(REQUESTS):
            await client.send(completion(1))
        client.close()

    await asyncio.gather(*(on_one_connection() for _ in range(CONNECTIONS)))


def _idle_milliseconds(gateways: dict[str, Server]) -> dict[str, float]:
    before = {name: _cpu_seconds(gateway) for name, gateway in gateways.items()}
    time.sleep(IDLE_SECONDS)
    used = {name: _cpu_seconds(gateway) - before[name] for name, gateway in gateways.items()}
    return {name: seconds / IDLE_SECONDS * 1000 for name, seconds in used.items()}


def _cpu_seconds(gateway: Server) -> float:
    times = psutil.Process(gateway.pid).cpu_times()
    return times.user + times.system
