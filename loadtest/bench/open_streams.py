"""What thousands of slow streams cost the gateway, in memory and CPU time."""

import asyncio
import statistics
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import uvloop

from loadtest.bench.client import Client, completion
from loadtest.bench.figures import Figure, in_turns
from loadtest.bench.stacks import gateway_relay, simulated_fleet
from loadtest.harness.fleet import Fleet
from loadtest.harness.versions import Version

STREAM_COUNTS = (5000, 500)
MEASURED_SECONDS = 6
_STEP_MS = 250
# An idle gateway gives back what its start has freed, which would be taken off the streams' cost.
_SETTLING_SECONDS = 4.5


@dataclass(frozen=True)
class _Cost:
    kib_per_stream: float
    microseconds_per_token: float


def measure(versions: Mapping[str, Version], rounds: int) -> list[Figure]:
    """Compare the stream counts on the first version, and the versions at each count.

    Every run starts a fleet, which is slow. So a version that stands alone gets one round.
    """
    first_version, *other_versions = versions
    if not other_versions:
        rounds = 1

    by_count = {}
    comparisons = []
    for streams in STREAM_COUNTS:
        runs = in_turns(versions, rounds, partial(_run, streams=streams))
        by_version = {name: _median(costs) for name, costs in runs.items()}
        by_count[f"{streams:,} streams"] = by_version[first_version]
        if other_versions:
            comparisons += _figures(f"{streams:,} open streams at 4 tokens/s", by_version)
    return _figures("Open streams at 4 tokens/s", by_count) + comparisons


def _run(version: Version, streams: int) -> _Cost:
    # A gateway that has served before would reuse its memory, so each run has a new one.
    with simulated_fleet(version, _STEP_MS) as fleet:
        return uvloop.run(_hold_open(fleet, streams))


async def _hold_open(fleet: Fleet, streams: int) -> _Cost:
    """Open the streams, and measure once all of them flow. Raises if any of them ends."""
    relay = gateway_relay(fleet)
    await asyncio.sleep(_SETTLING_SECONDS)
    memory_before = relay.memory_bytes()
    clients = []
    for _ in range(streams):
        client = await Client.connect(relay.port)
        client.send(completion(8000))
        clients.append(client)
    async with asyncio.timeout(120):
        while not all(client.arrivals or client.ended.done() for client in clients):
            await asyncio.sleep(0.1)

    cpu_before = relay.cpu_seconds()
    tokens_before = fleet.total("generated_tokens")
    await asyncio.sleep(MEASURED_SECONDS)
    cpu_seconds = relay.cpu_seconds() - cpu_before
    tokens = fleet.total("generated_tokens") - tokens_before
    memory = relay.memory_bytes() - memory_before

    failures = [client.ended.exception() for client in clients if client.ended.done()]
    if failures:
        raise RuntimeError(f"{len(failures)} of {streams} streams ended early: {failures[0]}")
    for client in clients:
        client.close()
    return _Cost(
        kib_per_stream=memory / 1024 / streams,
        microseconds_per_token=cpu_seconds * 1e6 / tokens,
    )


def _median(costs: list[_Cost]) -> _Cost:
    return _Cost(
        kib_per_stream=statistics.median(cost.kib_per_stream for cost in costs),
        microseconds_per_token=statistics.median(cost.microseconds_per_token for cost in costs),
    )


def _figures(load: str, costs: Mapping[str, _Cost]) -> list[Figure]:
    memory = {name: cost.kib_per_stream for name, cost in costs.items()}
    cpu = {name: cost.microseconds_per_token for name, cost in costs.items()}
    return [Figure(load, "KiB per stream", memory), Figure(load, "µs of CPU per token", cpu)]
