"""The Triton kernels against the plain path. With TRITON_INTERPRET=1 they run on the CPU."""

import copy
import functools
import math
import os
from dataclasses import replace

import pytest
import torch

from engine_worker.engines.fallbacks import Fallbacks
from engine_worker.engines.interface import EngineOptions
from engine_worker.scheduling.plan import plan_memory
from engine_worker.scheduling.step import Adapter
from engine_worker.torch_engine.adapters.serving import Adapters
from engine_worker.torch_engine.adapters.step import OneByOne, number_rows
from engine_worker.torch_engine.adapters.trial import trial_adapter
from engine_worker.torch_engine.batch import Batch, Sampled
from engine_worker.torch_engine.cuda_startup import PLAIN, ExecutionPath, _executor, choose_path
from engine_worker.torch_engine.families.choice import (
    adapter_targets,
    check_model,
    make_model,
    parameter_spec_of,
)
from engine_worker.torch_engine.kernels.plain import PlainExecutor
from engine_worker.torch_engine.parameters.fixed import FixedParameters
from engine_worker.torch_engine.pool import Pool, memory_needs, small_pool
from loadtest.harness.checkpoints import write_checkpoint
from tests.engine_worker.torch_engine.driving import (
    VARIANTS,
    chunk,
    engine_config,
    prompt,
    stage_files,
)
from tests.engine_worker.torch_engine.test_both_ways import assert_runs_see_both_ways
from tests.engine_worker.torch_engine.test_sampler import assert_same_survivors, cutoff_cases
from tests.support.families import WINDOW, save_family
from tidegate.protocol.sampling import Sampling

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = torch.device("cpu" if INTERPRETED else "cuda")
GREEDY = Sampling(max_tokens=1, temperature=0)
ROW_KERNELS = {"project", "add_norm", "activate"}

pytestmark = pytest.mark.gpu
if not (INTERPRETED or torch.cuda.is_available()):
    pytest.skip("needs CUDA", allow_module_level=True)

from engine_worker.torch_engine.kernels.cuda import (  # noqa: E402 (they import Triton)
    checks,
    cutoff_kernels,
    fused,
    graphs,
    row_kernels,
    tiling,
)


def load(folder, variant="llama", **sizes):
    return load_with_parameters(folder, variant, **sizes)[0]


def load_with_parameters(folder, variant, **sizes):
    if variant not in VARIANTS:
        save_family(folder, variant, **sizes)
    else:
        write_checkpoint(folder, **VARIANTS[variant] | sizes)
    config = engine_config(folder)
    parameters = FixedParameters(parameter_spec_of(config, torch.float32), DEVICE)
    stage_files(parameters, folder).commit()
    return make_model(config, parameters, DEVICE), parameters


def poisoned_pool(model, blocks):
    return small_pool(model, blocks, allocate=functools.partial(torch.full, fill_value=math.nan))


def values_in(pool):
    return torch.cat([cache.flatten() for cache in pool.layers])


def batch(*spans):
    return Batch.of([chunk(prompt(length), *span, sampling=GREEDY) for length, *span in spans])


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "variant", ["llama-odd-heads", "qwen2", "qwen3", "gemma2", "gpt_oss", "gemma4_text"]
)
@torch.inference_mode()
def test_a_mixed_batch_reads_only_its_own_slots(tmp_path, variant):
    model = load(tmp_path, variant)
    pool = poisoned_pool(model, 24)
    long, short = (140, range(23, 0, -2)), (52, [4, 0, 8, 2])
    PlainExecutor(model, pool).run(batch((*long, 0, 139), (*short, 0, 7)))
    plain_pool, mixed = copy.deepcopy(pool), batch((1, [6]), (*short, 7), (*long, 139))
    assert_close(
        fused.FusedExecutor(model, pool).run(mixed), PlainExecutor(model, plain_pool).run(mixed)
    )
    assert_close(values_in(pool).nan_to_num(9), values_in(plain_pool).nan_to_num(9))


@pytest.mark.parametrize(("outputs", "width", "biased"), [(70, 72, False), (5, 4500, True)])
def test_one_row_times_a_matrix_of_any_shape(tmp_path, outputs, width, biased):
    model = load(tmp_path)
    kernels = fused.FusedExecutor(model, poisoned_pool(model, 1)).kernels(batch((1, [0])))
    generator = torch.Generator().manual_seed(0)
    values = torch.randn(outputs + 2, width, generator=generator).to(DEVICE) / 8
    operands = values[:1], values[2:], values[1, :outputs] if biased else None
    assert_close(kernels.project(*operands), torch.nn.functional.linear(*operands))


@pytest.mark.parametrize("variant", ["llama", "gpt_oss"])
def test_a_long_decode_is_merged_from_many_segments(tmp_path, variant):
    model = load(tmp_path, variant)
    pool = checks.random_pool(model, 150)
    decode = batch((2300, range(149, 0, -1), 2299))
    executor = fused.FusedExecutor(model, pool)
    assert all(each.merges.tolist() == [0, 0, 18] for each in executor.upload(decode).values())
    assert_close(executor.run(decode), PlainExecutor(model, pool).run(decode))


@pytest.mark.parametrize("variant", ["llama", "gemma2"])
@torch.inference_mode()
def test_padding_in_the_static_array_stores_nothing_and_outlives_no_step(tmp_path, variant):
    model = load(tmp_path, variant)
    pool, plain_pool = poisoned_pool(model, 5), poisoned_pool(model, 5)
    capture = (lambda forward: forward) if INTERPRETED else graphs.CudaCapture()
    executor = graphs.GraphExecutor(fused.FusedExecutor(model, pool), 4, 16, capture)
    assert values_in(pool).isnan().all()
    steps = [
        batch((2, [4], 0, 1), (1, [1]), (3, [2], 0, 1), (1, [3])),
        batch((3, [2], 1, 2), (2, [4], 1), (1, [1])),
        batch((3, [2], 2)),
    ]
    for step in steps:
        assert_close(executor.run(step), PlainExecutor(model, plain_pool).run(step))
        assert_close(values_in(pool).nan_to_num(9), values_in(plain_pool).nan_to_num(9))


@torch.inference_mode()
def test_a_window_has_blocks_of_its_own_and_reads_none_behind_it(tmp_path):
    model = load(tmp_path, "gemma4_text")
    capture = (lambda forward: forward) if INTERPRETED else graphs.CudaCapture()
    eager = fused.FusedExecutor(model, poisoned_pool(model, 4))
    executor = graphs.GraphExecutor(eager, 1, 48, capture)
    plain = PlainExecutor(model, poisoned_pool(model, 4))
    # Block 3 is never written.
    for start, end, window_blocks in [(0, 28, [2, 0]), (28, 34, [3, 0, 2]), (34, 35, [3, 0, 2])]:
        whole = chunk(prompt(35), [0, 1, 2], start, end)
        found = executor.run(Batch.of([replace(whole, window_blocks={WINDOW: window_blocks})]))
        assert_close(found, plain.run(Batch.of([whole])))


@pytest.mark.parametrize("variant", ["llama"] if INTERPRETED else ["qwen2", "gemma2"])
@torch.inference_mode()
def test_graphs_apply_any_mix_of_adapters(tmp_path, monkeypatch, variant):
    if INTERPRETED:
        monkeypatch.setattr(graphs, "CudaCapture", lambda: lambda forward: forward)
    layers = 1 if INTERPRETED else 2
    model, parameters = load_with_parameters(tmp_path, variant, num_hidden_layers=layers)
    options = EngineOptions(max_model_len=16, max_num_seqs=2, max_loras=2, max_lora_rank=24)
    adapters = Adapters(adapter_targets(model, parameters, functools.partial(PlainExecutor, model)))
    adapters.use_slots(options, model.dtype, DEVICE, Fallbacks(are_fatal=True))
    path = ExecutionPath("kernels", fused.FusedExecutor, reductions=None)
    fatal = Fallbacks(are_fatal=True)
    _, executor = _executor(model, path, True, options, fatal, small_pool(model, 2), adapters.slots)
    monkeypatch.setattr(executor._eager, "run", None)  # every step below must be a replay

    plain = PlainExecutor(model, small_pool(model, 2))
    low, high, other = (
        Adapter("name", 1, "version", trial_adapter(adapters.slots, rank, seed=rank))
        for rank in (4, 24, 16)
    )
    for position, mix in enumerate([(None, low), (high, other), (low, high), (None, None)]):
        chunks = [
            replace(chunk(prompt(position + 1), [block], position, sampling=GREEDY), adapter=each)
            for block, each in enumerate(mix)
        ]
        assert_close(
            executor.run(Batch.of(chunks, adapters=adapters.for_step(chunks))),
            plain.run(Batch.of(chunks, adapters=OneByOne(*number_rows(chunks)))),
        )


def path_on_shared_memory(model, executor_class, budget, **options):
    """The one that start-up takes, if the window's pool and the main one are the same bytes."""
    plan = plan_memory(memory_needs(model, 512), budget, 512, sequences=64, step_tokens=64)
    assert plan.sharing
    path = ExecutionPath("kernels", executor_class, reductions=None)
    options = EngineOptions(max_model_len=16, max_num_seqs=1, **options)
    return _executor(model, path, True, options, Fallbacks(are_fatal=True), Pool(model, plan))[0]


@torch.inference_mode()
def test_graphs_pass_their_check_on_pools_that_share_memory(tmp_path, monkeypatch):
    if INTERPRETED:
        monkeypatch.setattr(graphs, "CudaCapture", lambda: lambda forward: forward)
    # As in Gemma 4 31B, a token takes less in a layer of full attention than in a window.
    model = load(tmp_path, "gemma4_text", global_head_dim=8)
    assert path_on_shared_memory(model, fused.FusedExecutor, 600_000) == "graphs"


def test_an_images_rows_see_each_other():
    assert_runs_see_both_ways(fused.FusedExecutor, DEVICE, window=WINDOW)


@torch.inference_mode()
def test_latent_attention_takes_the_plain_path_and_says_so(tmp_path):
    model = load(tmp_path, "glm4_moe_lite")
    fallbacks = Fallbacks()
    path = choose_path(model, fallbacks)
    assert (path.name, list(fallbacks.causes)) == ("plain", ["attention"])
    check_model(model, lambda pool: path.make_executor(model, pool))


@pytest.mark.parametrize("prompt_length", [1, 5], ids=["a graph", "beside a prefill"])
@torch.inference_mode()
def test_tokens_of_the_step_before_reach_their_rows(tmp_path, prompt_length):
    model = load(tmp_path)
    pool, plain_pool = poisoned_pool(model, 4), poisoned_pool(model, 4)
    capture = (lambda forward: forward) if INTERPRETED else graphs.CudaCapture()
    executor = graphs.GraphExecutor(fused.FusedExecutor(model, pool), 4, 16, capture)
    plain = PlainExecutor(model, plain_pool)
    before = batch((3, [0], 0, 2), (2, [1]), (4, [2]))  # the first chunk samples nothing
    executor.run(before)
    plain.run(before)

    sampled = Sampled(
        [each.samples for each in before.chunks], torch.tensor([17, 29], device=DEVICE)
    )
    newcomer = chunk(prompt(prompt_length), [3], sampling=GREEDY)
    known = [
        chunk([*prompt(4), 29], [2], 4, sampling=GREEDY),
        chunk([*prompt(2), 17], [1], 2, sampling=GREEDY),
    ]
    unknown = [
        replace(known[0], tokens=prompt(4), follows=2),
        replace(known[1], tokens=prompt(2), follows=1),
    ]
    assert_close(
        executor.run(Batch.of([newcomer, *unknown], sampled)),
        plain.run(Batch.of([newcomer, *known])),
    )


def test_cutoffs_equal_those_of_a_full_sort():
    probabilities, top_k, top_p, expected = (
        part[::3].to(DEVICE).contiguous() for part in cutoff_cases(9000)
    )
    assert_same_survivors(
        probabilities, cutoff_kernels.find_cutoffs(probabilities, top_k, top_p), expected
    )


@torch.inference_mode()
def test_a_model_from_transformers_passes_its_start_up_checks_on_the_kernels(tmp_path):
    model = load(tmp_path, "gpt_oss")
    path = choose_path(model, Fallbacks(are_fatal=True))
    assert path.name == "kernels"
    check_model(model, lambda pool: path.make_executor(model, pool))


def test_a_wrong_kernel_is_caught_at_start_up(tmp_path, monkeypatch, caplog):
    model = load(tmp_path)
    right = fused.FusedKernels.attend
    monkeypatch.setattr(fused.FusedKernels, "attend", lambda *arguments: right(*arguments) * 1.01)
    fallbacks = Fallbacks()
    path = choose_path(model, fallbacks)
    assert (path.name, list(fallbacks.causes)) == ("plain", ["attention"])
    assert "attention in layer 0 is off by 0.01" in caplog.text
    assert path.reductions.find_cutoffs is cutoff_kernels.find_cutoffs
    assert kernels_of_a_right_decode(model, path, monkeypatch) == ROW_KERNELS


def test_kernels_that_fail_are_dropped_and_the_others_stay(tmp_path, monkeypatch):
    model = load(tmp_path)
    monkeypatch.setattr(row_kernels, "add_norm", None)
    monkeypatch.setattr(cutoff_kernels, "find_cutoffs", None)
    fallbacks = Fallbacks()
    path = choose_path(model, fallbacks)
    assert (path.name, list(fallbacks.causes)) == ("kernels", ["norm", "cutoffs"])
    assert path.reductions == PLAIN.reductions
    expected = {"project", "activate", "rotate_and_store", "attend", "merge"}
    assert kernels_of_a_right_decode(model, path, monkeypatch) == expected


def kernels_of_a_right_decode(model, path, monkeypatch):
    """The names of those that were launched."""
    launched = set()
    kernel_class = type(row_kernels.activate)
    launch = kernel_class.run

    def note_and_launch(kernel, *arguments, **options):
        launched.add(kernel.fn.__name__)
        return launch(kernel, *arguments, **options)

    monkeypatch.setattr(kernel_class, "run", note_and_launch)
    decode = batch((1, [0]))
    found = path.make_executor(model, poisoned_pool(model, 1)).run(decode)
    assert_close(found, PlainExecutor(model, poisoned_pool(model, 1)).run(decode))
    return launched


@pytest.mark.parametrize("tile", [(64, 32), (16, 16)], ids=str)
def test_the_tiles_of_a_small_gpu_are_right(tmp_path, monkeypatch, tile):
    monkeypatch.setattr(tiling, "choose_tiling", lambda *_: tiling.Tiling(*tile))
    checks.kernel_checks(load(tmp_path, "qwen2"))["attention"]()
