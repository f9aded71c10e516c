"""Time the torch engine's steps on random weights, without a scheduler or a gateway.

    speed          decode and prefill rates; on CUDA, the share of memory bandwidth
    scaling        a step's cost at ten times the longest context, batch and pool
    update         the longest gap in a stream while all weights are replaced
    deterministic  what --deterministic costs on CUDA, in turns with the usual engine

Run one as `python -m loadtest.bench_engine speed`. Times are the host's, of whole `step` calls
with their sampling.
"""

import argparse
import math
import random
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import torch

from engine_worker.checkpoints.config import EMBEDDING, ModelConfig, parse_config
from engine_worker.checkpoints.tensor import TensorInfo
from engine_worker.engines.interface import EngineOptions, StagedWeights
from engine_worker.scheduling.step import BLOCK_SIZE, Chunk, blocks_for
from engine_worker.torch_engine.engine import TorchEngine
from tidegate.protocol.sampling import Sampling

SHAPES: dict[str, dict[str, Any]] = {
    # Llama 3.1 8B
    "8b": {
        "model_type": "llama",
        "max_position_embeddings": 32768,
        "vocab_size": 128256,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
    },
    # SmolLM2-135M
    "135m": {
        "model_type": "llama",
        "max_position_embeddings": 32768,
        "vocab_size": 49152,
        "hidden_size": 576,
        "intermediate_size": 1536,
        "num_hidden_layers": 30,
        "num_attention_heads": 9,
        "num_key_value_heads": 3,
        "tie_word_embeddings": True,
    },
}
GREEDY = Sampling(max_tokens=1, temperature=0)
NUCLEUS = Sampling(max_tokens=1, temperature=0.8, top_p=0.95, logprobs=0)
# Each is the number of sequences in a batch, and the length of their contexts.
_CPU_DECODES = [(1, 160), (16, 160)]
_CUDA_DECODES = [(1, 160), (1, 1024), (1, 32768), (16, 1024), (64, 1024), (256, 512)]


class Bench:
    """A started engine with random weights, and the means to build its steps and time them."""

    def __init__(
        self,
        config: ModelConfig,
        flags: argparse.Namespace,
        pool_tokens: int,
        *,
        deterministic: bool = False,
    ) -> None:
        self.config = config
        self.steps = flags.steps
        self.bytes_per_value = _bytes_per_value(flags.dtype, flags.device)
        keys_per_token = config.num_hidden_layers * config.num_key_value_heads * config.head_dim
        self.kv_bytes_per_token = 2 * keys_per_token * self.bytes_per_value
        options = EngineOptions(
            max_model_len=config.max_position_embeddings,
            device=flags.device,
            dtype=flags.dtype,
            threads=flags.threads,
            kv_cache_memory=pool_tokens * self.kv_bytes_per_token,
            deterministic=deterministic,
        )

        began = time.perf_counter()
        self.engine = TorchEngine(config, options)
        self.stage().commit()
        loaded = time.perf_counter()
        self.pool_blocks = self.engine.start().blocks
        started = time.perf_counter()
        print(
            f"{self.engine.path} path, {self.engine.dtype}, pool of {pool_tokens} tokens: "
            f"loaded in {loaded - began:.1f} s, started in {started - loaded:.1f} s"
        )

    def stage(self) -> StagedWeights:
        """Random weights, ready to be committed."""
        staged = self.engine.stage()
        generator = torch.Generator(self.engine.device).manual_seed(0)
        for name, shape in self.config.tensor_shapes().items():
            mean = 1 if "norm" in name else 0
            values = torch.empty(shape, dtype=torch.bfloat16, device=self.engine.device)
            values.normal_(mean, std=0.02, generator=generator)
            data = values.cpu().view(-1).view(torch.uint8).numpy()
            staged.lend(TensorInfo(name, "bfloat16", shape)).write(0, data)
        staged.prepare()
        return staged

    def prompts(self, lengths: list[int]) -> list[Chunk]:
        """Whole prompts on blocks of their own, scattered over the pool."""
        rng = random.Random(0)
        blocks_needed = sum(blocks_for(length) for length in lengths)
        free_blocks = rng.sample(range(self.pool_blocks), blocks_needed)
        chunks = []
        for choice, length in enumerate(lengths):
            chunk = Chunk(
                tokens=rng.choices(range(self.config.vocab_size), k=length),
                prompt_len=length,
                start=0,
                end=length,
                blocks=[free_blocks.pop() for _ in range(blocks_for(length))],
                sampling=GREEDY,
                choice=choice,
                samples=True,
            )
            chunks.append(chunk)
        return chunks

    def decodes(self, lengths: list[int]) -> list[Chunk]:
        """Each prompt's last token, with the KV of all its other tokens computed."""
        chunks = self.prompts(lengths)
        step_tokens = self.engine.max_num_batched_tokens
        for chunk in chunks:
            last = chunk.end - 1
            for start in range(0, last, step_tokens):
                end = min(start + step_tokens, last)
                self.engine.step([replace(chunk, start=start, end=end, choice=0, samples=False)])
            chunk.start = last
        return chunks

    def time_once(self, chunks: list[Chunk]) -> float:
        began = time.perf_counter()
        results = self.engine.step(chunks)
        errors = {result.error for result in results if result.error is not None}
        if errors:
            raise SystemExit(f"a step failed: {errors}")
        return time.perf_counter() - began

    def time(self, chunks: list[Chunk], steps: int | None = None) -> float:
        """A step's median seconds, after one step to warm up."""
        self.time_once(chunks)
        return statistics.median(self.time_once(chunks) for _ in range(steps or self.steps))

    def bytes_read(self, lengths: list[int]) -> int:
        """The least that a decode step reads: every matrix once, and every context's KV."""
        shapes = self.config.tensor_shapes()
        if not self.config.tie_word_embeddings:
            del shapes[EMBEDDING]
        parameters = sum(math.prod(shape) for shape in shapes.values())
        return parameters * self.bytes_per_value + sum(lengths) * self.kv_bytes_per_token


def _bytes_per_value(dtype: str, device: str) -> int:
    if dtype == "auto":
        return 4 if device == "cpu" else 2
    return 4 if dtype == "float32" else 2


def peak_bandwidth(device: str) -> float:
    """Bytes per second by the memory's clock and bus, which no program reaches."""
    properties = torch.cuda.get_device_properties(device)
    transfers_per_second: float = 2 * properties.memory_clock_rate * 1e3
    bytes_per_transfer: float = properties.memory_bus_width / 8
    return transfers_per_second * bytes_per_transfer


def speed(config: ModelConfig, flags: argparse.Namespace) -> None:
    on_cuda = flags.device != "cpu"
    if on_cuda:
        device_name = torch.cuda.get_device_name(flags.device)
        print(f"{device_name} {peak_bandwidth(flags.device) / 1e9:.0f} GB/s")
    cases = _CUDA_DECODES if on_cuda else _CPU_DECODES
    pool_tokens = max(count * context for count, context in cases)
    bench = Bench(config, flags, pool_tokens)

    for count, context in cases:
        lengths = [context] * count
        chunks = bench.decodes(lengths)
        seconds = bench.time(chunks)
        line = f"decode {count:3} x {context:5}: {_time_and_rate(seconds, tokens=count)}"
        if on_cuda:
            share = bench.bytes_read(lengths) / seconds / peak_bandwidth(flags.device)
            line += f", {share:.1%} of peak bandwidth"
        for chunk in chunks:
            chunk.sampling = NUCLEUS
        print(f"{line}; {bench.time(chunks) * 1e3:.2f} ms with top-p and logprobs")

    step_tokens = bench.engine.max_num_batched_tokens
    for count, length in [(1, 128), (step_tokens // 128, 128), (1, step_tokens)]:
        seconds = bench.time(bench.prompts([length] * count), steps=3)
        print(f"prefill {count:2} x {length:5}: {_time_and_rate(seconds, tokens=count * length)}")


def _time_and_rate(seconds: float, tokens: int) -> str:
    return f"{seconds * 1e3:7.2f} ms {tokens / seconds:8.0f} tokens/s"


def scaling(config: ModelConfig, flags: argparse.Namespace) -> None:
    if flags.device == "cpu":
        count = 8
        context = 4 * BLOCK_SIZE
    else:
        count = 24
        context = 1024
    usual = [context] * count
    one_long = [10 * context, *usual[1:]]
    cases = {
        "usual": usual,
        "one context ten times as long": one_long,
        "the same tokens spread evenly": [sum(one_long) // count] * count,
    }
    for pool_factor in (3, 30):
        bench = Bench(config, flags, pool_tokens=pool_factor * sum(usual))
        for name, lengths in cases.items():
            _print_decode_time(bench, name, lengths)
    # Only the larger pool can hold this batch.
    _print_decode_time(bench, "ten times the batch", usual * 10)


def _print_decode_time(bench: Bench, name: str, lengths: list[int]) -> None:
    seconds = bench.time(bench.decodes(lengths))
    print(f"  {len(lengths):3} decodes, {name}: {seconds * 1e3:.2f} ms")


def update(config: ModelConfig, flags: argparse.Namespace) -> None:
    bench = Bench(config, flags, pool_tokens=160)
    chunks = bench.decodes([160])
    usual = bench.time(chunks)

    gaps = []
    began = time.perf_counter()
    with ThreadPoolExecutor(1) as thread:
        staging = thread.submit(bench.stage)
        while not staging.done():
            gaps.append(bench.time_once(chunks))
    staged = time.perf_counter()

    staging.result().commit()
    bench.time_once(chunks)
    stepped = time.perf_counter()
    print(
        f"usual step {usual * 1e3:.0f} ms; staging took {staged - began:.1f} s, with steps of "
        f"{statistics.median(gaps) * 1e3:.0f} ms and at most {max(gaps) * 1e3:.0f} ms; "
        f"commit and the next step {(stepped - staged) * 1e3:.0f} ms"
    )


def deterministic(config: ModelConfig, flags: argparse.Namespace) -> None:
    usual = Bench(config, flags, pool_tokens=4096)
    exact = Bench(config, flags, pool_tokens=4096, deterministic=True)
    cases: dict[str, Callable[[Bench], list[Chunk]]] = {
        "decode 1 x 160": lambda bench: bench.decodes([160]),
        "decode 16 x 160": lambda bench: bench.decodes([160] * 16),
        "prefill 128": lambda bench: bench.prompts([128]),
        "prefill 512": lambda bench: bench.prompts([512]),
        "prefill the last 128 of 2048": lambda bench: [
            replace(chunk, start=chunk.end - 128) for chunk in bench.decodes([2048])
        ],
    }
    for name, make_step in cases.items():
        steps = [(bench, make_step(bench)) for bench in (usual, exact)]
        turns = [[bench.time_once(chunks) for bench, chunks in steps] for _ in range(flags.steps)]
        before, after = map(statistics.median, zip(*turns, strict=True))
        lost = 1 - before / after
        print(f"{name}: {before * 1e3:.1f} ms, then {after * 1e3:.1f} ms; {lost:.0%} lost")


def main() -> None:
    benchmarks = {
        "speed": speed,
        "scaling": scaling,
        "update": update,
        "deterministic": deterministic,
    }
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("benchmark", choices=benchmarks, nargs="?", default="speed")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--shape", choices=SHAPES, help="default: 8b on CUDA, 135m on the CPU")
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--threads", type=int)
    parser.add_argument(
        "--steps", type=int, default=30, help="how many steps each median is taken over"
    )
    flags = parser.parse_args()
    default_shape = "135m" if flags.device == "cpu" else "8b"
    config = parse_config(SHAPES[flags.shape or default_shape])
    benchmarks[flags.benchmark](config, flags)


if __name__ == "__main__":
    main()
