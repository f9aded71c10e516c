"""What a worker makes sure of before it promises the same bits."""

import importlib.util
import random
from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise

import torch

from engine_worker.engines.interface import EngineOptions, StartupError
from engine_worker.scheduling.step import Chunk, Result, blocks_for
from engine_worker.torch_engine.batch import Batch
from engine_worker.torch_engine.device import choose_device, choose_dtype
from engine_worker.torch_engine.families.model import Executor, Model
from engine_worker.torch_engine.pool import Pool, small_pool
from engine_worker.torch_engine.sampling.sampler import Sampler
from tidegate.protocol.sampling import Sampling

_LENGTH = 40
# Chunks of one row, as in a decode, and of several, within a block and across blocks.
_CUTS = (0, 1, 3, 20, 21, 39, _LENGTH)
_SAMPLING = Sampling(max_tokens=1, temperature=0.7, top_p=0.9, logprobs=5, prompt_logprobs=5)


def check_supported(options: EngineOptions, *, is_native: bool) -> None:
    if not is_native:
        raise StartupError(
            "--deterministic needs native model code, which covers Llama, Mistral, Qwen2 and Qwen3"
        )
    device = choose_device(options.device)
    if device.type == "cuda" and options.enable_lora:
        raise StartupError(
            "--deterministic can't be kept with --enable-lora on CUDA, where adapters go through "
            "torch's products, whose order of sums depends on the batch"
        )
    if device.type == "cuda" and not importlib.util.find_spec("triton"):
        raise StartupError("--deterministic needs Triton on CUDA, and it is not installed")
    if device.type == "cpu" and choose_dtype(options.dtype, device) != torch.float32:
        raise StartupError("--deterministic needs --dtype auto or float32 on the CPU")


def source_of_bits(device: torch.device) -> str:
    """The hardware and the libraries. Where these differ, the same sums may give other bits."""
    if device.type == "cpu":
        # The compiled step is the same everywhere, but the sampler is torch's.
        instructions = torch.backends.cpu.get_cpu_capability()
        return f"a CPU with {instructions} and torch {torch.__version__}"
    import triton

    major, minor = torch.cuda.get_device_capability(device)
    return f"sm_{major}{minor} with torch {torch.__version__} and Triton {triton.__version__}"


def check_same_bits(
    model: Model, make_executor: Callable[[Pool], Executor], sampler: Sampler
) -> None:
    """Raises StartupError unless a prompt scores the same whole, in chunks and in company."""
    block_count = blocks_for(_LENGTH)
    executor = make_executor(small_pool(model, 2 * block_count))

    def step(*chunks: Chunk) -> list[Result]:
        return sampler.results(executor.run(Batch.of(list(chunks))), list(chunks))

    prompt = _prompt(model, seed=0, blocks=range(block_count))
    other = _prompt(model, seed=1, blocks=range(block_count, 2 * block_count))
    (whole,) = step(prompt)
    chunks = [
        step(replace(prompt, start=start, end=end, samples=end == _LENGTH))[0]
        for start, end in pairwise(_CUTS)
    ]
    scores = [score for result in chunks for score in result.prompt_scores or []]
    trials = {
        "in chunks": replace(chunks[-1], prompt_scores=scores),
        "beside another": step(other, prompt)[1],
    }
    if whole.error:
        raise StartupError(f"--deterministic can't be checked: {whole.error}")
    for way, result in trials.items():
        if result != whole:
            raise StartupError(
                f"--deterministic can't be kept on {source_of_bits(model.device)}: "
                f"a prompt's logprobs {way} differ from those of the whole prompt alone"
            )


def _prompt(model: Model, seed: int, blocks: range) -> Chunk:
    return Chunk(
        tokens=random.Random(seed).choices(range(model.vocab_size), k=_LENGTH),
        prompt_len=_LENGTH,
        start=0,
        end=_LENGTH,
        blocks=list(blocks),
        sampling=_SAMPLING,
        choice=0,
        samples=True,
        scores_prompt=True,
    )
