"""What the gateway costs, as CPU time of its process, beside vllm-router relaying the same pace."""

import asyncio
import contextlib
import statistics
import time
from collections.abc import Awaitable, Callable

import orjson
import uvloop

from loadtest.bench.client import Client, completion
from loadtest.bench.figures import Figure, in_turns
from loadtest.bench.stacks import Relay, router_relay, simulated_fleet
from loadtest.harness.fleet import Fleet
from tidegate.protocol.commands import ChoiceStart, Submit
from tidegate.protocol.sampling import Sampling

_IDLE_REQUESTS = 300


async def _cpu_per(relay: Relay, connections: int, requests: int, tokens: int) -> float:
    """Microseconds per token."""
    clients = [await Client.connect(relay.port) for _ in range(connections)]

    async def run(client: Client) -> None:
        for _ in range(requests):
            await client.send(completion(tokens))
        client.close()

    before = relay.cpu_seconds()
    await asyncio.gather(*map(run, clients))
    return (relay.cpu_seconds() - before) * 1e6 / (connections * requests * tokens)


async def _first_token(port: int) -> float:
    client, waits = await Client.connect(port), []
    for _ in range(_IDLE_REQUESTS):
        await client.send(completion(1))
        waits.append(client.arrivals[0] - client.sent_at)
        await asyncio.sleep(0.002)
    client.close()
    return statistics.median(waits)


async def _first_token_from_worker(port: int) -> float:
    """With this process in the gateway's place on a link."""
    (lines, link), (replies, commands) = [
        await asyncio.open_connection("127.0.0.1", port) for _ in range(2)
    ]
    path, waits = f"/links/{time.time_ns()}".encode(), []
    link.write(b"POST %b HTTP/1.1\r\nhost: bench\r\n\r\n" % path)
    await lines.readuntil(b'"beat"')
    for key in range(1, _IDLE_REQUESTS + 1):
        submit = Submit(key, [[5, 6, 7, 8, 9]], [ChoiceStart(key, 0, 0, [])], Sampling(1))
        body = orjson.dumps({"number": key, "intent": None, "commands": [["submit", submit]]})
        began = time.perf_counter()
        commands.write(
            b"POST %b/commands HTTP/1.1\r\nhost: bench\r\ncontent-length: %d\r\n\r\n%b"
            % (path, len(body), body)
        )
        await lines.readuntil(b'"step"')
        waits.append(time.perf_counter() - began)
        await replies.readuntil(b"\r\n\r\n")
        await asyncio.sleep(0.002)
    link.close()
    commands.close()
    return statistics.median(waits)


async def _added_wait(relay: Relay, direct: Callable[[int], Awaitable[float]]) -> float:
    return (await _first_token(relay.port) - await direct(relay.source_port)) * 1e6


def compare(router: str | None, rounds: int) -> list[Figure]:
    figures = []
    for step_ms, loads in (
        (20, {"256 streams at 50 tokens/s": (256, 1, 250)}),
        (
            0,
            {
                "256 streams, saturated": (256, 1, 1500),
                "One-token requests, 32 at a time": (32, 100, 1),
            },
        ),
    ):
        with contextlib.ExitStack() as stack:
            relays = {"Tidegate": stack.enter_context(simulated_fleet(step_ms))[0]}
            if router:
                relays["vllm-router"] = stack.enter_context(router_relay(router, step_ms))
            for name, load in loads.items():
                values = in_turns(
                    relays, rounds, lambda relay, load=load: uvloop.run(_cpu_per(relay, *load))
                )
                figures.append(
                    Figure(
                        name,
                        "µs of CPU per token" if load[2] > 1 else "µs of CPU per request",
                        values,
                    )
                )
            if not step_ms:
                direct = {relays["Tidegate"].port: _first_token_from_worker}
                values = in_turns(
                    relays,
                    rounds,
                    lambda r, direct=direct: uvloop.run(
                        _added_wait(r, direct.get(r.port, _first_token))
                    ),
                )
                figures.append(Figure("Idle", "µs added to the first token", values))
    return figures


async def _hold_open(relay: Relay, fleet: Fleet, streams: int) -> tuple[float, float]:
    """KiB per stream, and µs per token once all are flowing. Raises if any stream fails."""
    memory, clients = relay.process.memory_info().rss, []
    for _ in range(streams):
        clients.append(await Client.connect(relay.port))
        clients[-1].send(completion(8000))
    async with asyncio.timeout(120):
        while not all(client.arrivals or client.ended.done() for client in clients):
            await asyncio.sleep(0.1)
    before, tokens = relay.cpu_seconds(), fleet.total("generated_tokens")
    await asyncio.sleep(6)
    cost = (relay.cpu_seconds() - before) * 1e6 / (fleet.total("generated_tokens") - tokens)
    size = (relay.process.memory_info().rss - memory) / 1024 / streams
    if failed := [client.ended.exception() for client in clients if client.ended.done()]:
        raise RuntimeError(f"{len(failed)} of {streams} streams ended early: {failed[0]}")
    for client in clients:
        client.close()
    return size, cost


def open_streams() -> list[Figure]:
    results = {}
    for streams in (5000, 500):
        with simulated_fleet(step_ms=250) as (relay, fleet):
            results[f"{streams:,} streams"] = uvloop.run(_hold_open(relay, fleet, streams))
    return [
        Figure(
            "Open streams at 4 tokens/s",
            unit,
            {name: result[index] for name, result in results.items()},
        )
        for index, unit in enumerate(("KiB per stream", "µs of CPU per token"))
    ]
