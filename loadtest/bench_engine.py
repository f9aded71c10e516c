"""Time the torch engine's steps on random weights, without a scheduler or a gateway.

    python -m loadtest.bench_engine speed     decode and prefill rates; on CUDA, the share of memory bandwidth
    python -m loadtest.bench_engine scaling   a step's cost at ten times the longest context, batch and pool
    python -m loadtest.bench_engine update    the longest gap in a stream while all weights are replaced

Times are the host's, of whole `step` calls with their sampling.
"""

import argparse
import math
import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import torch

from engine_worker.checkpoints.config import EMBEDDING, ModelConfig, parse_config
from engine_worker.checkpoints.tensor import RawTensor
from engine_worker.engines.interface import EngineOptions, StagedWeights
from engine_worker.engines.torch.batch import blocks_for
from engine_worker.engines.torch.engine import TorchEngine
from engine_worker.scheduling.step import BLOCK_SIZE, Chunk
from tidegate.protocol.sampling import Sampling

_SIZES = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
)
_LLAMA = {"model_type": "llama", "max_position_embeddings": 32768}
SHAPES = {
    # Llama 3.1 8B and SmolLM2-135M.
    "8b": _LLAMA
    | dict(zip(_SIZES, (128256, 4096, 14336, 32, 32), strict=True), num_key_value_heads=8),
    "135m": _LLAMA
    | dict(
        zip(_SIZES, (49152, 576, 1536, 30, 9), strict=True),
        num_key_value_heads=3,
        tie_word_embeddings=True,
    ),
}
GREEDY = Sampling(max_tokens=1, temperature=0)
NUCLEUS = Sampling(max_tokens=1, temperature=0.8, top_p=0.95, logprobs=0)


class Bench:
    def __init__(
        self, config: ModelConfig, arguments: argparse.Namespace, pool_tokens: int
    ) -> None:
        self.config, self.steps = config, arguments.steps
        began = time.perf_counter()
        on_cuda = arguments.device != "cpu"
        self.width = (
            4 if arguments.dtype == "float32" or (arguments.dtype == "auto" and not on_cuda) else 2
        )
        self.token_bytes = (
            2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim * self.width
        )
        options = EngineOptions(
            max_model_len=config.max_position_embeddings,
            device=arguments.device,
            dtype=arguments.dtype,
            threads=arguments.threads,
            kv_cache_memory=pool_tokens * self.token_bytes,
        )
        self.engine = TorchEngine(config, options)
        self.stage().commit()
        loaded = time.perf_counter()
        self.blocks = self.engine.start()
        print(
            f"{self.engine.path} path, {self.engine.dtype}, pool of {pool_tokens} tokens: "
            f"loaded in {loaded - began:.1f} s, started in {time.perf_counter() - loaded:.1f} s"
        )

    def stage(self) -> StagedWeights:
        staged, generator = self.engine.stage(), torch.Generator(self.engine.device).manual_seed(0)
        for name, shape in self.config.tensor_shapes().items():
            values = torch.empty(shape, dtype=torch.bfloat16, device=self.engine.device)
            values.normal_(1 if "norm" in name else 0, 0.02, generator=generator)
            staged.add(
                RawTensor(name, "bfloat16", shape, values.cpu().view(-1).view(torch.uint8).numpy())
            )
        staged.prepare()
        return staged

    def prompts(self, lengths: list[int], sampling: Sampling = GREEDY) -> list[Chunk]:
        """Whole prompts on blocks of their own, scattered over the pool."""
        source = random.Random(0)
        free = source.sample(range(self.blocks), sum(map(blocks_for, lengths)))
        chunks = []
        for choice, length in enumerate(lengths):
            tokens = source.choices(range(self.config.vocab_size), k=length)
            blocks = [free.pop() for _ in range(blocks_for(length))]
            chunks.append(Chunk(tokens, length, 0, length, blocks, sampling, choice, samples=True))
        return chunks

    def decodes(self, lengths: list[int], sampling: Sampling = GREEDY) -> list[Chunk]:
        """Each prompt's last token, with the KV of all the others computed."""
        chunks, most = self.prompts(lengths, sampling), self.engine.max_num_batched_tokens
        for chunk in chunks:
            for start in range(0, chunk.end - 1, most):
                end = min(start + most, chunk.end - 1)
                self.engine.step(
                    [Chunk(chunk.tokens, chunk.end, start, end, chunk.blocks, GREEDY, 0, False)]
                )
            chunk.start = chunk.end - 1
        return chunks

    def time_once(self, chunks: list[Chunk]) -> float:
        began = time.perf_counter()
        if errors := {result.error for result in self.engine.step(chunks)} - {None}:
            raise SystemExit(f"a step failed: {errors}")
        return time.perf_counter() - began

    def time(self, chunks: list[Chunk], steps: int | None = None) -> float:
        self.time_once(chunks)
        return statistics.median(self.time_once(chunks) for _ in range(steps or self.steps))

    def bytes_read(self, lengths: list[int]) -> int:
        """The least that a decode step reads: every matrix once, and every context's KV."""
        shapes = self.config.tensor_shapes()
        if not self.config.tie_word_embeddings:
            del shapes[EMBEDDING]
        return sum(map(math.prod, shapes.values())) * self.width + sum(lengths) * self.token_bytes


def peak_bandwidth(device: str) -> float:
    """Bytes per second by the memory's clock and bus, which no program reaches."""
    properties = torch.cuda.get_device_properties(device)
    return 2 * properties.memory_clock_rate * 1e3 * properties.memory_bus_width / 8


def speed(config: ModelConfig, arguments: argparse.Namespace) -> None:
    on_cuda = arguments.device != "cpu"
    cases = [(1, 160), (16, 160)]
    if on_cuda:
        cases = [(1, 160), (1, 1024), (1, 32768), (16, 1024), (64, 1024), (256, 512)]
        print(
            torch.cuda.get_device_name(arguments.device),
            f"{peak_bandwidth(arguments.device) / 1e9:.0f} GB/s",
        )
    bench = Bench(config, arguments, max(count * context for count, context in cases))
    for count, context in cases:
        chunks = bench.decodes([context] * count)
        seconds = bench.time(chunks)
        line = f"decode {count:3} x {context:5}: {seconds * 1e3:7.2f} ms {count / seconds:8.0f} tokens/s"
        if on_cuda:
            share = bench.bytes_read([context] * count) / seconds / peak_bandwidth(arguments.device)
            line += f", {share:.1%} of peak bandwidth"
        for chunk in chunks:
            chunk.sampling = NUCLEUS
        print(f"{line}; {bench.time(chunks) * 1e3:.2f} ms with top-p and logprobs")
    most = bench.engine.max_num_batched_tokens
    for count, length in [(1, 128), (most // 128, 128), (1, most)]:
        seconds = bench.time(bench.prompts([length] * count), steps=3)
        rate = count * length / seconds
        print(f"prefill {count:2} x {length:5}: {seconds * 1e3:7.2f} ms {rate:8.0f} tokens/s")


def scaling(config: ModelConfig, arguments: argparse.Namespace) -> None:
    count, context = (8, 4 * BLOCK_SIZE) if arguments.device == "cpu" else (24, 1024)
    usual = [context] * count
    cases = {
        "usual": usual,
        "one context ten times as long": [10 * context, *usual[1:]],
        "the same tokens spread evenly": [context * (count + 9) // count] * count,
    }
    for bench in (Bench(config, arguments, factor * count * context) for factor in (3, 30)):
        for name, lengths in cases.items():
            print(
                f"  {len(lengths):3} decodes, {name}: {bench.time(bench.decodes(lengths)) * 1e3:.2f} ms"
            )
    print(
        f"  {10 * count:3} decodes, ten times the batch: {bench.time(bench.decodes(usual * 10)) * 1e3:.2f} ms"
    )


def update(config: ModelConfig, arguments: argparse.Namespace) -> None:
    bench = Bench(config, arguments, 160)
    chunks, gaps = bench.decodes([160]), []
    usual, began = bench.time(chunks), time.perf_counter()
    with ThreadPoolExecutor(1) as thread:
        staging = thread.submit(bench.stage)
        while not staging.done():
            gaps.append(bench.time_once(chunks))
    staged = time.perf_counter()
    staging.result().commit()
    bench.time_once(chunks)
    print(
        f"usual step {usual * 1e3:.0f} ms; staging took {staged - began:.1f} s, with steps of "
        f"{statistics.median(gaps) * 1e3:.0f} ms and at most {max(gaps) * 1e3:.0f} ms; "
        f"commit and the next step {(time.perf_counter() - staged) * 1e3:.0f} ms"
    )


def main() -> None:
    benchmarks = {"speed": speed, "scaling": scaling, "update": update}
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
    arguments = parser.parse_args()
    shape = arguments.shape or ("135m" if arguments.device == "cpu" else "8b")
    benchmarks[arguments.benchmark](parse_config(SHAPES[shape]), arguments)


if __name__ == "__main__":
    main()
