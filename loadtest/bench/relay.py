"""What the gateway costs in CPU time and latency, beside vllm-router relaying at the same pace."""

import asyncio
import contextlib
import statistics
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import orjson
import uvloop

from loadtest.bench.client import Client, completion
from loadtest.bench.figures import Figure, medians_in_turns
from loadtest.bench.stacks import Relay, gateway_relay, router_relay, simulated_fleet
from loadtest.harness.versions import Version


@dataclass(frozen=True)
class Load:
    name: str
    connections: int
    requests: int  # on each connection, one after another
    tokens: int  # in each reply


PACED = Load("256 streams at 50 tokens/s", connections=256, requests=1, tokens=250)
SATURATED = Load("256 streams, saturated", connections=256, requests=1, tokens=1500)
ONE_TOKEN = Load("One-token requests, 32 at a time", connections=32, requests=100, tokens=1)
# How many steps share a write depends on how the cores happen to be shared, which can double a
# turn's cost. So a round is several turns.
_SATURATED_TURNS_PER_ROUND = 7
# The added wait is a difference of two waits, and the machine's drift between them can be as large.
# So each round is many short turns, rather than one long one.
IDLE_REQUESTS = 30
_IDLE_TURNS_PER_ROUND = 10
_IDLE_SECONDS_APART = 0.002


def measure(versions: Mapping[str, Version], router: str | None, rounds: int) -> list[Figure]:
    """Compare the first version with the others, and with the program `router` if there is one."""
    figures = []
    with _relays(versions, router, step_ms=20) as relays:
        figures.append(_cpu_figure(relays, PACED, rounds))
    with _relays(versions, router, step_ms=0) as relays:
        figures.append(_cpu_figure(relays, SATURATED, rounds * _SATURATED_TURNS_PER_ROUND))
        figures.append(_cpu_figure(relays, ONE_TOKEN, rounds))
        figures.append(_latency_figure(relays, rounds))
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


def _latency_figure(relays: Mapping[str, Relay], rounds: int) -> Figure:
    def run(relay: Relay) -> float:
        return uvloop.run(_seconds_added(relay)) * 1e6

    turns = rounds * _IDLE_TURNS_PER_ROUND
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
    link_reader, link_writer = await asyncio.open_connection("127.0.0.1", port)
    command_reader, command_writer = await asyncio.open_connection("127.0.0.1", port)
    path = f"/links/{time.time_ns()}"
    link_writer.write(f"POST {path} HTTP/1.1\r\nhost: bench\r\n\r\n".encode())
    await link_reader.readuntil(b'"beat"')

    waits = []
    for key in range(1, IDLE_REQUESTS + 1):
        body = orjson.dumps(_submit_body(key))
        head = (
            f"POST {path}/commands HTTP/1.1\r\nhost: bench\r\ncontent-length: {len(body)}\r\n\r\n"
        )
        began = time.perf_counter()
        command_writer.write(head.encode() + body)
        await link_reader.readuntil(b'"step"')
        waits.append(time.perf_counter() - began)
        await command_reader.readuntil(b"\r\n\r\n")
        await asyncio.sleep(_IDLE_SECONDS_APART)
    link_writer.close()
    command_writer.close()
    return statistics.median(waits)


def _submit_body(key: int) -> dict[str, object]:
    """A command that asks for one token, in version 1 of the link's protocol.

    The worker may be a baseline's, which refuses any field that it doesn't know. So the body is
    written out here, and doesn't follow this checkout's dataclasses.
    """
    sampling: dict[str, object] = {
        "max_tokens": 1,
        "seed": 0,
        "temperature": 1.0,
        "top_k": 0,
        "top_p": 1.0,
        "min_p": 0.0,
        "presence_penalty": 0.0,
        "frequency_penalty": 0.0,
        "repetition_penalty": 1.0,
        "logit_bias": [],
        "min_tokens": 0,
        "stop_token_ids": [],
        "logprobs": None,
        "prompt_logprobs": None,
        "grammar": None,
    }
    submit = {
        "key": key,
        "prompts": [[5, 6, 7, 8, 9]],
        "choices": [{"key": key, "prompt": 0, "choice": 0, "output": []}],
        "sampling": sampling,
        "priority": 0,
        "cache_salt": "",
        "continuation": False,
        "generation": 0,
        "marks": [],
        "handoff": None,
    }
    return {"number": key, "intent": None, "commands": [["submit", submit]]}
