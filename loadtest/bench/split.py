"""Running streams while long prompts arrive: a split fleet beside two ordinary workers, one core each."""

import asyncio
import os
import statistics
from itertools import pairwise

import psutil
import uvloop

from loadtest.bench.client import Client, completion
from loadtest.bench.figures import Figure
from loadtest.bench.serving import fresh_prompt
from loadtest.bench.stacks import new_fleet

_STREAMS = 4
_PROMPTS, _PROMPT_TOKENS, _SECONDS_APART = 10, 1024, 4
_FIGURES = [
    ("Running streams", "p99 ms between tokens"),
    ("Running streams", "longest ms between tokens"),
    ("Running streams", "median ms between tokens"),
    ("Long prompts", "median ms to the first token"),
]


async def _latencies(port: int) -> list[float]:
    """In milliseconds, as `_FIGURES` lists them."""
    streams = [await Client.connect(port) for _ in range(_STREAMS)]
    for stream in streams:
        stream.timing = True
        stream.send(completion(4000, fresh_prompt(8)))
    await asyncio.sleep(2)
    long = [await Client.connect(port) for _ in range(_PROMPTS)]
    for client in long:
        client.send(completion(4, fresh_prompt(_PROMPT_TOKENS)))
        await asyncio.sleep(_SECONDS_APART)
    await asyncio.gather(*(client.ended for client in long))
    gaps = [later - earlier for stream in streams for earlier, later in pairwise(stream.arrivals)]
    for client in streams + long:
        client.close()
    waits = [client.arrivals[0] - client.sent_at for client in long]
    p99 = statistics.quantiles(gaps, n=100)[-1]
    return [
        1000 * each for each in (p99, max(gaps), statistics.median(gaps), statistics.median(waits))
    ]


def measure() -> list[Figure]:
    results = {}
    for name, roles in {"split": ("prefill", "decode"), "two ordinary": ("both", "both")}.items():
        with new_fleet() as fleet:
            workers = [
                fleet.add_worker(engine="torch", device="cpu", served_model_name="bench", role=role)
                for role in roles
            ]
            fleet.add_gateway()
            fleet.wait_ready(len(roles))
            for worker, core in zip(workers, sorted(os.sched_getaffinity(0)), strict=False):
                for thread in psutil.Process(worker.pid).threads():
                    os.sched_setaffinity(thread.id, {core})
            results[name] = uvloop.run(_latencies(fleet.gateway.port))
            received = fleet.gateway.metric("tidegate_handoffs_total", outcome="received")
            if received != _PROMPTS * ("prefill" in roles):
                raise RuntimeError(f"{received:.0f} of {_PROMPTS} prompts were handed off")
    return [
        Figure(load, unit, {name: result[index] for name, result in results.items()})
        for index, (load, unit) in enumerate(_FIGURES)
    ]
