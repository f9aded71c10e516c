"""What an idle fleet costs Redis, and how long a pause takes, as the fleet grows."""

import contextlib
import statistics
import tempfile
import time

from loadtest.bench.figures import Figure
from loadtest.harness.checkpoints import write_checkpoint
from loadtest.harness.fleet import Fleet

SIZES = (4, 16, 64)
IDLE_SECONDS = 10
_PAUSES = 7


def measure() -> list[Figure]:
    commands = {}
    cpu = {}
    pauses = {}
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.closing(Fleet(folder, write_checkpoint(folder))) as fleet,
    ):
        fleet.add_gateway()
        for size in SIZES:
            while len(fleet.workers) < size:
                fleet.add_worker()
            fleet.wait_ready(size)
            name = f"{size} workers"
            commands[name], cpu[name] = _idle_load(fleet)
            pauses[name] = statistics.median(_pause_seconds(fleet) for _ in range(_PAUSES)) * 1000
    return [
        Figure("Idle", "Redis commands a second", commands),
        Figure("Idle", "ms of Redis's CPU a second", cpu),
        Figure("A pause", "ms", pauses),
    ]


def _idle_load(fleet: Fleet) -> tuple[float, float]:
    """Commands and milliseconds of CPU, per second. Commands within scripts count too."""
    before = _totals(fleet)
    time.sleep(IDLE_SECONDS)
    after = _totals(fleet)
    return (after[0] - before[0]) / IDLE_SECONDS, (after[1] - before[1]) * 1000 / IDLE_SECONDS


def _totals(fleet: Fleet) -> tuple[int, float]:
    info = fleet.redis.client.info()
    return info["total_commands_processed"], info["used_cpu_sys"] + info["used_cpu_user"]


def _pause_seconds(fleet: Fleet) -> float:
    began = time.perf_counter()
    fleet.gateway.call("/pause", mode="keep")
    seconds = time.perf_counter() - began
    fleet.gateway.call("/resume")
    return seconds
