"""Start-up on CUDA: take each fast path that proves right, and give the pool the memory that is left.

Triton is imported late, because torch's builds for the CPU come without it.
"""

import logging
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from engine_worker.engines.interface import EngineOptions, StartupError
from engine_worker.engines.torch.batch import Batch, blocks_for
from engine_worker.engines.torch.families.llama import Executor, Llama
from engine_worker.engines.torch.kernels.plain import PlainExecutor
from engine_worker.engines.torch.pool import allocate_pool, device_budget
from engine_worker.engines.torch.sampling.cutoffs import find_cutoffs
from engine_worker.engines.torch.sampling.sampler import FindCutoffs, Sampler
from engine_worker.scheduling.step import BLOCK_SIZE, Chunk
from tidegate.protocol.sampling import Sampling

log = logging.getLogger(__name__)


class Path(NamedTuple):
    name: str
    runner: Callable[[Llama, Tensor], Executor]
    cutoffs: FindCutoffs


PLAIN = Path("plain", PlainExecutor, find_cutoffs)


class Started(NamedTuple):
    path: str
    runner: Executor
    sampler: Sampler
    pool: Tensor


def start_on_cuda(model: Llama, options: EngineOptions, batched_tokens: int) -> Started:
    torch.cuda.set_device(model.device)
    path = choose_path(model)
    sampler = Sampler(model.logits, model.config.vocab_size, options.logprobs_mode, path.cutoffs)
    torch.cuda.empty_cache()
    try:
        _run_largest_step(model, path, sampler, options, batched_tokens)
    except torch.OutOfMemoryError as error:
        raise StartupError(
            f"the GPU has no memory for a step of {batched_tokens} tokens; "
            "lower --max-num-batched-tokens or --max-num-seqs"
        ) from error
    budget = options.kv_cache_memory
    if budget is None:
        budget = device_budget(model, options)
        if path is PLAIN:
            # Plain attention copies one layer's contexts out of the pool, padded to twice their size at most.
            layers = model.config.num_hidden_layers
            budget = budget * layers // (layers + 4)
    pool = allocate_pool(model, budget)
    if path is not PLAIN and (graphs := _capture_graphs(model, pool, options)):
        return Started("graphs", graphs, sampler, pool)
    return Started(path.name, path.runner(model, pool), sampler, pool)


def choose_path(model: Llama) -> Path:
    try:
        from engine_worker.engines.torch.kernels.cuda import checks, cutoff_kernels, fused

        checks.check_kernels(model)
    except (
        Exception
    ) as error:  # Triton fails in many ways: not installed, no C compiler, an old GPU
        log.warning(
            "Using plain torch operators, which is much slower. The Triton kernels failed: %r",
            error,
        )
        return PLAIN
    return Path("kernels", fused.FusedExecutor, cutoff_kernels.find_cutoffs)


def _capture_graphs(model: Llama, pool: Tensor, options: EngineOptions) -> Executor | None:
    from engine_worker.engines.torch.kernels.cuda import checks, fused, graphs

    eager = fused.FusedExecutor(model, pool)
    try:
        runner = graphs.GraphExecutor(
            eager, options.max_num_seqs, options.max_model_len, graphs.CudaCapture()
        )
        checks.check_graphs(model, runner, eager)
    except (RuntimeError, checks.MismatchError) as error:
        log.warning("Decoding without CUDA graphs, which is slower. They failed: %r", error)
        return None
    return runner


def _run_largest_step(
    model: Llama, path: Path, sampler: Sampler, options: EngineOptions, tokens: int
) -> None:
    """As many rows as a step may have, in as many chunks, with the sampler's hungriest settings."""
    count = min(options.max_num_seqs, tokens)
    length = -(-tokens // count)
    sampling = Sampling(
        max_tokens=1, top_p=0.9, repetition_penalty=1.1, logprobs=20, prompt_logprobs=1
    )
    blocks = list(range(blocks_for(length)))
    chunks = [
        Chunk(
            [0] * length,
            length,
            0,
            length,
            blocks,
            sampling,
            choice,
            samples=True,
            scores_prompt=True,
        )
        for choice in range(count)
    ]
    pool = torch.zeros(
        model.pool_shape(len(blocks) * BLOCK_SIZE), dtype=model.dtype, device=model.device
    )
    sampler.results(path.runner(model, pool).run(Batch.of(chunks)), chunks)
