"""What Triton makes of the launches of `--deterministic` on CUDA. Compiling needs no GPU."""

import re
from types import SimpleNamespace

import pytest
import torch

from engine_worker.torch_engine.batch import Batch
from engine_worker.torch_engine.layers import AttentionShape, LayerAttention
from engine_worker.torch_engine.pool import small_pool
from tests.engine_worker.torch_engine.driving import chunk

triton = pytest.importorskip("triton")

from engine_worker.torch_engine.kernels.fixed_order import (  # noqa: E402 (they import Triton)
    executor,
    product,
    reductions,
)
from tests.support.compiling import compile_for  # noqa: E402

H100 = 90
# Of the GPUs since Ampere, those of this kind let a program have the least shared memory.
RTX_3090 = 86
LEAST_SHARED_MEMORY = 99 * 1024


def attend(lengths, head_dim, dtype, window=None):
    shape = AttentionShape(heads=32, kv_heads=8, head_dim=head_dim)
    layers = (LayerAttention(shape, head_dim**-0.5, window),)
    model = SimpleNamespace(attention=layers, states=(), dtype=dtype, device=torch.device("cpu"))
    pool = small_pool(model, blocks=1)
    batch = Batch.of([chunk([1] * length, [0]) for length in lengths])
    qkv = torch.empty(sum(lengths), (32 + 2 * 8) * head_dim, dtype=dtype)
    executor.FixedOrderExecutor(model, pool).kernels(batch).attend(0, qkv)


def multiply(row_count, outputs, dtype, bias=None):
    rows = torch.empty(row_count, 512, dtype=dtype)
    product.multiply(rows, torch.empty(outputs, 512, dtype=dtype), bias, torch.float32)


def test_an_h100_runs_the_same_code_for_every_batch(monkeypatch):
    kernels = compile_for(H100, monkeypatch)
    for lengths in ([1], [16], [1] * 16, [5, 1, 1], [16] * 9):
        rows = sum(lengths)
        attend(lengths, 128, torch.bfloat16)
        multiply(rows, 4096, torch.bfloat16, bias=torch.empty(4096, dtype=torch.bfloat16))
        reductions.log_softmax(torch.empty(rows, 50_257))
        reductions.sum_groups(torch.empty(rows, 197, 256))
    names = sorted(kernel.name for kernel in set(kernels))
    assert names == ["attend", "merge", "multiply_tiles", "normalise", "store", "sum_each_group"]


@pytest.mark.slow
def test_a_long_prompts_tile_fits_a_small_gpu_and_adds_as_many_terms_at_once(monkeypatch):
    rows = torch.empty(600, 512, dtype=torch.bfloat16)
    weight = torch.empty(4096, 512, dtype=torch.bfloat16)
    for gpu in (RTX_3090, H100):
        with monkeypatch.context() as patch:
            kernels = compile_for(gpu, patch)
            for count in (1, 600):
                executor._project(True, rows[:count], weight, None)
        assert [kernel.metadata.num_warps for kernel in kernels] == [4, 8]
        for kernel in kernels:
            assert kernel.metadata.shared <= LEAST_SHARED_MEMORY
            assert set(re.findall(r"mma\S*\.m\d+n\d+k(\d+)", kernel.asm["ptx"])) == {"16"}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_the_largest_tiles_fit_a_small_gpu_and_use_no_tf32(monkeypatch, dtype):
    kernels = compile_for(RTX_3090, monkeypatch)
    attend([2], 256, dtype, window=4096)
    multiply(1, 16_384, dtype)
    reductions.softmax(torch.empty(1, 151_936))
    assert max(kernel.metadata.shared for kernel in kernels) <= LEAST_SHARED_MEMORY
    assert not [kernel.name for kernel in kernels if ".tf32" in kernel.asm["ptx"]]
