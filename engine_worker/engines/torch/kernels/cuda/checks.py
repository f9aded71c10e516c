"""Start-up comparisons of the fast path with the plain one, on this GPU and with this model's shapes."""

import torch
from torch import Tensor

from engine_worker.engines.torch.batch import Batch
from engine_worker.engines.torch.families.llama import Executor, Kernels, Llama
from engine_worker.engines.torch.kernels.cuda import cutoff_kernels
from engine_worker.engines.torch.kernels.cuda.fused import FusedExecutor
from engine_worker.engines.torch.kernels.plain import PlainExecutor
from engine_worker.engines.torch.sampling import cutoffs
from engine_worker.scheduling.step import BLOCK_SIZE, Chunk
from tidegate.protocol.sampling import Sampling

# Of a row's norm. Rounding gives a third of these or less, and a wrong kernel gives about 1.
_TOLERANCES = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 4e-2}
_BLOCKS = 16


class MismatchError(Exception):
    """The fast path computes something else than the plain one."""


def check_kernels(model: Llama) -> None:
    """Each kernel gets random inputs: through real layers, rounding would grow enough to hide faults."""
    pools = [_random(model, *model.pool_shape(_BLOCKS * BLOCK_SIZE)) for _ in range(2)]
    # A new prompt, one that goes on, a long decode and a short one.
    spans = [
        (0, 19, [3, 1]),
        (30, 67, [9, 0, 7, 2, 4]),
        (139, 140, [9, 8, 15, 10, 14, 11, 13, 12, 5]),
        (2, 3, [6]),
    ]
    batch = Batch.of([_chunk(model, *span) for span in spans])
    found = _exercise(model, FusedExecutor(model, pools[0]).kernels(batch), len(batch.tokens))
    expected = _exercise(model, PlainExecutor(model, pools[1]).kernels(batch), len(batch.tokens))
    for name in expected:
        _compare(name, found[name], expected[name])
    _compare("the KV pool", *pools)

    probabilities = (_random(model, 3, model.config.vocab_size).float() * 3).softmax(1)
    top_k = torch.tensor([5, 50, probabilities.shape[1]], device=model.device).clamp(
        max=probabilities.shape[1]
    )
    top_p = torch.tensor([1.0, 0.7, 0.5], device=model.device)
    fast, plain = (
        module.find_cutoffs(probabilities, top_k, top_p) for module in (cutoff_kernels, cutoffs)
    )
    _compare("top-k and top-p", fast[:, None], plain[:, None])


def check_graphs(model: Llama, graphs: Executor, eager: Executor) -> None:
    """Overwrites block 0 of the pool."""
    eager.run(Batch.of([_chunk(model, 0, 9, [0])]))
    batch = Batch.of([_chunk(model, 9, 10, [0])])
    _compare("a graph's output", graphs.run(batch), eager.run(batch))


def _exercise(model: Llama, kernels: Kernels, rows: int) -> dict[str, Tensor]:
    config = model.config
    residual, update = _random(model, 2, rows, config.hidden_size)
    gains = _random(model, config.hidden_size)
    matrix = _random(model, config.hidden_size, config.intermediate_size)
    results = {
        "one row's product": kernels.project(
            _random(model, 1, config.intermediate_size), matrix, gains
        ),
        "the norm": kernels.add_norm(residual, None, gains),
        "the norm of a sum": kernels.add_norm(residual, update, gains),
        "the residual": residual,
        "the activation": kernels.activate(_random(model, rows, 2 * config.intermediate_size)),
    }
    query_norm, key_norm = _random(model, 2, config.head_dim) / 4 + 1
    for window in set(config.sliding_windows):
        layer = config.sliding_windows.index(window)
        qkv = _random(
            model,
            rows,
            (config.num_attention_heads + 2 * config.num_key_value_heads) * config.head_dim,
        )
        norms = (query_norm, key_norm) if config.qk_norm else None
        results[f"attention in layer {layer}"] = kernels.attend(layer, qkv, norms)
    return results


def _chunk(model: Llama, start: int, end: int, blocks: list[int]) -> Chunk:
    tokens = [at * 37 % model.config.vocab_size for at in range(end)]
    return Chunk(tokens, end, start, end, blocks, Sampling(max_tokens=1), 0, samples=True)


def _random(model: Llama, *shape: int) -> Tensor:
    """The same values for the same shape."""
    generator = torch.Generator(model.device).manual_seed(sum(shape))
    return torch.randn(shape, generator=generator, dtype=model.dtype, device=model.device)


def _compare(name: str, found: Tensor, expected: Tensor) -> None:
    exact = expected.float()
    error = float(
        ((found - exact).square().sum(-1) / (exact.square().sum(-1) + 1e-30)).max().sqrt()
    )
    if not error <= _TOLERANCES[expected.dtype]:
        raise MismatchError(f"{name} is off by {error:.2g} of its size")
