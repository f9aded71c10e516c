"""The whole stack on the real model: its speed beside other servers, and what an update costs a stream."""

import asyncio
import random
import statistics
import time
from itertools import pairwise

import httpx
import orjson
import uvloop

from loadtest.bench.client import Client, completion
from loadtest.bench.figures import Figure, in_turns
from loadtest.bench.stacks import new_fleet
from loadtest.harness.checkpoints import REAL_BASE_MODEL, REAL_MODEL
from loadtest.harness.fleet import Fleet

_PROMPT_TOKENS, _OUTPUT_TOKENS = 128, 64


def fresh_prompt(length: int) -> list[int]:
    """No prefix cache has it."""
    return random.choices(range(1000, 30_000), k=length)


async def _rate(url: str, streams: int) -> float:
    async with httpx.AsyncClient(base_url=url, timeout=300, trust_env=False) as http:
        extras = {
            "model": (await http.get("/v1/models")).json()["data"][0]["id"],
            "stream_options": {"include_usage": True},
        }
        bodies = [
            completion(_OUTPUT_TOKENS, fresh_prompt(_PROMPT_TOKENS)) | extras
            for _ in range(streams)
        ]
        began = time.perf_counter()
        replies = await asyncio.gather(
            *(http.post("/v1/completions", json=body) for body in bodies)
        )
        seconds = time.perf_counter() - began
    last_events = [
        b"{" + reply.content.rpartition(b"data: {")[2].partition(b"\n")[0] for reply in replies
    ]
    return sum(orjson.loads(event)["usage"]["completion_tokens"] for event in last_events) / seconds


async def _gaps_across_update(fleet: Fleet, model: str) -> tuple[float, float]:
    """In milliseconds: the usual gap between two tokens before the update, and the longest across it."""
    client = await Client.connect(fleet.gateway.port)
    client.timing = True
    client.send(completion(8000))
    await asyncio.sleep(1.5)
    usual = statistics.median(b - a for a, b in pairwise(client.arrivals))
    await asyncio.to_thread(fleet.gateway.call, "/update_weights_from_disk", {"model_path": model})
    await asyncio.sleep(1)
    client.close()
    return usual * 1000, max(b - a for a, b in pairwise(client.arrivals)) * 1000


def measure(peers: dict[str, str], rounds: int) -> list[Figure]:
    with new_fleet() as fleet:
        began = time.perf_counter()
        fleet.start(engine="torch", threads=None, served_model_name="bench")
        figures = [
            Figure("Start-up", "seconds until ready", {"Tidegate": time.perf_counter() - began})
        ]
        servers = {"Tidegate": fleet.gateway.url, **peers}
        in_turns(servers, 1, lambda url: uvloop.run(_rate(url, 1)))  # warms each up
        for streams in (1, 16):
            values = in_turns(
                servers, rounds, lambda url, streams=streams: uvloop.run(_rate(url, streams))
            )
            figures.append(Figure(f"{streams} at a time", "output tokens/s", values))
        runs = [
            uvloop.run(_gaps_across_update(fleet, (REAL_BASE_MODEL, REAL_MODEL)[run % 2]))
            for run in range(rounds)
        ]
        gaps = {
            "longest": max(longest for _, longest in runs),
            "usual": statistics.median(usual for usual, _ in runs),
        }
        return [*figures, Figure("A stream across an update", "ms between tokens", gaps)]
