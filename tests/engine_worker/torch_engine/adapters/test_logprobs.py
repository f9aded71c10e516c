"""Adapters and the base model in one batch, against PEFT's own logprobs."""

import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from engine_worker.checkpoints.lora_folder import read_lora
from engine_worker.checkpoints.tensor import WeightsError
from engine_worker.scheduling.step import Adapter
from loadtest.harness.checkpoints import write_checkpoint
from tests.engine_worker.torch_engine.adapters.training import Serving, Trained
from tests.engine_worker.torch_engine.driving import VARIANTS, chunk, logprobs, prompt
from tests.engine_worker.torch_engine.seeing import TWO_IMAGES, Served
from tests.support import vision
from tests.support.families import save_family
from tests.support.vision import save_vision_family

EITHER_WAY = pytest.mark.parametrize("in_slots", [False, True], ids=["one by one", "in slots"])
# The first pattern that matches wins, and it must match from a dot or the start to the end.
PATTERNS = {
    "rank_pattern": {r"layers\.0\..*q_proj": 2, "q_proj": 19, "proj": 1, "^mlp.up_proj": 1},
    "alpha_pattern": {"(k|gate)_proj": 20, "^model.layers.1.mlp.down_proj": -3.5},
}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("base"), **VARIANTS["llama-tied-biased"])


@pytest.fixture(scope="module")
def mixed(base, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    usual = Trained(base, folder / "usual")
    patterned = Trained(base, folder / "patterned", 1, use_rslora=True, **PATTERNS)
    few = Trained(base, folder / "few", 2, target_modules=["v_proj"], layers_to_transform=[1])
    return [usual, None, patterned, few, usual, None, patterned]


@EITHER_WAY
@pytest.mark.parametrize("code", ["native", "transformers"])
def test_a_mixed_batch_has_pefts_logprobs(base, mixed, code, in_slots):
    Serving(base, model_impl=code, in_slots=in_slots).assert_matches(mixed)


def test_projections_that_share_a_panel_of_the_compiled_step(tmp_path):
    sizes = VARIANTS["llama-odd-heads"] | {"intermediate_size": 50}
    base = write_checkpoint(tmp_path / "base", **sizes)
    whole = Trained(base, tmp_path / "whole", **PATTERNS)
    part = Trained(base, tmp_path / "part", 1, r=33, target_modules=["k_proj", "up_proj"])
    Serving(base).assert_matches([whole, part, None, whole])


@EITHER_WAY
def test_bfloat16_is_near(base, mixed, in_slots):
    Serving(base, dtype="bfloat16", in_slots=in_slots).assert_matches(mixed, tolerance=0.3)


@pytest.mark.parametrize("way", ["gaussian", "orthogonal", "mica", "nora"])
def test_the_ways_to_initialise_that_are_served_leave_the_base_as_it_is(base, tmp_path, way):
    Serving(base).assert_matches([Trained(base, tmp_path, init_lora_weights=way)])


@pytest.mark.parametrize(
    ("family", "fields"),
    [
        ("gpt2", {"fan_in_fan_out": True}),
        ("qwen3_5", {}),  # recurrent layers, and a wrapper with a vision tower
        ("mamba", {"target_modules": ["in_proj", "x_proj"]}),  # steps through a prompt's rows
        ("glm4_moe_lite", {"target_modules": ["q_a_proj", "kv_a_proj_with_mqa", "o_proj"]}),
    ],
)
def test_other_families(tmp_path, family, fields):
    base = save_family(tmp_path / "base", family)
    first, second = (Trained(base, tmp_path / str(seed), seed, **fields) for seed in range(2))
    for in_slots in (False, True):
        Serving(base, in_slots=in_slots).assert_matches([first, None, second, first])


def test_an_images_rows_are_adapted_as_the_texts_are(tmp_path, monkeypatch):
    base = save_vision_family(tmp_path / "base", "qwen3_vl")
    trained = Trained(base, tmp_path / "adapter")
    served = Served(base, "qwen3_vl", enable_lora=True)
    lora = read_lora(str(trained.folder), served.loaded.spec, max_rank=4)
    adapter = Adapter("name", 1, "version", served.engine.load_adapter(lora))
    step = served.engine.step
    monkeypatch.setattr(
        served.engine, "step", lambda chunks: step([replace(it, adapter=adapter) for it in chunks])
    )
    monkeypatch.setattr(vision, "load_with_transformers", lambda _: trained.model)
    served.check(served.submit(TWO_IMAGES), TWO_IMAGES)


@pytest.mark.parametrize("prefix", ["model.", "language_model.model."])
def test_names_from_the_text_model_alone_or_an_older_wrapper(tmp_path, prefix):
    base = save_family(tmp_path / "base", "gemma3")
    trained = Trained(base, tmp_path / "wrapped", target_modules=["up_proj"])
    renamed = shutil.copytree(trained.folder, tmp_path / "renamed") / "adapter_model.safetensors"
    tensors = load_file(trained.folder / renamed.name)
    assert all(".model.language_model.layers." in name for name in tensors)
    tensors = {name.replace("model.language_model.", prefix): tensors[name] for name in tensors}
    save_file(tensors, renamed)
    serving = Serving(base)
    serving.assert_matches([trained], [serving.load(renamed.parent)])


@pytest.mark.parametrize(
    ("family", "target", "words"),
    [
        ("glm4_moe_lite", "kv_b_proj", "kv_b_proj can't be adapted"),
        ("mamba", "dt_proj", "dt_proj can't be adapted"),
        ("zamba", "q_proj", "q_proj shares its matrix"),
    ],
)
def test_a_target_that_a_step_would_pass_over_is_refused(tmp_path, family, target, words):
    base = save_family(tmp_path / "base", family)
    trained = Trained(base, tmp_path / "adapter", target_modules=[target])
    with pytest.raises(WeightsError, match=words):
        Serving(base).load(trained.folder)


def test_the_compiled_step_gives_an_adapters_rows_the_same_bits_in_any_batch(base, mixed):
    """The prompts are longer than a product's block of rows."""
    serving = Serving(base, deterministic=True)
    chunks = []
    for place, trained in enumerate(mixed[:4]):
        adapter = trained and serving.load(trained.folder)
        whole = chunk(prompt(90, place), range(6 * place, 6 * place + 6))
        chunks.append(replace(whole, adapter=adapter))
    together = serving.engine.step(chunks)
    for trained, whole, result in zip(mixed, chunks, together, strict=False):
        (decoded,) = serving.engine.step([replace(whole, start=89)])
        assert decoded.score == result.score
        assert serving.engine.step([whole]) == [result]
        if trained:
            expected = trained.logprobs(whole.tokens)
            torch.testing.assert_close(logprobs(result), expected, atol=1e-4, rtol=0)
