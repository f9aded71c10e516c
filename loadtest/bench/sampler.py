"""What the sampler costs: the host's share of a GPU's step, and all of it on the CPU.

The host's share is measured without a GPU. Torch's `meta` device, which computes nothing, stands in
for one. Each operator there is charged what a launch costs, in place of the time that it took.
"""

import functools
import itertools
import random
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from engine_worker.scheduling.step import Chunk
from engine_worker.torch_engine.sampling.reductions import CPU_REDUCTIONS, PLAIN_REDUCTIONS
from engine_worker.torch_engine.sampling.sampler import Sampler
from loadtest.bench.figures import Figure
from tidegate.protocol.sampling import Sampling

_GPU_ROWS = 256
_GPU_CONTEXT = 1500
_GPU_VOCABULARY = 128_256  # Llama 3's
_CPU_CONTEXT = 160
_CPU_VOCABULARY = 49_152  # SmolLM2's
_LAUNCH_SECONDS = 8e-6
_SETTINGS: dict[str, dict[str, Any]] = {
    "greedy": {"temperature": 0},
    "a temperature": {"temperature": 0.8},
    "a penalty and a temperature": {"temperature": 0.8, "repetition_penalty": 1.1},
}


class _StandInGpu(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.correction = 0.0  # the seconds to add to those measured

    def __torch_function__(
        self, call: Callable[..., Any], types: Any, arguments: Any = (), named: Any = None
    ) -> Any:
        if call is Tensor.pin_memory:
            return arguments[0].clone()
        began = time.perf_counter()
        is_download = call is Tensor.to and arguments[1] == "cpu"
        if is_download:
            result = torch.ones_like(arguments[0], device="cpu")
        else:
            result = call(*arguments, **named or {})
        first = result[0] if isinstance(result, tuple) else result
        is_on_device = isinstance(first, Tensor) and first.is_meta
        if is_download or call is Tensor.__setitem__ or (is_on_device and call is not Tensor.view):
            self.correction += _LAUNCH_SECONDS - (time.perf_counter() - began)
        return result


def measure(rounds: int) -> list[Figure]:
    with torch.inference_mode():
        figures = [_host_work(steps=40 * rounds)]
        figures += [_on_the_cpu(rows, steps=100 * rounds) for rows in (1, 16)]
    return figures


def _host_work(steps: int) -> Figure:
    values = {}
    for name, settings in reversed(_SETTINGS.items()):
        step = _decodes(_GPU_ROWS, _GPU_CONTEXT, _GPU_VOCABULARY, settings, as_on_a_gpu=True)
        _host_seconds(next(step))  # every sequence is new to the first
        values[name] = 1e6 * statistics.mean(_host_seconds(next(step)) for _ in range(steps))
    return Figure(f"{_GPU_ROWS} rows of {_GPU_CONTEXT} tokens", "µs of the host's work", values)


def _on_the_cpu(rows: int, steps: int) -> Figure:
    values = {}
    for name, settings in _SETTINGS.items():
        step = _decodes(rows, _CPU_CONTEXT, _CPU_VOCABULARY, settings, as_on_a_gpu=False)
        values[name] = 1e6 * statistics.median(_seconds(next(step)) for _ in range(steps))
    return Figure(f"A batch of {rows} on the CPU", "µs", values)


def _seconds(step: Callable[[], object]) -> float:
    began = time.perf_counter()
    step()
    return time.perf_counter() - began


def _host_seconds(step: Callable[[], object]) -> float:
    gpu = _StandInGpu()
    with gpu:
        seconds = _seconds(step)
    return seconds + gpu.correction


def _decodes(
    rows: int, context: int, vocab_size: int, settings: dict[str, Any], *, as_on_a_gpu: bool
) -> Iterator[Callable[[], object]]:
    """Step after step, of one batch in which the oldest sequence gives way every eighth step."""
    rng = random.Random(0)
    logits = torch.randn(rows, vocab_size, device="meta" if as_on_a_gpu else "cpu")
    reductions = PLAIN_REDUCTIONS if as_on_a_gpu else CPU_REDUCTIONS
    sampler = Sampler(lambda hidden: hidden, vocab_size, "raw_logprobs", reductions)

    def newcomer() -> Chunk:
        tokens = rng.choices(range(vocab_size), k=context)
        sampling = Sampling(max_tokens=context, seed=rng.getrandbits(32), **settings)
        return Chunk(tokens, context // 2, context - 1, context, [], sampling, 0, samples=True)

    chunks = [newcomer() for _ in range(rows)]
    for number in itertools.count(1):
        yield functools.partial(sampler.results, logits.clone(), chunks)
        for chunk in chunks:
            # The token of an overlapped chunk reaches the host only after the chunk's launch.
            known = chunk.end if as_on_a_gpu else chunk.end + 1
            chunk.tokens += rng.choices(range(vocab_size), k=known - len(chunk.tokens))
        chunks = [
            replace(chunk, start=chunk.end, end=chunk.end + 1, follows=row if as_on_a_gpu else None)
            for row, chunk in enumerate(chunks)
        ]
        if number % 8 == 0:
            chunks = [*chunks[1:], newcomer()]
