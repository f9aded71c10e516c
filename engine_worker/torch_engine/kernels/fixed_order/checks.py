"""Start-up checks that these kernels give the right values, and a row the same bits in any step."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from engine_worker.scheduling.pools import Spare
from engine_worker.scheduling.step import BLOCK_SIZE, Chunk, blocks_for
from engine_worker.torch_engine.batch import Batch
from engine_worker.torch_engine.families.llama import Llama
from engine_worker.torch_engine.families.model import Executor, Model
from engine_worker.torch_engine.kernels.cuda import checks
from engine_worker.torch_engine.kernels.cuda.checks import (
    MismatchError,
    compare,
    random_values,
    sample_chunk,
    spare_chunk,
)
from engine_worker.torch_engine.kernels.fixed_order import attention
from engine_worker.torch_engine.kernels.fixed_order.executor import FixedOrderExecutor
from engine_worker.torch_engine.kernels.fixed_order.product import multiply
from engine_worker.torch_engine.kernels.fixed_order.reductions import FIXED_ORDER_REDUCTIONS
from engine_worker.torch_engine.kernels.plain import PlainExecutor
from engine_worker.torch_engine.pool import overlapping_pool
from engine_worker.torch_engine.sampling.noise import GROUP_SIZE
from engine_worker.torch_engine.sampling.reductions import PLAIN_REDUCTIONS

# Rounding to 16 bits hides nearly every change in the order of a sum, so it takes many rows to
# show one.
_ATTENTION_ROWS = 256
_LONGEST_WINDOW = 8192  # that a trial's context outgrows
_PRODUCT_ROWS = 70  # more than a tile
_LARGE_TILE_ROWS = 257  # many, for the same reason as with attention


def check_kernels(model: Llama) -> None:
    """Raises MismatchError, or whatever Triton does."""
    for check in checks.kernel_checks(model, FixedOrderExecutor).values():
        check()
    _check_products(model)
    _check_reductions(model)
    layers = model.attention
    for layer in dict.fromkeys(layers):
        _check_attention(model, layers.index(layer))


def check_graph_bits(
    model: Model, graphs: Executor, eager: Executor, spare: Spare, max_num_seqs: int
) -> None:
    """Replayed decodes must have the bits of an eager prefill. Overwrites `spare`."""
    prompt = spare_chunk(model, start=0, end=BLOCK_SIZE, spare=spare)
    expected = eager.run(replace(Batch.of([prompt]), outputs=np.arange(BLOCK_SIZE)))
    # One row has a graph of its own, and the others are padded.
    for count in (1, 3, _PRODUCT_ROWS):
        positions = [(row + 9) % BLOCK_SIZE for row in range(min(count, max_num_seqs))]
        found = graphs.run(Batch.of([_decode(prompt, position) for position in positions]))
        _compare_bits(f"a graph of {len(positions)} decodes", found, expected[positions])


def check_large_tiles(model: Llama) -> None:
    """Raises MismatchError unless they give the small tiles' bits, or whatever Triton does."""
    for outputs, width in _layer_matrices(model):
        weight = random_values(model, outputs, width).mul_(width**-0.5)
        rows = random_values(model, _LARGE_TILE_ROWS, width)
        for bias in (None, random_values(model, outputs)):
            small = multiply(rows, weight, bias, model.dtype)
            large = multiply(rows, weight, bias, model.dtype, large_tile=True)
            _compare_bits(f"a large tile of a {outputs} x {width} matrix", large, small)


def _layer_matrices(model: Llama) -> list[tuple[int, int]]:
    """Each shape has a kernel of its own."""
    hidden = model.config.hidden_size
    intermediate = model.config.intermediate_size
    shape = model.attention[0].shape
    return [
        ((shape.heads + 2 * shape.kv_heads) * shape.head_dim, hidden),
        (hidden, shape.heads * shape.head_dim),
        (2 * intermediate, hidden),
        (hidden, intermediate),
    ]


def _check_products(model: Llama) -> None:
    for outputs, width in _layer_matrices(model):
        _check_product(model, outputs, width, model.dtype)
    _check_product(model, model.vocab_size, model.config.hidden_size, torch.float32)


def _check_product(model: Model, outputs: int, width: int, dtype: torch.dtype) -> None:
    weight = random_values(model, outputs, width).mul_(width**-0.5)
    rows = random_values(model, _PRODUCT_ROWS, width)
    together = multiply(rows, weight, None, dtype)
    name = f"the product with a {outputs} x {width} matrix"
    compare(name, together, rows @ weight.T)
    for first_row in (1, _PRODUCT_ROWS - 1):
        found = multiply(rows[first_row:], weight, None, dtype)
        _compare_bits(f"{name}, for {len(found)} of the rows,", found, together[first_row:])


def _check_reductions(model: Model) -> None:
    logits = random_values(model, 3, model.vocab_size).float() * 3
    groups = random_values(model, 3, 5, GROUP_SIZE).float().exp()
    for name, rows in [("softmax", logits), ("log_softmax", logits), ("sum_groups", groups)]:
        reduce = getattr(FIXED_ORDER_REDUCTIONS, name)
        together = reduce(rows)
        compare(f"the sampler's {name}", together, getattr(PLAIN_REDUCTIONS, name)(rows))
        _compare_bits(f"the sampler's {name}", reduce(rows[1:2].clone()), together[1:2])


def _check_attention(model: Model, layer: int) -> None:
    """Around the position at which the lanes start another round, past the layer's window."""
    shape = model.attention[layer].shape
    round_length = attention.LANES * attention.STRIPE
    window = min(model.attention[layer].window or 0, _LONGEST_WINDOW)
    start = (window // round_length + 1) * round_length - _ATTENTION_ROWS // 2
    end = start + _ATTENTION_ROWS
    block_count = blocks_for(end)
    whole = sample_chunk(model, start, end, blocks=list(reversed(range(block_count))))
    qkv = random_values(model, end - start, (shape.heads + 2 * shape.kv_heads) * shape.head_dim)
    pool = overlapping_pool(model, block_count)
    cache = pool.layers[layer]
    cache.copy_(random_values(model, *cache.shape))

    def attend(executor: FixedOrderExecutor | PlainExecutor, chunks: list[Chunk]) -> Tensor:
        rows = qkv[chunks[0].start - start : chunks[-1].end - start].clone()
        return executor.kernels(Batch.of(chunks)).attend(layer, rows)

    name = f"attention to a long context in layer {layer}"
    executor = FixedOrderExecutor(model, pool)
    expected = attend(executor, [whole])
    compare(name, expected, attend(PlainExecutor(model, pool), [whole]))
    later_chunk = replace(whole, start=start + 1)
    _compare_bits(f"{name}, in a later chunk,", attend(executor, [later_chunk]), expected[1:])
    decodes = [_decode(whole, position) for position in range(start, end)]
    _compare_bits(f"{name}, in many decodes,", attend(executor, decodes), expected)
    _compare_bits(f"{name}, in one decode,", attend(executor, decodes[-1:]), expected[-1:])


def _decode(chunk: Chunk, position: int) -> Chunk:
    return replace(chunk, start=position, end=position + 1)


def _compare_bits(name: str, found: Tensor, expected: Tensor) -> None:
    if not found.equal(expected):
        raise MismatchError(f"{name} gives a row other bits")
