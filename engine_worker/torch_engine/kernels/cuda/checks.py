"""Start-up checks that the fast path agrees with the plain one, for this GPU and this model."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import cast

import numpy as np
import torch
from torch import Tensor

from engine_worker.scheduling.pools import Spare
from engine_worker.scheduling.step import Chunk
from engine_worker.torch_engine.adapters.slots import Slots
from engine_worker.torch_engine.adapters.trial import trial_adapter
from engine_worker.torch_engine.batch import Batch
from engine_worker.torch_engine.families.llama import Llama
from engine_worker.torch_engine.families.model import Executor, Kernels, Model, Rotation
from engine_worker.torch_engine.kernels.cuda import cutoff_kernels
from engine_worker.torch_engine.kernels.cuda.fused import FusedExecutor
from engine_worker.torch_engine.kernels.plain import PlainExecutor
from engine_worker.torch_engine.pool import Pool, small_pool
from engine_worker.torch_engine.sampling import cutoffs
from tidegate.protocol.sampling import Sampling

# The error allowed in a row, as a share of the row's norm. Rounding gives a third of these or less,
# and a wrong kernel gives about 1.
_TOLERANCES = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 4e-2}
_POOL_BLOCKS = 16

# Runs one kernel, and returns its results by the name that an error would give each.
_Trial = Callable[[Model, Kernels], dict[str, Tensor]]


class MismatchError(Exception):
    """The fast path computes something other than the plain one does."""


def kernel_checks(
    model: Model, executor_class: type[FusedExecutor] = FusedExecutor
) -> dict[str, Callable[[], None]]:
    """For each Triton kernel that the model uses, by its name, a comparison with the plain path.

    In a pass through the real layers, rounding errors would grow large enough to hide a fault. So
    each kernel is run by itself, on random inputs.
    """
    trials: dict[str, _Trial] = {"attention": _run_attention}
    if isinstance(model, Llama):
        trials |= {"product": _run_product, "norm": _run_norm, "activation": _run_activation}
    checks: dict[str, Callable[[], None]] = {
        name: functools.partial(_check, model, executor_class, trial)
        for name, trial in trials.items()
    }
    return checks | {"cutoffs": functools.partial(_check_cutoffs, model)}


def check_graphs(model: Model, graphs: Executor, eager: Executor, spare: Spare) -> None:
    """Compare a replayed decode with an eager one. Overwrites `spare`."""
    prefill = Batch.of([spare_chunk(model, start=0, end=9, spare=spare)])
    decode = Batch.of([spare_chunk(model, start=9, end=10, spare=spare)])
    eager.run(prefill)
    compare("a graph's output", graphs.run(decode), eager.run(decode))


def check_adapter_graphs(
    model: Model, graphs: Executor, eager: Executor, spare: Spare, slots: Slots
) -> None:
    """As `check_graphs`, with an adapter of each rank that has graphs."""
    eager.run(Batch.of([spare_chunk(model, start=0, end=9, spare=spare)]))
    chunk = spare_chunk(model, start=9, end=10, spare=spare)
    for rank in slots.ranks:
        adapters = slots.for_step([trial_adapter(slots, rank)], np.zeros(1, np.int64))
        decode = Batch.of([chunk], adapters=adapters)
        compare("an adapted graph's output", graphs.run(decode), eager.run(decode))


def _check(model: Model, executor_class: type[FusedExecutor], trial: _Trial) -> None:
    fast_pool = random_pool(model, _POOL_BLOCKS)
    plain_pool = random_pool(model, _POOL_BLOCKS)

    new_prompt = sample_chunk(model, start=0, end=19, blocks=[3, 1])
    continued_prompt = sample_chunk(model, start=30, end=67, blocks=[9, 0, 7, 2, 4])
    long_decode = sample_chunk(model, start=139, end=140, blocks=[9, 8, 15, 10, 14, 11, 13, 12, 5])
    short_decode = sample_chunk(model, start=2, end=3, blocks=[6])
    batch = Batch.of([new_prompt, continued_prompt, long_decode, short_decode])

    found = trial(model, executor_class(model, fast_pool).kernels(batch))
    expected = trial(model, PlainExecutor(model, plain_pool).kernels(batch))
    for name in expected:
        compare(name, found[name], expected[name])
    for fast_cache, plain_cache in zip(fast_pool.layers, plain_pool.layers, strict=True):
        compare("the KV pool", fast_cache, plain_cache)


def _run_attention(model: Model, kernels: Kernels) -> dict[str, Tensor]:
    rotation = None
    if isinstance(model, Llama):
        query_norm, key_norm = random_values(model, 2, model.config.head_dim) / 4 + 1
        head_norms = (query_norm, key_norm) if model.config.qk_norm else None
        angles = model.angles(kernels.positions)
        rotation = Rotation(angles, head_norms, model.config.rms_norm_eps)

    results = {}
    rows = len(kernels.positions)
    for attention in dict.fromkeys(model.attention):
        layer = model.attention.index(attention)
        shape = attention.shape
        qkv = random_values(model, rows, (shape.heads + 2 * shape.kv_heads) * shape.head_dim)
        # A model with a large scale has small queries. Random ones would magnify the rounding.
        qkv[:, : shape.heads * shape.head_dim] *= shape.head_dim**-0.5 / attention.scale
        sinks = random_values(model, shape.heads) + 3 if attention.has_sinks else None
        results[f"attention in layer {layer}"] = kernels.attend(layer, qkv, rotation, sinks)
    return results


def _run_product(model: Model, kernels: Kernels) -> dict[str, Tensor]:
    config = cast("Llama", model).config
    one_row = random_values(model, 1, config.intermediate_size)
    matrix = random_values(model, config.hidden_size, config.intermediate_size)
    bias = random_values(model, config.hidden_size)
    return {"one row's product": kernels.project(one_row, matrix, bias)}


def _run_norm(model: Model, kernels: Kernels) -> dict[str, Tensor]:
    config = cast("Llama", model).config
    residual, update = random_values(model, 2, len(kernels.positions), config.hidden_size)
    weight = random_values(model, config.hidden_size)
    return {
        "the norm": kernels.add_norm(residual, None, weight, config.rms_norm_eps),
        "the norm of a sum": kernels.add_norm(residual, update, weight, config.rms_norm_eps),
        "the residual": residual,
    }


def _run_activation(model: Model, kernels: Kernels) -> dict[str, Tensor]:
    width = 2 * cast("Llama", model).config.intermediate_size
    return {"the activation": kernels.activate(random_values(model, len(kernels.positions), width))}


def _check_cutoffs(model: Model) -> None:
    vocab_size = model.vocab_size
    logits = random_values(model, 3, vocab_size).float() * 3
    probabilities = logits.softmax(1)
    # The rows have top-k alone, both, and top-p alone.
    top_k = torch.tensor([5, 50, vocab_size], device=model.device).clamp(max=vocab_size)
    top_p = torch.tensor([1.0, 0.7, 0.5], device=model.device)
    found = cutoff_kernels.find_cutoffs(probabilities, top_k, top_p)
    expected = cutoffs.find_cutoffs(probabilities, top_k, top_p)
    compare("top-k and top-p", found[:, None], expected[:, None])


def sample_chunk(model: Model, start: int, end: int, blocks: list[int]) -> Chunk:
    return Chunk(
        tokens=[position * 37 % model.vocab_size for position in range(end)],
        prompt_len=end,
        start=start,
        end=end,
        blocks=blocks,
        sampling=Sampling(max_tokens=1),
        choice=0,
        samples=True,
    )


def spare_chunk(model: Model, start: int, end: int, spare: Spare) -> Chunk:
    """For the real pool, in which a window's block may be the main one of the same number."""
    chunk = sample_chunk(model, start, end, spare.blocks)
    return replace(chunk, window_blocks=spare.window_blocks)


def random_pool(model: Model, blocks: int) -> Pool:
    return small_pool(model, blocks, allocate=lambda shape, **_: random_values(model, *shape))


def random_values(model: Model, *shape: int) -> Tensor:
    """The same shape always gives the same values, so both paths get the same inputs."""
    generator = torch.Generator(model.device).manual_seed(sum(shape))
    return torch.randn(shape, generator=generator, dtype=model.dtype, device=model.device)


def compare(name: str, found: Tensor, expected: Tensor) -> None:
    exact = expected.float()
    squared_errors = (found - exact).square().sum(-1)
    squared_norms = exact.square().sum(-1) + 1e-30
    error = float((squared_errors / squared_norms).max().sqrt())
    # A NaN would pass `error > tolerance` unnoticed, so the test is written the other way round.
    if not error <= _TOLERANCES[expected.dtype]:
        raise MismatchError(f"{name} is off by {error:.2g} of its size")
