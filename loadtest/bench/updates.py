"""What it costs to replace a worker's weights: in time, in memory, and to a running stream.

On the CPU the model is the real one. On a GPU it has the shape of Llama 3.1 8B and random weights,
and the trainer shares the worker's device.
"""

import contextlib
import os
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import psutil
import torch
from safetensors.torch import load_file, save_file

from engine_worker.checkpoints.config import read_config
from engine_worker.checkpoints.files import CONFIG_FILES, TENSOR_FILES, locate
from loadtest.bench.bare_broadcast import bare_broadcast
from loadtest.bench.client import completion
from loadtest.bench.figures import Figure, medians_in_turns
from loadtest.bench.gaps import gap_figure
from loadtest.bench.stacks import new_fleet
from loadtest.bench_engine import SHAPES
from loadtest.harness.checkpoints import write_config_and_tokenizer
from loadtest.harness.fleet import Fleet
from loadtest.harness.memory import memory_of
from tidegate import TrainerClient
from tidegate.runtime.threads import return_freed_memory, start_thread

Weights = dict[str, torch.Tensor]

_MIB = 1 << 20
# Each turn is short, so a median of a few would be mostly noise.
_TURNS_PER_ROUND = 5
# A worker frees its old weights after the commit, which is no cost of the next turn.
_SETTLE_SECONDS = 0.5


def measure(rounds: int) -> list[Figure]:
    with new_fleet() as fleet, contextlib.ExitStack() as cleanup:
        weights = _random_8b(fleet) if torch.cuda.is_available() else _real_weights(fleet)
        sizes = [tensor.nbytes for tensor in weights.values()]
        size = sum(sizes)
        fleet.start(
            engine="torch",
            threads=None,
            max_model_len=8192,
            gpu_memory_utilization=0.7,  # the trainer's copy needs room too
            served_model_name="bench",
        )
        sharing = cleanup.enter_context(TrainerClient(fleet.gateway.url))
        gloo = cleanup.enter_context(TrainerClient(fleet.gateway.url, backend="gloo"))
        bare = {
            "bare, by tensor into new memory": cleanup.enter_context(
                bare_broadcast(sizes, reuse=False)
            ),
            "bare, at once into used memory": cleanup.enter_context(
                bare_broadcast([size], reuse=True)
            ),
        }
        turns = rounds * _TURNS_PER_ROUND

        # A fleet has one group, so the two clients can't take turns without forming it each time.
        figures = []
        for name, trainer in [("over gloo", gloo), ("through shared memory", sharing)]:
            push = partial(trainer.push, weights)
            trainer_memory = _peak_growth([os.getpid()], push)  # this one forms the group
            subjects: dict[str, Callable[[], object]] = {"push": push, **bare}
            figures += [
                Figure(f"A push {name}", "ms", medians_in_turns(subjects, turns, _milliseconds)),
                _worker_memory_figure(f"A worker during a push {name}", fleet, push, size),
                _trainer_memory_figure(f"A trainer during a push {name}", trainer_memory, weights),
            ]

        from_disk = partial(sharing.update_from_disk, str(fleet.model))
        times = medians_in_turns({"update": from_disk}, rounds, _milliseconds)
        figures.append(Figure("An update from the page cache", "ms", times))
        figures.append(_worker_memory_figure("A worker during it", fleet, from_disk, size))
        figures.append(gap_figure("A stream across it", fleet, from_disk, turns))
        push = partial(sharing.push, weights)
        figures.append(gap_figure("A stream across a push", fleet, push, turns))
        return figures


def _real_weights(fleet: Fleet) -> Weights:
    fleet.model = locate(str(fleet.model), [*CONFIG_FILES, *TENSOR_FILES, "tokenizer*"])
    mapped = load_file(fleet.model / "model.safetensors")
    return {name: tensor.clone() for name, tensor in mapped.items()}


def _random_8b(fleet: Fleet) -> Weights:
    folder = Path(fleet.folder, "model")
    write_config_and_tokenizer(folder, **SHAPES["8b"], head_dim=128)
    weights = {}
    for name, shape in read_config(folder).tensor_shapes().items():
        values = torch.empty(shape, dtype=torch.bfloat16, device="cuda")
        weights[name] = values.normal_(mean=1 if "norm" in name else 0, std=0.02)
    save_file(weights, folder / "model.safetensors")
    fleet.model = folder
    return weights


def _milliseconds(work: Callable[[], object]) -> float:
    time.sleep(_SETTLE_SECONDS)
    began = time.perf_counter()
    work()
    return (time.perf_counter() - began) * 1000


# Memory


def _worker_memory_figure(load: str, fleet: Fleet, push: Callable[[], object], size: int) -> Figure:
    fleet.gateway.call("/v1/completions", completion(2, [1, 2]) | {"stream": False})
    worker = psutil.Process(fleet.workers[0].pid)
    pids = [process.pid for process in (worker, *worker.children())]
    time.sleep(_SETTLE_SECONDS)
    usual = memory_of(pids)
    peak = usual + _peak_growth(pids, push)
    return Figure(load, "MiB", {"peak": peak / _MIB, "usual plus a copy": (usual + size) / _MIB})


def _trainer_memory_figure(load: str, growth: int, weights: Weights) -> Figure:
    largest = max(tensor.nbytes for tensor in weights.values())
    return Figure(load, "MiB", {"extra": growth / _MIB, "largest tensor twice": 2 * largest / _MIB})


def _peak_growth(pids: list[int], work: Callable[[], object]) -> int:
    return_freed_memory()
    before = memory_of(pids)
    ended = threading.Event()

    def watch() -> int:
        peak = before
        while not ended.wait(0.002):
            peak = max(peak, memory_of(pids))
        return peak

    watching = start_thread(watch)
    try:
        work()
    finally:
        ended.set()
    return watching.result() - before
