"""Attention's tiles fit each GPU's shared memory, by what Triton compiles for it."""

from types import SimpleNamespace

import pytest
import torch

from engine_worker.torch_engine.batch import Batch
from engine_worker.torch_engine.kernels.cuda import tiling
from engine_worker.torch_engine.layers import AttentionShape, LayerAttention
from engine_worker.torch_engine.pool import small_pool
from tests.engine_worker.torch_engine.driving import chunk

pytest.importorskip("triton")

from engine_worker.torch_engine.kernels.cuda.fused import FusedExecutor
from engine_worker.torch_engine.kernels.fixed_order.executor import FixedOrderExecutor
from tests.support.compiling import compile_for

# The compute capability, and the KiB of shared memory that a program may have.
GPUS = {"T4": (75, 64), "A10": (86, 99), "H100": (90, 227), "RTX 5090": (120, 99)}


def gpu_named(name):
    capability, shared_kib = GPUS[name]
    return tiling.Gpu(shared_kib * 1024, is_before_ampere=capability < 80)


@pytest.mark.parametrize(
    ("name", "head_dim", "dtype", "executor_class"),
    [
        ("T4", 128, torch.float16, FusedExecutor),
        ("T4", 128, torch.float16, FixedOrderExecutor),
        ("T4", 256, torch.float16, FusedExecutor),
        ("A10", 256, torch.float32, FusedExecutor),
        ("RTX 5090", 512, torch.bfloat16, FusedExecutor),
    ],
)
@pytest.mark.slow
def test_attention_fits(monkeypatch, name, head_dim, dtype, executor_class):
    gpu = gpu_named(name)
    monkeypatch.setattr(tiling, "gpu_of", lambda device: gpu)
    kernels = compile_for(GPUS[name][0], monkeypatch)

    shape = AttentionShape(heads=32, kv_heads=8, head_dim=head_dim)
    layers = (LayerAttention(shape, head_dim**-0.5),)
    model = SimpleNamespace(attention=layers, states=(), dtype=dtype, device=torch.device("cpu"))
    executor = executor_class(model, small_pool(model, blocks=1))
    prefill_and_decode = Batch.of([chunk([1, 1], [0]), chunk([1], [0])])
    executor.kernels(prefill_and_decode).attend(0, torch.empty(3, 48 * head_dim, dtype=dtype))

    needs = [kernel.metadata.shared for kernel in kernels if kernel.name == "attend"]
    assert len(needs) == 2
    assert max(needs) <= gpu.shared_memory


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("head_dim", [16, 64, 128, 256, 512])
def test_an_h100_has_the_full_tiles(head_dim, dtype):
    expected = (32, 32) if head_dim * dtype.itemsize > 256 else (128, 64)
    assert tiling.choose_tiling(gpu_named("H100"), head_dim, dtype, fewest_queries=16) == expected


def test_a_tile_never_has_fewer_queries_than_share_a_key_head():
    assert tiling.choose_tiling(gpu_named("T4"), 256, torch.float16, fewest_queries=64) == (64, 16)
