"""Each family's logprobs against transformers' own. The prompts are longer than the windows."""

import pytest
import torch

from loadtest.harness.checkpoints import write_checkpoint
from tests.engine_worker.torch_engine.agreement import AgreesWithTransformers, assert_matches
from tests.engine_worker.torch_engine.driving import (
    VARIANTS,
    boot,
    boot_on_path,
    chunk,
    logprobs,
    prompt,
    reference,
    stage_files,
)
from tests.support.families import FAMILIES, save_family


@pytest.fixture(scope="module", params=FAMILIES)
def folder(request, tmp_path_factory):
    return save_family(tmp_path_factory.mktemp(request.param), request.param)


@pytest.fixture(scope="module", params=["compiled", "plain"])
def engine(request, folder):
    return boot_on_path(folder, request.param)


class TestTransformersCode(AgreesWithTransformers):
    pass


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_native_family_forced_onto_transformers_code(tmp_path, variant):
    folder = write_checkpoint(tmp_path, **VARIANTS[variant])
    engine = boot(folder, model_impl="transformers", max_model_len=256)
    tokens = prompt(70)
    assert_matches(folder, tokens, *engine.step([chunk(tokens, range(5))]))


@pytest.mark.filterwarnings("ignore:Initializing zero-element tensors")
def test_a_shared_expert_of_width_0(tmp_path):
    folder = save_family(tmp_path, "glm4_moe", n_shared_experts=0)
    tokens = prompt(20)
    assert_matches(folder, tokens, *boot(folder).step([chunk(tokens, range(2))]))


def test_bfloat16_is_near(folder):
    tokens = prompt(40)
    results = boot(folder, dtype="bfloat16").step([chunk(tokens, range(3))])
    assert (logprobs(*results) - reference(folder, tokens)).abs().median() < 0.05


@pytest.mark.parametrize("family", ["gemma2", "gpt_oss"])
def test_a_prefill_whose_scores_are_computed_in_slices(tmp_path, family):
    folder = save_family(tmp_path, family, max_position_embeddings=2048)
    tokens = prompt(1100)
    results = boot(folder, max_model_len=2048).step([chunk(tokens, range(69))])
    assert_matches(folder, tokens, *results)


@pytest.mark.parametrize("staging", ["host", "device"])
def test_the_modules_follow_a_commit_and_a_sleep(tmp_path, staging):
    old, new = (save_family(tmp_path / str(seed), "gpt_oss", seed) for seed in range(2))
    engine = boot(old, staging=staging)
    tokens = prompt(20)
    staged = stage_files(engine, new)
    assert_matches(old, tokens, *engine.step([chunk(tokens, [0, 1])]))
    staged.commit()
    assert_matches(new, tokens, *engine.step([chunk(tokens, [0, 1])]))

    engine.release_pool()
    engine.release_weights(keep_on_host=False)
    engine.restore_weights()
    stage_files(engine, old).commit()
    engine.restore_pool()
    assert_matches(old, tokens, *engine.step([chunk(tokens, [0, 1])]))


@pytest.mark.parametrize("staging", ["host", "device"])
def test_what_transformers_keeps_in_float32_stays_so(tmp_path, staging):
    engine = boot(save_family(tmp_path, "glm4_moe"), dtype="bfloat16", staging=staging)
    dtypes = {name: engine.export(name).dtype for name in engine.exported}
    in_float32 = {name for name, dtype in dtypes.items() if dtype == "float32"}
    router = "model.layers.1.mlp.gate."
    assert in_float32 == {router + "weight", router + "e_score_correction_bias"}


def test_a_sequence_with_nans_spoils_no_other_on_shared_experts(tmp_path):
    folder = save_family(tmp_path, "qwen3_moe")
    engine = boot(folder)
    poison = torch.full([engine.needs.block_bytes // 4], torch.nan)
    engine.write_blocks([0], bytearray(poison.numpy()))
    tokens = prompt(20)
    spoiled, sound = engine.step([chunk(prompt(18), [0, 1], 16), chunk(tokens, [2, 3])])
    assert spoiled.error
    assert_matches(folder, tokens, sound)
