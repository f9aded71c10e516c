"""The plain path's attention as a GPU runs it, and the steps by which start-up sizes memory."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from engine_worker.engines.interface import EngineOptions
from engine_worker.torch_engine import cuda_startup
from engine_worker.torch_engine.kernels import prefill
from engine_worker.torch_engine.kernels.plain import PlainExecutor
from engine_worker.torch_engine.layers import AttentionShape, LayerAttention
from loadtest.harness.checkpoints import write_checkpoint
from tests.engine_worker.torch_engine.driving import boot
from tests.support.families import save_family

SHAPE = AttentionShape(heads=32, kv_heads=8, head_dim=16)


def attend(device, rows, context, layer, sinks=None):
    """For a chunk that follows three rows of another, with 32 query heads and 8 key heads."""
    generator = torch.Generator().manual_seed(0)
    queries = torch.randn(3 + rows, 32, 16, generator=generator, device=device)
    gathered = torch.randn(context, 16, 16, generator=generator, device=device)
    keys, values = gathered.transpose(0, 1).chunk(2)
    chunk = prefill.Prefill(
        SimpleNamespace(device=keys.device, dtype=keys.dtype),
        slice(3, 3 + rows),
        context,
        layer.window,
    )
    return chunk.attend_to(queries, keys, values, layer, sinks)


@pytest.mark.parametrize(
    ("context", "window"), [(8192, None), (8192, 4096), (8193, None), (131_071, None), (50_000, 99)]
)
def test_a_gpu_is_asked_what_torchs_efficient_kernel_takes(monkeypatch, context, window):
    calls = []

    def record(queries, keys, values, attn_mask, is_causal, scale):
        calls.append((queries, keys, values, attn_mask))
        return torch.empty_like(queries)

    monkeypatch.setattr(F, "scaled_dot_product_attention", record)
    assert attend("meta", 8192, context, LayerAttention(SHAPE, 0.25, window)).shape == (
        8192,
        32,
        16,
    )

    assert sum(queries.shape[2] for queries, *_ in calls) == 8192
    for queries, keys, values, mask in calls:
        # The conditions of `can_use_mem_efficient_attention`, and of the kernel's launch.
        assert queries.shape[:2] == keys.shape[:2] == values.shape[:2]
        for tensor in (queries, keys, values) if mask is None else (queries, keys, values, mask):
            *outer_strides, last_stride = tensor.stride()
            assert last_stride == 1
            assert not any(step % 8 for step in [*outer_strides, tensor.storage_offset()])
        assert keys.stride(1) == values.stride(1) == 0  # so they were not copied
        assert mask is None or mask.numel() <= 2**25


@pytest.mark.parametrize(
    ("context", "window"), [(21, None), (21, 5), (50, None), (50, 9), (50, 40)]
)
@pytest.mark.parametrize("has_cap_and_sinks", [False, True])
def test_a_gpus_pieces_give_what_the_cpu_gives(monkeypatch, context, window, has_cap_and_sinks):
    layer = LayerAttention(SHAPE, 0.25, window, softcap=2.0 if has_cap_and_sinks else None)
    sinks = torch.linspace(-1, 3, 32) if has_cap_and_sinks else None
    expected = attend("cpu", 21, context, layer, sinks)

    monkeypatch.setattr(prefill.Prefill, "_is_on_cpu", False)
    monkeypatch.setattr(prefill, "_MASK_VALUES", 4 * context)  # the last piece has one row
    torch.testing.assert_close(attend("cpu", 21, context, layer, sinks), expected)


@torch.inference_mode()
def largest_steps(engine, step_tokens):
    steps = []

    class Recording(PlainExecutor):
        def run(self, batch):
            steps.append([(chunk.start, chunk.end) for chunk in batch.chunks])
            return super().run(batch)

    path = cuda_startup.PLAIN._replace(make_executor=Recording)
    options = EngineOptions(max_model_len=512, max_num_seqs=8)
    cuda_startup._run_largest_steps(engine._model, path, engine._sampler, options, step_tokens)
    return steps


def test_memory_is_sized_with_many_chunks_and_with_a_long_one(tmp_path):
    engine = boot(write_checkpoint(tmp_path), dtype="float32")
    assert largest_steps(engine, 256) == [[(0, 32)] * 8, [(0, 256)], [(1, 256)]]


@pytest.mark.parametrize("family", ["qwen3_5_text", "mamba2"])
def test_memory_is_sized_with_a_decode_of_every_recurrent_state(tmp_path, family):
    engine = boot(save_family(tmp_path, family))
    steps = largest_steps(engine, 16)
    assert steps[-1] == [(1, 2)] * 8
