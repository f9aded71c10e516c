"""How much long prompts stall running streams, with and without a prefill worker.

A split fleet, of one prefill and one decode worker, is compared with two ordinary workers. Each
worker has one core.
"""

import asyncio
import os
import statistics
from dataclasses import dataclass

import psutil
import uvloop

from loadtest.bench.client import Client, completion, fresh_prompt
from loadtest.bench.figures import Figure
from loadtest.bench.stacks import new_fleet
from loadtest.harness.processes import Server

_STREAMS = 4
_LONG_PROMPTS = 10
_LONG_PROMPT_TOKENS = 1024
_SECONDS_APART = 4


@dataclass(frozen=True)
class _Latencies:
    """In seconds."""

    between_tokens: list[float]  # of the running streams
    to_first_token: list[float]  # of the long prompts


def measure() -> list[Figure]:
    results = {
        "split": _run(roles=("prefill", "decode")),
        "two ordinary": _run(roles=("both", "both")),
    }
    p99_gap = {}
    longest_gap = {}
    median_gap = {}
    median_wait = {}
    for name, latencies in results.items():
        p99_gap[name] = 1000 * statistics.quantiles(latencies.between_tokens, n=100)[-1]
        longest_gap[name] = 1000 * max(latencies.between_tokens)
        median_gap[name] = 1000 * statistics.median(latencies.between_tokens)
        median_wait[name] = 1000 * statistics.median(latencies.to_first_token)
    return [
        Figure("Running streams", "p99 ms between tokens", p99_gap),
        Figure("Running streams", "longest ms between tokens", longest_gap),
        Figure("Running streams", "median ms between tokens", median_gap),
        Figure("Long prompts", "median ms to the first token", median_wait),
    ]


def _run(roles: tuple[str, ...]) -> _Latencies:
    with new_fleet() as fleet:
        for role in roles:
            fleet.add_worker(engine="torch", device="cpu", served_model_name="bench", role=role)
        fleet.add_gateway()
        fleet.wait_ready(len(roles))
        _pin_to_own_cores(fleet.workers)

        latencies = uvloop.run(_send_load(fleet.gateway.port))

        handed_off = fleet.gateway.metric("tidegate_handoffs_total", outcome="received")
        expected = _LONG_PROMPTS if "prefill" in roles else 0
        if handed_off != expected:
            raise RuntimeError(f"{handed_off:.0f} of {_LONG_PROMPTS} prompts were handed off")
        return latencies


def _pin_to_own_cores(workers: list[Server]) -> None:
    cores = sorted(os.sched_getaffinity(0))
    for worker, core in zip(workers, cores, strict=False):
        for thread in psutil.Process(worker.pid).threads():
            os.sched_setaffinity(thread.id, {core})


async def _send_load(port: int) -> _Latencies:
    streams = [await Client.connect(port) for _ in range(_STREAMS)]
    for client in streams:
        client.time_every_event = True
        client.send(completion(4000, fresh_prompt(8)))
    await asyncio.sleep(2)

    long_prompts = [await Client.connect(port) for _ in range(_LONG_PROMPTS)]
    for client in long_prompts:
        client.send(completion(4, fresh_prompt(_LONG_PROMPT_TOKENS)))
        await asyncio.sleep(_SECONDS_APART)
    await asyncio.gather(*(client.ended for client in long_prompts))

    gaps = []
    for client in streams:
        gaps += client.seconds_between_tokens()
    for client in streams + long_prompts:
        client.close()
    waits = [client.seconds_to_first_token() for client in long_prompts]
    return _Latencies(between_tokens=gaps, to_first_token=waits)
