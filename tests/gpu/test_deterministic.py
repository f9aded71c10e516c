"""`--deterministic` on CUDA. With TRITON_INTERPRET=1, the smaller cases run on the CPU."""

import copy
import math
import random
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from engine_worker.checkpoints.config import read_config
from engine_worker.engines.fallbacks import Fallbacks
from engine_worker.engines.interface import EngineOptions, StartupError
from engine_worker.scheduling.step import BLOCK_SIZE
from engine_worker.torch_engine import cuda_startup
from engine_worker.torch_engine import engine as engine_module
from engine_worker.torch_engine.budget import host_spare_memory
from engine_worker.torch_engine.deterministic import check as prompt_check
from engine_worker.torch_engine.deterministic.model import DeterministicCudaLlama
from engine_worker.torch_engine.families.llama import Llama
from engine_worker.torch_engine.kernels.plain import PlainExecutor
from engine_worker.torch_engine.layers import AttentionShape, LayerAttention
from engine_worker.torch_engine.pool import small_pool
from loadtest.harness.checkpoints import VOCAB_SIZE, write_checkpoint
from tests.engine_worker.torch_engine.deterministic.test_engine import (
    REQUESTS,
    assert_goes_on_elsewhere,
    assert_scored_as_sampled,
    run,
)
from tests.engine_worker.torch_engine.driving import VARIANTS, boot, prompt
from tests.gpu.test_engine import assert_matches, varied_chunks
from tests.gpu.test_kernels import (  # without a device, this skips the module
    DEVICE,
    INTERPRETED,
    assert_close,
    batch,
    load,
    path_on_shared_memory,
    poisoned_pool,
)

# isort: split
from engine_worker.torch_engine.kernels.cuda import fused, graphs
from engine_worker.torch_engine.kernels.cuda.checks import MismatchError
from engine_worker.torch_engine.kernels.fixed_order import (
    attention,
    checks,
    product,
    reductions,
)
from engine_worker.torch_engine.kernels.fixed_order.executor import FixedOrderExecutor

pytestmark = pytest.mark.gpu
needs_a_gpu = pytest.mark.skipif(INTERPRETED, reason="needs CUDA")

MODELS = VARIANTS | {
    # The interpreter takes milliseconds for each program.
    "smallest": {
        "family": "mistral",
        "sliding_window": 9,
        "num_hidden_layers": 1,
        "hidden_size": 24,
        "intermediate_size": 16,
        "num_attention_heads": 3,
        "num_key_value_heads": 1,
        "head_dim": 24,
    },
    # In a narrow model, rounding to 16 bits could hide a sum that varies.
    "wide": {"hidden_size": 1024, "intermediate_size": 4096, "head_dim": 128, "vocab_size": 50257},
}

if INTERPRETED:
    ENGINES = [("smallest", "float32")]
    REQUESTS = [
        (prompt(length), replace(sampling, max_tokens=3))
        for length, (_, sampling) in zip((15, 17), REQUESTS[2:], strict=False)
    ]
else:
    ENGINES = [(variant, dtype) for variant in MODELS for dtype in ("auto", "float32")]
    ENGINES += [("llama", "float16"), ("wide", "float16")]


def in_one_order(left, right, dtype):
    """For `tl.dot`. A GPU sums each row of a tile alike, and the interpreter's BLAS does not."""
    return np.einsum("ik,kj->ij", left.astype(dtype), right.astype(dtype))


@pytest.fixture(scope="module", autouse=True)
def cpu_in_place_of_a_gpu():
    """Under the interpreter, an engine starts as it does on CUDA, with smaller trials."""
    with pytest.MonkeyPatch.context() as patch:
        if INTERPRETED:
            engine_class = engine_module.TorchEngine
            patch.setattr(engine_class, "_start_on_cpu", engine_class._start_on_cuda)
            patch.setattr("engine_worker.torch_engine.weights.can_compile", lambda *_: False)
            patch.setattr(engine_module, "make_model", DeterministicCudaLlama)
            patch.setattr(torch.cuda, "set_device", lambda device: None)
            patch.setattr(cuda_startup, "device_spare_memory", host_spare_memory)
            patch.setattr(graphs, "CudaCapture", lambda: lambda forward: forward)
            patch.setattr(np, "matmul", in_one_order)
            patch.setattr(prompt_check, "_LENGTH", 6)
            patch.setattr(prompt_check, "_CUTS", (0, 1, 5, 6))
            patch.setattr(checks, "_ATTENTION_ROWS", 2)
            patch.setattr(attention, "LANES", 3)
            patch.setattr(attention, "STRIPE", 128)
        yield


def boot_with_flag(folder, dtype="float32", **options):
    if INTERPRETED:
        options |= {"staging": "device", "max_num_seqs": 2, "max_num_batched_tokens": 2}
    else:
        options |= {"device": "cuda", "max_num_seqs": 32}
    return boot(folder, dtype=dtype, deterministic=True, kv_cache_memory=64 << 20, **options)


def attention_only(heads, kv_heads, head_dim, window, dtype):
    """As much of a model as attention needs."""
    shape = AttentionShape(heads=heads, kv_heads=kv_heads, head_dim=head_dim)
    layers = (LayerAttention(shape, head_dim**-0.5, window),)
    return SimpleNamespace(
        attention=layers, states=(), dtype=dtype, device=DEVICE, vocab_size=VOCAB_SIZE
    )


def random_values(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(DEVICE)


@pytest.fixture(scope="module", params=ENGINES, ids="-".join)
def variant_and_dtype(request):
    return request.param


@pytest.fixture(scope="module")
def folder(variant_and_dtype, tmp_path_factory):
    variant, _ = variant_and_dtype
    return write_checkpoint(tmp_path_factory.mktemp(variant), **MODELS[variant])


@pytest.fixture(scope="module")
def engine(variant_and_dtype, folder):
    _, dtype = variant_and_dtype
    return boot_with_flag(folder, dtype)


@pytest.fixture(scope="module")
def alone(engine):
    return [run(engine, [request])[0][0] for request in REQUESTS]


def test_it_decodes_in_graphs_and_exchanges_no_blocks_with_the_usual_kernels(engine):
    assert engine.path == "graphs"
    assert engine.block_layout.startswith("deterministic on ")


@pytest.mark.parametrize("overlap", [True] if INTERPRETED else [False, True])
def test_in_chunks_and_from_the_cache_in_a_crowd(engine, alone, overlap):
    copies = REQUESTS[-1:] if INTERPRETED else REQUESTS * 3
    late = random.Random(0).choices(range(6, 30), k=len(copies))
    arrivals = [0] * len(REQUESTS) + late
    outputs, totals = run(
        engine, REQUESTS + copies, step_tokens=7, arrivals=arrivals, overlap=overlap
    )
    assert totals.cached_tokens
    assert outputs == [alone[REQUESTS.index(request)] for request in REQUESTS + copies]


def test_preempted(engine, alone):
    blocks = 3 if INTERPRETED else 14  # just enough for the prompts
    outputs, totals = run(engine, REQUESTS[:4], blocks=blocks)
    assert totals.preemptions
    assert outputs == alone[:4]


@needs_a_gpu
def test_handed_off_and_then_moved(engine, alone, folder):
    other = boot_with_flag(folder, engine.dtype)
    assert_goes_on_elsewhere(engine, other, REQUESTS[4], alone[4])


@needs_a_gpu
def test_after_a_sleep(engine, alone):
    engine.release_pool()
    engine.release_weights(keep_on_host=True)
    engine.restore_weights()
    engine.restore_pool()
    assert engine.path == "graphs"
    assert run(engine, REQUESTS)[0] == alone


@needs_a_gpu
@pytest.mark.parametrize("start", [0, 11], ids=["prefill", "decode"])
def test_launching_a_step_never_waits_for_the_device(engine, start):
    assert engine.overlaps
    engine.step(varied_chunks(12, 0))
    torch.cuda.set_sync_debug_mode("error")
    try:
        launched = engine.launch(varied_chunks(12, start))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(result.token is not None for result in launched.collect())


@needs_a_gpu
@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("dtype", ["float32", "auto"])
def test_logprobs_match_transformers(tmp_path, variant, dtype):
    folder = write_checkpoint(tmp_path, **VARIANTS[variant])
    assert_matches(boot_with_flag(folder, dtype), folder, dtype)


def test_scoring_a_sample_gives_the_logprobs_that_it_was_sampled_with(engine, alone):
    assert_scored_as_sampled(engine, REQUESTS, alone)


def test_a_mixed_batch_is_right_and_reads_only_its_own_slots(tmp_path):
    model = load(tmp_path, "qwen3")
    pool = poisoned_pool(model, 24)
    long = (300, range(23, 4, -1))
    short = (17, [4, 0])
    PlainExecutor(model, pool).run(batch((*long, 0, 299), (*short, 0, 13)))
    mixed = batch((1, [2]), (*short, 13), (*long, 299))
    expected = PlainExecutor(model, copy.deepcopy(pool)).run(mixed)
    assert_close(FixedOrderExecutor(model, pool).run(mixed), expected)


@pytest.mark.parametrize(("window", "dtype"), [(None, torch.float32), (300, torch.float16)])
def test_attention_to_a_long_context_passes_its_check(window, dtype):
    checks._check_attention(attention_only(3, 1, 24, window, dtype), layer=0)


@needs_a_gpu
@pytest.mark.parametrize("heads", [(32, 8, 128), (28, 4, 128), (9, 3, 64), (4, 4, 80), (8, 1, 256)])
@pytest.mark.parametrize("window", [None, 4096])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_attention_of_published_shapes_passes_its_check(heads, window, dtype):
    checks._check_attention(attention_only(*heads, window, dtype), layer=0)


@needs_a_gpu
def test_attention_reaches_slots_past_two_billion_values():
    model = attention_only(32, 8, 128, None, torch.bfloat16)
    far = 2**31 // (BLOCK_SIZE * 2 * 8 * 128)
    executor = FixedOrderExecutor(model, small_pool(model, far + 2))
    qkv = random_values(20, (32 + 2 * 8) * 128).bfloat16()

    def attend(blocks):
        prefill_and_decode = batch((20, blocks, 0, 19), (20, blocks, 19))
        return executor.kernels(prefill_and_decode).attend(0, qkv)

    assert attend([far + 1, far]).equal(attend([1, 0]))


@needs_a_gpu
def test_a_product_reaches_results_past_two_billion_values():
    inputs = random_values(2**14 + 1, 64).bfloat16()
    weight = random_values(2**17, 64).bfloat16()
    together = product.multiply(inputs, weight, None, torch.bfloat16)
    assert product.multiply(inputs[-1:], weight, None, torch.bfloat16).equal(together[-1:])


@pytest.mark.parametrize(("rows", "outputs", "width"), [(1100, 5, 24), (3, 70, 200)])
def test_a_product_of_any_shape_is_right_and_the_same_for_one_row(rows, outputs, width):
    inputs = random_values(rows, width)
    weight = random_values(outputs, width)
    bias = random_values(outputs)
    together = product.multiply(inputs, weight, bias, torch.float32)
    assert_close(together, F.linear(inputs, weight, bias))
    assert product.multiply(inputs[-1:], weight, bias, torch.float32).equal(together[-1:])


def test_softmax_of_a_long_row_with_masked_tokens_and_of_a_broken_one():
    logits = random_values(2, 20_001) * 5
    logits[0, :9000] = -math.inf
    logits[1, 7] = math.nan
    assert_close(reductions.log_softmax(logits)[0], logits.log_softmax(1)[0])
    torch.testing.assert_close(reductions.softmax(logits)[0], logits.softmax(1)[0])
    assert reductions.log_softmax(logits)[1].isnan().all()


def test_tied_alternatives_are_listed_by_token_however_many_are_asked_for():
    logprobs = -random_values(2, 4000).abs().round()
    logprobs[1, 10:] = -math.inf
    expected_logprobs, expected_tokens = logprobs.sort(descending=True, stable=True)
    for count in (0, 5, 200):
        found_logprobs, found_tokens = reductions.likeliest(logprobs, [count, 0])
        assert found_tokens.equal(expected_tokens[:, :count])
        assert found_logprobs.equal(expected_logprobs[:, :count])


def test_a_worker_whose_product_varies_does_not_start(tmp_path, monkeypatch):
    def varying(rows, *arguments):
        return product.multiply(rows, *arguments) * (1 + 1e-6 * (len(rows) == 1))

    monkeypatch.setattr(checks.checks, "kernel_checks", lambda *_: {})  # slow, and they pass
    monkeypatch.setattr(checks, "multiply", varying)
    with pytest.raises(StartupError, match="for 1 of the rows, gives a row other bits"):
        boot_with_flag(write_checkpoint(tmp_path))


@pytest.mark.parametrize("varies", [False, True])
def test_long_prompts_take_large_tiles_if_those_keep_the_bits(tmp_path, monkeypatch, varies):
    # The interpreter sums each pass of the loop by itself, so there a row must fit in one.
    sizes = MODELS["smallest"] | {"head_dim": 16} if INTERPRETED else MODELS["wide"]
    config = read_config(write_checkpoint(tmp_path, **sizes))
    model = mock.Mock(Llama, config=config, dtype=torch.float16, device=DEVICE, states=())
    shape = AttentionShape(config.num_attention_heads, config.num_key_value_heads, config.head_dim)
    model.attention = (LayerAttention(shape, scale=1, window=None),)

    def multiply(*arguments, large_tile=False):
        return product.multiply(*arguments, large_tile=large_tile) + (varies and large_tile)

    monkeypatch.setattr(checks, "check_kernels", lambda model: None)  # slow, and they pass
    monkeypatch.setattr(checks, "multiply", multiply)
    fallbacks = Fallbacks()
    path = cuda_startup.deterministic_path(model, fallbacks)
    assert list(fallbacks.causes) == ["large_tiles"] * varies
    assert path.make_executor.keywords == {"large_tiles": not varies}


def test_the_usual_attention_would_fail_the_check(monkeypatch):
    monkeypatch.setattr(checks, "FixedOrderExecutor", fused.FusedExecutor)
    with pytest.raises(MismatchError, match="gives a row other bits"):
        checks._check_attention(attention_only(3, 1, 24, None, torch.float32), layer=0)


@torch.inference_mode()
def test_graphs_have_the_same_bits_on_pools_that_share_memory(tmp_path):
    sizes = MODELS["smallest"] | {"family": "qwen2", "num_hidden_layers": 2}
    model = load(tmp_path, "qwen2", **sizes)
    assert path_on_shared_memory(model, FixedOrderExecutor, 200_000, deterministic=True) == "graphs"


@torch.inference_mode()
def test_graphs_that_are_right_but_for_the_bits_are_dropped(tmp_path, monkeypatch, caplog):
    replay = graphs.GraphExecutor.run
    monkeypatch.setattr(graphs.GraphExecutor, "run", lambda *step: replay(*step) * (1 + 1e-6))
    monkeypatch.setitem(VARIANTS, "smallest", MODELS["smallest"])
    model = load(tmp_path, "smallest")
    path = cuda_startup.ExecutionPath("kernels", FixedOrderExecutor, reductions=None)
    options = EngineOptions(max_model_len=16, max_num_seqs=1, deterministic=True)
    name, executor = cuda_startup._executor(
        model, path, True, options, Fallbacks(), poisoned_pool(model, 1)
    )
    assert name == "kernels"
    assert isinstance(executor, FixedOrderExecutor)
    assert "a graph of 1 decodes gives a row other bits" in caplog.text
