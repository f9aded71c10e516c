"""Attention in which the rows of an image see each other, against a mask that is spelled out."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from engine_worker.scheduling.step import Image
from engine_worker.torch_engine.batch import Batch
from engine_worker.torch_engine.kernels import prefill
from engine_worker.torch_engine.kernels.cpu.attention import CompiledAttentionExecutor
from engine_worker.torch_engine.kernels.plain import PlainExecutor
from engine_worker.torch_engine.layers import AttentionShape, LayerAttention
from engine_worker.torch_engine.pool import small_pool
from tests.engine_worker.torch_engine.driving import chunk

SHAPE = AttentionShape(heads=4, kv_heads=2, head_dim=16)
LENGTH = 50
# The second is longer than the window, and the third follows it at once.
RUNS = [range(5), range(9, 30), range(30, 41)]
IMAGES = tuple(Image(b"", run.start, run.stop, b"", both_ways=(run,)) for run in RUNS)
CPU = torch.device("cpu")


def expected_attention(qkv, layer):
    positions = torch.arange(LENGTH)
    sees = positions[:, None] >= positions
    for run in RUNS if layer.both_ways else []:
        sees[run.start : run.stop, run.start : run.stop] = True
    sees &= positions[:, None] - positions < (layer.window or LENGTH)
    queries, keys, values = qkv.view(LENGTH, 8, 16).transpose(0, 1).split([4, 2, 2])
    attended = F.scaled_dot_product_attention(queries, keys, values, sees, enable_gqa=True)
    return attended.transpose(0, 1).flatten(1)


def assert_runs_see_both_ways(executor_class, device, window):
    """In the layer that asks for it, beside another sequence, and from the middle of a run."""
    layers = tuple(LayerAttention(SHAPE, 0.25, window, both_ways=flag) for flag in (True, False))
    model = SimpleNamespace(attention=layers, states=(), dtype=torch.float32, device=device)
    executor = executor_class(model, small_pool(model, blocks=5))
    qkv = torch.randn(3 + LENGTH, 8 * 16, generator=torch.Generator().manual_seed(0))
    for start in (0, 16, 29):
        with_images = replace(chunk([0] * LENGTH, [4, 0, 3, 1], start), images=IMAGES)
        kernels = executor.kernels(Batch.of([chunk([0] * 3, [2]), with_images]))
        rows = torch.cat([qkv[:3], qkv[3 + start :]]).to(device)
        for index, layer in enumerate(layers):
            found = kernels.attend(index, rows)[3:].cpu()
            expected = expected_attention(qkv[3:], layer)[start:]
            torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("executor_class", [CompiledAttentionExecutor, PlainExecutor])
@pytest.mark.parametrize("window", [None, 11])
def test_on_the_cpu(executor_class, window):
    assert_runs_see_both_ways(executor_class, CPU, window)


def test_as_a_gpu_runs_the_plain_path(monkeypatch):
    monkeypatch.setattr(prefill.Prefill, "_is_on_cpu", False)
    monkeypatch.setattr(prefill, "_MASK_VALUES", 4 * LENGTH)
    assert_runs_see_both_ways(PlainExecutor, CPU, window=11)


@pytest.mark.parametrize(
    ("start", "position", "has_images"), [(1, 1, False), (2, 2, True), (7, 7, True), (8, 4, False)]
)
def test_positions_lag_after_an_image(start, position, has_images):
    images = (Image(b"", 2, 8, b"", shift=4), Image(b"", 12, 14, b"", shift=1))
    batch = Batch.of([replace(chunk([0] * 16, [3], start, start + 1), images=images)])
    assert (batch.positions.tolist(), batch.has_images) == ([position], has_images)
    assert batch.slots(None).tolist() == [3 * 16 + start]
