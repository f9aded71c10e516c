"""What the gateway costs in CPU time and latency, beside vllm-router relaying at the same pace."""

import asyncio
import contextlib
import statistics
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import uvloop

from loadtest.bench.bare_link import BareLink
from loadtest.bench.client import Client, completion
from loadtest.bench.figures import Figure, median_of, medians_in_turns
from loadtest.bench.stacks import Relay, gateway_relay, router_relay, simulated_fleet
from loadtest.harness.versions import Version


@dataclass(frozen=True)
class Load:
    name: str
    connections: int
    requests: int  # on each connection, one after another
    tokens: int  # in each reply


PACED = Load("256 streams at 50 tokens/s", connections=256, requests=1, tokens=250)
FAST = Load("256 streams at 1,000 tokens/s", connections=256, requests=1, tokens=1500)
SATURATED = Load("256 streams, saturated", connections=256, requests=1, tokens=1500)
ONE_TOKEN = Load("One-token requests, 32 at a time", connections=32, requests=100, tokens=1)
# How many steps share a write depends on how the cores happen to be shared, which can double a
# turn's cost. So a round is several turns.
_FAST_TURNS_PER_ROUND = 7
_REQUEST_TURNS_PER_ROUND = 3
# The added wait is a difference of two waits, and the machine's drift between them can be as large.
# So each round is many short turns, rather than one long one.
IDLE_REQUESTS = 30
_IDLE_TURNS_PER_ROUND = 10
_IDLE_SECONDS_APART = 0.002


def measure(versions: Mapping[str, Version], router: str | None, rounds: int) -> list[Figure]:
    """Compare the first version with the others, and with the program `router` if there is one."""
    # Two fleets of the same code differ by several percent, so each round has new ones.
    by_round = [_round(versions, router) for _ in range(rounds)]
    return [median_of(figures) for figures in zip(*by_round, strict=True)]


def _round(versions: Mapping[str, Version], router: str | None) -> list[Figure]:
    figures = []
    with _relays(versions, router, step_ms=20) as relays:
        figures.append(_cpu_figure(relays, PACED, turns=1))
    with _relays(versions, router, step_ms=1) as relays:
        figures.append(_cpu_figure(relays, FAST, _FAST_TURNS_PER_ROUND))
    with _relays(versions, router, step_ms=0) as relays:
        figures.append(_cpu_figure(relays, SATURATED, _FAST_TURNS_PER_ROUND))
        figures.append(_cpu_figure(relays, ONE_TOKEN, _REQUEST_TURNS_PER_ROUND))
        figures.append(_latency_figure(relays, _IDLE_TURNS_PER_ROUND))
    return figures


@contextlib.contextmanager
def _relays(
    versions: Mapping[str, Version], router: str | None, step_ms: float
) -> Iterator[dict[str, Relay]]:
    with contextlib.ExitStack() as cleanup:
        relays = {}
        for name, version in versions.items():
            fleet = cleanup.enter_context(simulated_fleet(version, step_ms))
            relays[name] = gateway_relay(fleet)
        if router:
            relays["vllm-router"] = cleanup.enter_context(router_relay(router, step_ms))
        yield relays


# CPU time


def _cpu_figure(relays: Mapping[str, Relay], load: Load, turns: int) -> Figure:
    def run(relay: Relay) -> float:
        return uvloop.run(_cpu_seconds_per_token(relay, load)) * 1e6

    unit = "µs of CPU per token" if load.tokens > 1 else "µs of CPU per request"
    return Figure(load.name, unit, medians_in_turns(relays, turns, run))


async def _cpu_seconds_per_token(relay: Relay, load: Load) -> float:
    async def send_requests(client: Client) -> None:
        for _ in range(load.requests):
            await client.send(completion(load.tokens))
        client.close()

    clients = [await Client.connect(relay.port) for _ in range(load.connections)]
    cpu_before = relay.cpu_seconds()
    await asyncio.gather(*map(send_requests, clients))
    cpu_seconds = relay.cpu_seconds() - cpu_before
    return cpu_seconds / (load.connections * load.requests * load.tokens)


# Latency


def _latency_figure(relays: Mapping[str, Relay], turns: int) -> Figure:
    def run(relay: Relay) -> float:
        return uvloop.run(_seconds_added(relay)) * 1e6

    return Figure("Idle", "µs added to the first token", medians_in_turns(relays, turns, run))


async def _seconds_added(relay: Relay) -> float:
    """How much later the first token comes through the relay than straight from its source."""
    relayed = await _first_token(relay.port)
    if relay.source_is_worker:
        direct = await _first_token_from_worker(relay.source_port)
    else:
        direct = await _first_token(relay.source_port)
    return relayed - direct


async def _first_token(port: int) -> float:
    """The median wait for a completion's first token, in seconds."""
    client = await Client.connect(port)
    waits = []
    for _ in range(IDLE_REQUESTS):
        await client.send(completion(1))
        waits.append(client.seconds_to_first_token())
        await asyncio.sleep(_IDLE_SECONDS_APART)
    client.close()
    return statistics.median(waits)


async def _first_token_from_worker(port: int) -> float:
    """The median wait for a worker's first token, with this process playing a gateway on a link."""
    link = await BareLink.open(port)
    waits = []
    for key in range(1, IDLE_REQUESTS + 1):
        waits.append(await link.seconds_to_first_token(key))
        await asyncio.sleep(_IDLE_SECONDS_APART)
    link.close()
    return statistics.median(waits)
