"""How long a running stream stands still during an update."""

import asyncio
import statistics
from collections.abc import Callable

import uvloop

from loadtest.bench.client import Client, completion
from loadtest.bench.figures import Figure
from loadtest.harness.fleet import Fleet


def gap_figure(load: str, fleet: Fleet, update: Callable[[], object], rounds: int) -> Figure:
    gaps = [uvloop.run(_gaps_across(fleet, update)) for _ in range(rounds)]
    longest = max(longest for _, longest in gaps)
    usual = statistics.median(usual for usual, _ in gaps)
    return Figure(load, "ms between tokens", {"longest": longest, "usual": usual})


async def _gaps_across(fleet: Fleet, update: Callable[[], object]) -> tuple[float, float]:
    """The usual gap between two tokens before the update, and the longest across it, in ms."""
    client = await Client.connect(fleet.gateway.port)
    client.time_every_event = True
    client.send(completion(8000))
    while len(client.arrivals) < 20 and not client.ended.done():
        await asyncio.sleep(0.1)
    usual = statistics.median(client.seconds_between_tokens())

    await asyncio.to_thread(update)
    await asyncio.sleep(1)
    client.close()
    longest = max(client.seconds_between_tokens())
    return usual * 1000, longest * 1000
