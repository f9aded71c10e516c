"""What adapters may and may not do to an engine and to each other."""

import gc
import weakref
from dataclasses import replace

import pytest
import torch

from engine_worker.checkpoints.tensor import WeightsError
from engine_worker.engines.fallbacks import Fallbacks
from engine_worker.engines.interface import EngineOptions, StartupError
from engine_worker.torch_engine.adapters.slots import InSlots
from engine_worker.torch_engine.batch import Batch
from engine_worker.torch_engine.deterministic import check
from engine_worker.torch_engine.families.from_transformers import mixers
from engine_worker.torch_engine.kernels.plain import PlainExecutor
from engine_worker.torch_engine.pool import small_pool
from loadtest.harness.adapters import adapter_tensors, write_adapter
from loadtest.harness.checkpoints import write_checkpoint
from tests.engine_worker.torch_engine.adapters.test_logprobs import EITHER_WAY
from tests.engine_worker.torch_engine.adapters.training import Serving, Trained
from tests.engine_worker.torch_engine.driving import chunk, logprobs, prompt, stage_files
from tests.engine_worker.torch_engine.families.test_graphs import WAITING, Operators
from tests.support.families import save_family


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="module")
def trained(base, tmp_path_factory):
    targets = ["all-linear", ["q_proj", "up_proj"], "all-linear"]
    return [
        Trained(base, tmp_path_factory.mktemp("adapter"), r=rank, target_modules=each)
        for rank, each in zip([20, 3, 8], targets, strict=True)
    ]


@EITHER_WAY
@pytest.mark.parametrize("code", ["native", "transformers"])
def test_an_overflow_stays_in_its_adapters_rows(base, trained, tmp_path, code, in_slots):
    serving = Serving(base, model_impl=code, in_slots=in_slots)
    huge = write_adapter(tmp_path, base, tensors=adapter_tensors(base, size=1e37))
    adapters = [serving.load(huge), serving.load(trained[0].folder), None]
    (_, spoiled), *others = serving.run(adapters)
    assert spoiled[-1].error
    _, *expected = serving.run([None, *adapters[1:]])
    for (_, found), (_, alone) in zip(others, expected, strict=True):
        torch.testing.assert_close(logprobs(*found), logprobs(*alone), atol=1e-5, rtol=0)


def test_deterministic_holds_on_the_cpu(base, trained):
    serving = Serving(base, deterministic=True)
    first, second, third = (serving.load(each.folder) for each in trained)
    (tokens, in_company), *_ = serving.run([first, second, None, first, third])
    alone = serving.engine.step([replace(chunk(tokens, [0]), adapter=first)])
    assert logprobs(*alone).equal(logprobs(*in_company))


def test_deterministic_is_refused_on_cuda(monkeypatch):
    monkeypatch.setattr(check, "choose_device", torch.device)
    options = EngineOptions(16, device="cuda", deterministic=True, enable_lora=True)
    with pytest.raises(StartupError, match="can't be kept with --enable-lora on CUDA"):
        check.check_supported(options, is_native=True)


def test_a_slot_takes_no_value_that_its_type_cannot_hold(base, tmp_path):
    serving = Serving(base, dtype="float16", in_slots=True)
    with pytest.raises(WeightsError, match="overflows float16"):
        serving.load(write_adapter(tmp_path, base, lora_alpha=1e7))


def test_more_adapters_than_slots_take_turns_and_leave_nothing_behind(base, trained):
    serving = Serving(base, in_slots=True, max_loras=2)
    adapters = [serving.load(each.folder) for each in trained]
    for turn in [(0, 2), (1, 2), (0, 1), (2,), (1, 0)]:
        serving.assert_matches([trained[at] for at in turn], [adapters[at] for at in turn])


@EITHER_WAY
def test_a_dropped_adapter_is_freed(base, trained, in_slots):
    serving = Serving(base, in_slots=in_slots)
    adapter = serving.load(trained[0].folder)
    serving.assert_matches(trained[:1], [adapter])
    weights = weakref.ref(adapter.weights)
    del adapter
    gc.collect()
    assert weights() is None


@EITHER_WAY
def test_adapters_outlast_a_sleep_and_may_be_loaded_during_one(base, trained, in_slots):
    serving = Serving(base, in_slots=in_slots)
    engine = serving.engine
    before = serving.load(trained[0].folder)
    serving.assert_matches(trained[:1], [before])

    engine.release_pool()
    engine.release_weights(keep_on_host=False)
    assert engine._adapters.bytes_on_gpu() == 0
    during = serving.load(trained[1].folder)
    engine.restore_weights()
    stage_files(engine, base).commit()
    engine.restore_pool()
    serving.assert_matches(trained[:2], [before, during])


def test_slots_that_fail_their_check_give_way(base, trained, monkeypatch):
    serving = Serving(base, is_plain=True)
    engine = serving.engine
    monkeypatch.setattr(InSlots, "add", lambda *_: None)
    fallbacks = Fallbacks()
    engine._adapters.use_slots(engine._options, torch.float32, engine._device, fallbacks)
    assert "is off by" in fallbacks.causes["adapters"]
    serving.assert_matches(trained)


@pytest.mark.parametrize("code", ["native", "transformers"])
@torch.inference_mode()
def test_slots_have_no_operator_that_would_wait_for_a_gpu(base, trained, code):
    serving = Serving(base, model_impl=code, dtype="bfloat16", in_slots=True)
    model, slots = serving.engine._model, serving.engine._adapters.slots
    batch = Batch.of([chunk([5, 6], [block], start=1) for block in range(2)])
    tokens, row_slots = torch.from_numpy(batch.tokens), torch.tensor([0, -1])
    kernels = PlainExecutor(model, small_pool(model, blocks=2)).kernels(batch)
    with Operators() as operators:
        kernels.batch = replace(batch, adapters=InSlots(slots, row_slots, slots.ranks[0]))
        model.forward(tokens, None, kernels)
    assert "masked_fill_" in operators.names
    assert not operators.names & WAITING


def test_code_that_would_mix_up_adapters_rows_does_not_start(tmp_path, monkeypatch):
    in_order = mixers.adapting_rows

    def backwards(index):
        return in_order(index if isinstance(index, slice) else index.flip(0))

    monkeypatch.setattr(mixers, "adapting_rows", backwards)
    with pytest.raises(StartupError, match="one sequence's adapter reaches another's rows"):
        Serving(save_family(tmp_path, "lfm2"))


def test_a_chunk_that_needs_no_logits_beside_one_that_does(base, trained):
    serving = Serving(base, model_impl="native")
    first, second = (serving.load(each.folder) for each in trained[:2])
    tokens = prompt(12)
    silent = replace(chunk(tokens, [0], 0, 7), scores_prompt=False, adapter=first)
    _, result = serving.engine.step([silent, replace(chunk(tokens, [1]), adapter=second)])
    torch.testing.assert_close(logprobs(result), trained[1].logprobs(tokens), atol=1e-4, rtol=0)
