"""The whole engine on a GPU."""

import dataclasses
import subprocess
import sys
import warnings
from types import SimpleNamespace

import pytest
import torch

from engine_worker.backends.step_thread import change_memory
from engine_worker.checkpoints.config import EMBEDDING, read_config
from engine_worker.engines.interface import EngineOptions, StartupError
from engine_worker.torch_engine import host_memory
from engine_worker.torch_engine.engine import TorchEngine
from engine_worker.torch_engine.kernels.prefill import Prefill
from engine_worker.torch_engine.layers import AttentionShape, LayerAttention
from engine_worker.torch_engine.sampling.noise import exponentials
from engine_worker.torch_engine.sampling.reductions import PLAIN_REDUCTIONS
from engine_worker.torch_engine.sampling.sampler import NOT_FINITE
from loadtest.harness.checkpoints import write_checkpoint
from readiness.records import MemoryState
from tests.engine_worker.torch_engine.driving import (
    VARIANTS,
    boot,
    chunk,
    logprobs,
    prompt,
    reference,
    reference_model,
    stage,
    stage_files,
    tensors_of,
)
from tests.engine_worker.torch_engine.test_sampler import FixedGrammar
from tests.engine_worker.torch_engine.test_sampler_steps import run_a_changing_batch, seeded_rows
from tests.support.contained_worker import limit_container
from tests.support.families import save_family
from tests.support.routed_experts import routed_by
from tidegate.protocol.sampling import Sampling

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA"),
]

# The largest and the mean difference from the logprobs of transformers in float32.
TOLERANCES = {"float32": (1e-4, 1e-5), "float16": (0.05, 0.005), "auto": (0.4, 0.04)}
SETTINGS = [
    {"temperature": 0, "logprobs": 3},
    {"top_p": 0.8, "logit_bias": [(5, 2.0)], "prompt_logprobs": 2},
    {"top_k": 20, "min_p": 0.05, "repetition_penalty": 1.3, "logprobs": 0},
    {"temperature": 1.4, "min_tokens": 4, "stop_token_ids": list(range(100))},
    {"top_k": 50, "top_p": 1e-9},
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"))


def assert_matches(engine, folder, dtype):
    """Chunked prefills beside decodes, then decodes alone."""
    prompts = [prompt(length) for length in (200, 9, 70)]
    cuts = [[0, 150, 198, 199, 200], [0, 6, 7, 8, 9], [0, 1, 68, 69, 70]]
    steps = [
        engine.step(
            [chunk(prompts[at], range(at, 60, 3), *cuts[at][step : step + 2]) for at in range(3)]
        )
        for step in range(4)
    ]
    for tokens, results in zip(prompts, zip(*steps, strict=True), strict=True):
        error = (logprobs(*results) - reference(folder, tokens)).abs()
        assert error.max() < TOLERANCES[dtype][0]
        assert error.mean() < TOLERANCES[dtype][1]


def assert_matches_alone(engine, folder, dtype):
    """One row a step, which has products of its own."""
    tokens = prompt(20)
    results = [engine.step([chunk(tokens, [3, 1], at, at + 1)])[0] for at in range(len(tokens))]
    assert (logprobs(*results) - reference(folder, tokens)).abs().max() < TOLERANCES[dtype][0]


def varied_chunks(length, start):
    chunks = [
        chunk(
            prompt(length, seed),
            [seed],
            start,
            sampling=Sampling(max_tokens=9, seed=seed, **fields),
        )
        for seed, fields in enumerate(SETTINGS)
    ]
    chunks[3].grammar = FixedGrammar(b"\x11" * 20)
    return chunks


@pytest.mark.parametrize(
    ("variant", "dtype"),
    [
        *((variant, dtype) for variant in VARIANTS for dtype in ("float32", "auto")),
        ("llama", "float16"),
    ],
)
def test_logprobs_match_transformers(tmp_path, variant, dtype):
    folder = write_checkpoint(tmp_path, **VARIANTS[variant])
    engine = boot(folder, device="auto", dtype=dtype)
    assert engine.device == "cuda"
    assert engine.dtype == dtype.replace("auto", "bfloat16")
    assert engine.path == "graphs"
    assert engine.overlaps
    assert_matches(engine, folder, dtype)
    assert_matches_alone(engine, folder, dtype)


@pytest.mark.parametrize("family", ["gemma3_text", "gemma2"])
@pytest.mark.parametrize("dtype", ["float32", "auto"])
def test_a_dense_family_from_transformers_decodes_in_graphs(tmp_path, family, dtype):
    folder = save_family(tmp_path / "first", family)
    engine = boot(folder, device="cuda", dtype=dtype)
    assert engine.path == "graphs"
    assert_matches(engine, folder, dtype)
    assert_matches_alone(engine, folder, dtype)

    new = save_family(tmp_path / "new", family, seed=1)
    stage_files(engine, new).commit()
    assert_matches(engine, new, dtype)


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_a_sparse_family_from_transformers_matches_in_float32(tmp_path, family):
    folder = save_family(tmp_path, family)
    engine = boot(folder, device="cuda", dtype="float32")
    # In float32 the grouped product waits on any GPU, so the graphs hold the batched one.
    assert engine.path == "graphs"
    assert_matches(engine, folder, "float32")
    assert_matches_alone(engine, folder, "float32")


def test_graphs_and_overlapped_steps_record_routed_experts(tmp_path):
    folder = save_family(tmp_path, "qwen3_moe")
    engine = boot(folder, device="cuda", dtype="float32", enable_return_routed_experts=True)
    assert engine.path == "graphs" and engine.overlaps
    sequences = [prompt(12, seed) for seed in range(3)]  # so the graph is padded
    launched = [
        engine.launch([chunk(each, [block], start, end) for block, each in enumerate(sequences)])
        for start, end in [(0, 10), (10, 11), (11, 12)]
    ]
    steps = [step.collect() for step in launched]
    for tokens, *results in zip(sequences, *steps, strict=True):
        rows = [row.tolist() for result in results for row in result.experts]
        assert rows == routed_by(reference_model(folder), tokens).tolist()


def test_grouped_products_in_bfloat16_decode_in_graphs(tmp_path):
    if torch.cuda.get_device_capability()[0] not in (9, 10):
        pytest.skip("on this GPU, torch's grouped product waits for the device")
    # Rounding may change which experts are chosen, unless each row uses them all.
    folder = save_family(tmp_path, "qwen3_moe", num_experts_per_tok=4)
    engine = boot(folder, device="cuda")
    assert engine.path == "graphs"
    assert_matches(engine, folder, "auto")


@pytest.mark.parametrize(
    ("broken", "part", "path"),
    [
        ("_run_attention", "attention", "plain"),
        ("_run_product", "product", "graphs"),
        ("_run_norm", "norm", "graphs"),
        ("_run_activation", "activation", "graphs"),
        ("_check_cutoffs", "cutoffs", "graphs"),
        ("check_graphs", "graphs", "kernels"),
    ],
)
def test_each_fallback_is_reported_and_is_right(folder, monkeypatch, broken, part, path):
    from engine_worker.torch_engine.kernels.cuda import checks

    def fail(*_):
        raise checks.MismatchError("planted")

    monkeypatch.setattr(checks, broken, fail)
    engine = boot(folder, device="cuda")
    assert engine.path == path
    assert engine.status().fallbacks == {part: "MismatchError('planted')"}
    assert_matches(engine, folder, "auto")
    assert_matches_alone(engine, folder, "auto")
    with pytest.raises(StartupError, match="--require-fast-paths rules out"):
        boot(folder, device="cuda", require_fast_paths=True)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize(("context", "window"), [(8192, None), (20_001, None), (9001, 4096)])
def test_plain_attention_to_a_long_chunk_holds_no_scores(dtype, context, window):
    rows = 8192
    queries = torch.randn(rows, 32, 128, dtype=dtype, device="cuda")
    keys, values = (
        torch.randn(context, 16, 128, dtype=dtype, device="cuda").transpose(0, 1).chunk(2)
    )
    prefill = Prefill(
        SimpleNamespace(device=keys.device, dtype=dtype), slice(0, rows), context, window
    )
    layer = LayerAttention(AttentionShape(32, 8, 128), 128**-0.5, window)

    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    last_row = prefill.attend_to(queries, keys, values, layer, sinks=None)[-1]
    assert torch.cuda.max_memory_allocated() - before < 2**30  # the scores would be 8 GiB or more

    seen = slice(-(window or context), None)
    weights = (queries[-1].view(8, 4, 128) @ keys[:, seen].mT * layer.scale).softmax(2)
    expected = (weights @ values[:, seen]).flatten(0, 1)
    torch.testing.assert_close(last_row, expected, atol=2e-3, rtol=0)


def test_host_memory_is_pinned_by_the_first_update(folder, tmp_path):
    engine = boot(folder, device="cuda", dtype="float32", staging="host", require_fast_paths=True)
    new = write_checkpoint(tmp_path, seed=1)
    stage(engine, tensors_of(new)).commit()
    assert engine._parameters.arena.memory().data.is_pinned()
    assert_matches(engine, new, "float32")


def test_a_level_1_sleep_keeps_the_weights_pinned_until_the_wake(folder):
    engine = boot(folder, device="cuda", dtype="float32", require_fast_paths=True)
    assert change_memory(engine, MemoryState.WEIGHTS_ON_HOST) is None
    on_host = engine._parameters.memory
    assert on_host.is_pinned()
    assert (
        engine.export(EMBEDDING).data.tobytes() == tensors_of(folder)[EMBEDDING].numpy().tobytes()
    )
    assert change_memory(engine, MemoryState.AWAKE) is None
    assert not on_host.is_pinned()
    assert_matches(engine, folder, "float32")


def test_updates_and_wakes_leave_no_memory_behind(folder):
    engine = boot(folder, device="cuda", dtype="float32", kv_cache_memory=64 << 20)
    reserved = []
    for _ in range(4):
        assert change_memory(engine, MemoryState.WEIGHTS_ON_HOST) is None
        assert change_memory(engine, MemoryState.AWAKE) is None
        stage(engine, tensors_of(folder)).commit()
        reserved.append(torch.cuda.memory_reserved())
    assert reserved[-1] <= reserved[1]


def test_an_export_never_waits_for_the_steps_that_are_queued(folder):
    engine = boot(folder, device="cuda", dtype="float32")
    engine.export(EMBEDDING)  # a first call may wait
    torch.cuda.synchronize()

    torch.cuda._sleep(4 * 10**9)  # in cycles; it stands for a long step
    long_step = torch.cuda.current_stream().record_event()
    exported = engine.export(EMBEDDING)
    assert not long_step.query()
    assert exported.data.tobytes() == tensors_of(folder)[EMBEDDING].numpy().tobytes()


ON_THE_SECOND_GPU = """
import sys, torch
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tests.engine_worker.torch_engine.driving import boot, stage, tensors_of

folder = Path(sys.argv[1])
engine = boot(folder, device="cuda:1")
for work in (
    lambda: stage(engine, tensors_of(folder)),
    lambda: engine.export("model.norm.weight"),
    lambda: engine.read_blocks([0]),
):
    ThreadPoolExecutor(1).submit(work).result()
assert not torch._C._cuda_hasPrimaryContext(0)
"""


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_no_thread_opens_a_context_on_another_gpu(folder):
    subprocess.run([sys.executable, "-c", ON_THE_SECOND_GPU, folder], check=True)


def test_a_sleep_that_the_host_has_no_room_for_keeps_the_weights(folder, tmp_path, monkeypatch):
    engine = boot(folder, device="cuda", dtype="float32")
    limit_container(tmp_path, limit=1 << 30, used=1 << 30)
    monkeypatch.setattr(host_memory, "_ROOT", tmp_path)
    assert "level 1 sleep needs" in change_memory(engine, MemoryState.WEIGHTS_ON_HOST)
    assert change_memory(engine, MemoryState.AWAKE) is None
    assert_matches(engine, folder, "float32")


def test_graphs_compute_with_committed_weights_and_export_them(folder, tmp_path):
    engine, new = boot(folder, device="cuda", dtype="float32"), write_checkpoint(tmp_path, seed=1)
    staged = stage(engine, tensors_of(new))
    assert_matches(engine, folder, "float32")
    staged.commit()
    assert_matches(engine, new, "float32")
    for name, tensor in tensors_of(new).items():
        assert engine.export(name).data.tobytes() == tensor.numpy().tobytes()


@pytest.mark.parametrize("mode", ["raw_logprobs", "processed_logprobs"])
def test_the_gpu_draws_what_the_cpu_draws(folder, mode):
    engines = [
        boot(folder, device=device, dtype="float32", logprobs_mode=mode)
        for device in ("cuda", "cpu")
    ]
    for length in range(2, 16):
        found, expected = (engine.step(varied_chunks(length, 0)) for engine in engines)
        assert [result.token for result in found] == [result.token for result in expected]
        assert found[2].score[0] == pytest.approx(expected[2].score[0], abs=1e-4)


@pytest.mark.parametrize("start", [0, 11], ids=["prefill", "decode"])
def test_launching_a_step_never_waits_for_the_device(folder, start):
    engine = boot(folder, device="cuda")
    engine.step(varied_chunks(12, 0))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            launched = engine.launch(varied_chunks(12, start))
        finally:
            torch.cuda.set_sync_debug_mode("default")
    waits = [
        f"{warning.filename}:{warning.lineno}"
        for warning in caught
        if "called a sync" in str(warning.message)
    ]
    assert not waits
    assert all(result.token is not None for result in launched.collect())


def test_penalties_follow_a_changing_batch_through_overlapped_steps():
    run_a_changing_batch(PLAIN_REDUCTIONS, "cuda")


def test_the_gpu_makes_the_noise_that_the_cpu_makes():
    found, expected = (
        exponentials(seeded_rows(), 900, torch.device(device)).cpu() for device in ("cuda", "cpu")
    )
    assert found.equal(expected)


def test_a_hand_off_never_waits_for_the_steps_that_are_queued(folder):
    engine = boot(folder, device="cuda", dtype="float32")
    tokens = prompt(17)
    engine.step([chunk(tokens, [0, 1], end=16)])
    engine.write_blocks([2], bytearray(engine.read_blocks([0])))  # a first call may wait
    torch.cuda.synchronize()

    torch.cuda._sleep(4 * 10**9)  # in cycles; it stands for a long step
    long_step = torch.cuda.current_stream().record_event()
    engine.write_blocks([3], bytearray(engine.read_blocks([0])))
    assert not long_step.query()

    found = logprobs(*engine.step([chunk(tokens, [3, 4], start=16)]))
    assert (found - reference(folder, tokens)[16:]).abs().max() < TOLERANCES["float32"][0]


def test_nan_logits_fail_one_row(folder):
    engine = boot(folder, device="cuda", dtype="float32")
    engine._parameters.live[EMBEDDING][0] = torch.nan  # staging would refuse it
    sampling = Sampling(max_tokens=1, top_p=0.9, top_k=9, logprobs=2)
    results = engine.step([chunk([token], [token], sampling=sampling) for token in range(3)])
    assert [result.error for result in results] == [NOT_FINITE, None, None]


def test_the_pool_fills_the_share_of_memory_it_is_given(folder):
    torch.cuda.empty_cache()
    engine = boot(
        folder, device="cuda", gpu_memory_utilization=0.3, max_num_seqs=1024, max_model_len=2**20
    )
    _, total = torch.cuda.mem_get_info()
    assert engine.path == "graphs"
    assert 0.3 * total - 2 * 2**30 < torch.cuda.memory_reserved() < 0.3 * total


def test_no_memory_is_a_startup_error(folder):
    with pytest.raises(StartupError, match="no memory is left for a KV pool"):
        boot(folder, device="cuda", gpu_memory_utilization=0.001)
    huge = dataclasses.replace(read_config(folder), vocab_size=2**34)
    with pytest.raises(StartupError, match="GiB of weights on cuda:0: CUDA out of memory"):
        TorchEngine(huge, EngineOptions(max_model_len=16, device="cuda"))


@pytest.mark.parametrize("staging", ["device", "host"])
@pytest.mark.parametrize("keep_on_host", [True, False])
def test_a_sleep_frees_pool_weights_and_arena(folder, staging, keep_on_host):
    pool = 64 << 20
    engine = boot(folder, device="cuda", dtype="float32", staging=staging, kv_cache_memory=pool)
    weights = sum(tensor.numel() * 4 for tensor in tensors_of(folder).values())
    copies = 2 if staging == "device" else 1
    for _ in range(2):
        awake = torch.cuda.memory_allocated()
        engine.release_pool()
        without_pool = torch.cuda.memory_allocated()
        engine.release_weights(keep_on_host=keep_on_host)
        assert awake - without_pool >= pool
        assert without_pool - torch.cuda.memory_allocated() >= copies * weights

        engine.restore_weights()
        engine.restore_pool()
        if not keep_on_host:
            stage(engine, tensors_of(folder)).commit()
        assert engine.path == "graphs"
        assert_matches(engine, folder, "float32")
        assert_matches_alone(engine, folder, "float32")
