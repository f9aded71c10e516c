"""Contexts of several segments, against attention that is spelled out in float64."""

import math
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch

from engine_worker.torch_engine.batch import Batch
from engine_worker.torch_engine.kernels.cpu.attention import CompiledAttentionExecutor
from engine_worker.torch_engine.layers import AttentionShape, LayerAttention
from engine_worker.torch_engine.pool import small_pool
from tests.engine_worker.torch_engine.driving import boot, chunk

LENGTH = 300
BLOCKS = [(7 * number + 3) % 20 for number in range(19)]
LAYERS = {
    "grouped": LayerAttention(AttentionShape(9, 3, 64), 0.125),
    "narrow heads": LayerAttention(AttentionShape(2, 2, 6), 0.4),
    "wide heads in a window": LayerAttention(AttentionShape(4, 1, 136), 0.1, window=150),
    "a window of one": LayerAttention(AttentionShape(2, 1, 16), 0.25, window=1),
    "capped": LayerAttention(AttentionShape(4, 2, 24), 2.0, window=21, softcap=30.0),
    "sinks": LayerAttention(AttentionShape(4, 2, 32), 0.2, window=128, has_sinks=True),
    "peaked": LayerAttention(AttentionShape(2, 1, 16), 8.0),
}


def inputs(layer):
    heads, kv_heads, head_dim = layer.shape
    generator = torch.Generator().manual_seed(0)
    qkv = torch.randn(LENGTH, (heads + 2 * kv_heads) * head_dim, generator=generator)
    return qkv, torch.linspace(-5, 100, heads) if layer.has_sinks else None


def expected_attention(layer):
    heads, kv_heads, head_dim = layer.shape
    qkv, sinks = inputs(layer)
    by_head = qkv.double().view(LENGTH, -1, head_dim).transpose(0, 1)
    queries, *others = by_head.split([heads, kv_heads, kv_heads])
    keys, values = (each.repeat_interleave(heads // kv_heads, 0) for each in others)
    scores = queries @ keys.mT * layer.scale
    if layer.softcap:
        scores = (scores / layer.softcap).tanh() * layer.softcap
    distances = torch.arange(LENGTH)[:, None] - torch.arange(LENGTH)
    scores[:, (distances < 0) | (distances >= (layer.window or LENGTH))] = -math.inf
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(heads, LENGTH, 1)], 2)
    return (scores.softmax(2)[..., :LENGTH] @ values).transpose(0, 1).flatten(1)


def attention_in_chunks(layer, cuts):
    """The pool starts out full of NaNs, as another sequence may have left it."""
    model = SimpleNamespace(
        attention=(layer,), states=(), dtype=torch.float32, device=torch.device("cpu")
    )
    pool = small_pool(model, blocks=20)
    pool.layers[0].fill_(math.nan)
    executor = CompiledAttentionExecutor(model, pool)
    qkv, sinks = inputs(layer)
    outputs = []
    for start, end in pairwise([0, *cuts, LENGTH]):
        kernels = executor.kernels(Batch.of([chunk([0] * LENGTH, BLOCKS, start, end)]))
        outputs.append(kernels.attend(0, qkv[start:end], sinks=sinks))
    return torch.cat(outputs)


@pytest.mark.parametrize("layer", LAYERS.values(), ids=LAYERS)
def test_it_is_right_and_has_the_same_bits_in_any_chunks(layer, threads):
    threads(1)
    whole = attention_in_chunks(layer, [])
    torch.testing.assert_close(whole.double(), expected_attention(layer), atol=5e-5, rtol=0)
    assert attention_in_chunks(layer, range(1, LENGTH)).equal(whole)
    threads(3)
    assert attention_in_chunks(layer, [5, 127, 129, 130, 200, 256]).equal(whole)


@pytest.mark.parametrize("blocks", [[0], [0, 1 << 20]])
@pytest.mark.parametrize("code", ["native", "transformers"])
def test_a_chunk_that_would_write_outside_the_pool_raises(tiny, code, blocks):
    with pytest.raises(IndexError, match="too few blocks, or one that the pool lacks"):
        boot(tiny, model_impl=code).step([chunk([0] * 20, blocks)])
