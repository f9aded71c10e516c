"""An adapter is read exactly, or refused with the cause. The engine's tests compare with PEFT."""

import json
import os

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from engine_worker.checkpoints import lora_config, lora_folder
from engine_worker.checkpoints.config import read_config
from engine_worker.checkpoints.lora import parse_lora
from engine_worker.checkpoints.lora_folder import read_lora
from engine_worker.checkpoints.spec import CheckpointSpec
from engine_worker.checkpoints.tensor import NotFoundError, WeightsError
from loadtest.harness.adapters import adapter_files, adapter_tensors, write_adapter
from loadtest.harness.checkpoints import VOCAB_SIZE, write_config_and_tokenizer

MODULE = "model.layers.0.self_attn.q_proj"
A, B = (f"base_model.model.{MODULE}.lora_{half}.weight" for half in "AB")
MAX_RANK = 8


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    write_config_and_tokenizer(folder)
    return folder


@pytest.fixture(scope="module")
def spec(model):
    config = read_config(model)
    return CheckpointSpec(config.tensor_shapes(), config, text=None)


@pytest.fixture(scope="module")
def parse(model, spec):
    return lambda **options: parse_lora(adapter_files(model, **options), spec, MAX_RANK)


def test_every_field_that_peft_writes_by_default_is_taken(model, spec, tmp_path):
    from peft import LoraConfig

    write_adapter(tmp_path, model)
    LoraConfig(r=4, lora_alpha=6, lora_dropout=0.1, task_type="CAUSAL_LM").save_pretrained(tmp_path)
    assert read_lora(str(tmp_path), spec, MAX_RANK).pairs[MODULE].scale == 1.5


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("peft_type", "IA3"),
        ("use_dora", True),
        ("bias", "all"),
        ("lora_bias", True),
        ("modules_to_save", ["lm_head"]),
        ("target_parameters", ["mlp.experts.down_proj"]),
        ("trainable_token_indices", [0]),
        ("layer_replication", [[0, 2]]),
        ("alora_invocation_tokens", [5]),
        ("kasa_config", {"beta": 0.1}),
        *[("init_lora_weights", way) for way in ("pissa_niter_4", "olora", "lora_ga", "astra")],
        ("a_field_of_next_year", 3),
        *[("r", rank) for rank in (0, 4.5, "4", None, True)],
        *[("lora_alpha", alpha) for alpha in ("8", None, float("nan"), 1e300)],
        ("use_rslora", "false"),
        ("rank_pattern", ["q_proj"]),
        ("rank_pattern", {"q_proj": 0}),
        ("rank_pattern", {"q_proj": 2}),  # which the tensors don't have
        ("alpha_pattern", {"q_proj(": 1}),
    ],
)
def test_a_field_that_is_not_served_is_named(parse, field, value):
    with pytest.raises(WeightsError, match=rf"\b{field}\b"):
        parse(**{field: value})


def test_a_pattern_that_would_never_end_is_stopped(parse, monkeypatch):
    monkeypatch.setattr(lora_config, "_MATCHING_SECONDS", 1)
    with pytest.raises(WeightsError, match="alpha_pattern: matching takes more than 1 s"):
        parse(alpha_pattern={"((.*)*)*!": 1})


def pair_of(module, inputs=64, outputs=64):
    return {
        f"base_model.model.{module}.lora_A.weight": np.ones((4, inputs), np.float32),
        f"base_model.model.{module}.lora_B.weight": np.ones((outputs, 4), np.float32),
    }


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({B: None}, f"{MODULE} has half a pair: its lora_B.weight is missing"),
        ({A: np.full((4, 64), np.nan, np.float16)}, "lora_A.weight holds NaN"),
        ({A: np.full((4, 64), 1e300)}, "lora_A.weight holds NaN or infinity"),
        ({A: np.ones((4, 64), np.int32)}, "has type I32"),
        ({A: np.ones((4, 64, 1), np.float32)}, "expected a matrix"),
        ({A: np.ones((4, 65), np.float32)}, r"has shape \[64, 65\], but the model's has \[64, 64"),
        (pair_of("model.layers.9.self_attn.q_proj"), "layers.9.self_attn.q_proj matches no"),
        (pair_of("model.norm"), "model.norm has shape"),
        (pair_of("lm_head", outputs=VOCAB_SIZE), "lm_head is the model's embedding or head"),
        (pair_of(MODULE.replace("model.", "model.language_model.")), "is there twice"),
        ({f"{MODULE}.lora_magnitude_vector": np.ones(64)}, "lora_magnitude_vector is neither"),
        ({f"{MODULE}.lora_A.default.weight": np.ones((4, 64))}, "save with save_pretrained"),
    ],
)
def test_a_tensor_that_is_wrong_is_named(model, parse, changes, words):
    tensors = adapter_tensors(model) | changes
    with pytest.raises(WeightsError, match=words):
        parse(tensors={name: each for name, each in tensors.items() if each is not None})


def test_an_adapter_that_would_do_nothing_is_refused(parse):
    with pytest.raises(WeightsError, match="holds no tensor"):
        parse(tensors={})
    with pytest.raises(WeightsError, match="only modules that are never run"):
        parse(tensors=pair_of("v_head.summary"))


def test_a_clone_without_its_large_files_is_named_as_one(model, spec):
    pointer = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n"
    with pytest.raises(WeightsError, match="Git LFS pointer"):
        parse_lora(adapter_files(model)._replace(tensors=pointer), spec, MAX_RANK)


def test_the_highest_rank_is_taken_and_no_higher(parse):
    assert parse(rank=MAX_RANK).rank == MAX_RANK
    with pytest.raises(WeightsError, match="has rank 9, above --max-lora-rank 8"):
        parse(rank=MAX_RANK + 1)


def test_a_vision_tower_may_be_a_target_only_while_that_changes_nothing(model, spec):
    tower = {"visual.qkv.weight": (64, 64)}
    seeing = CheckpointSpec(spec.shapes | tower, spec.config, None, vision=frozenset(tower))
    tensors = pair_of(MODULE) | pair_of("visual.qkv")
    with pytest.raises(WeightsError, match=r"visual\.qkv is in the vision tower"):
        parse_lora(adapter_files(model, tensors=tensors), seeing, MAX_RANK)
    tensors["base_model.model.visual.qkv.lora_B.weight"][:] = 0
    assert list(parse_lora(adapter_files(model, tensors=tensors), seeing, MAX_RANK).pairs) == [
        MODULE
    ]


@pytest.mark.parametrize("wrapper", ["model.language_model.", "language_model.model.", ""])
def test_names_may_have_a_wrapper_that_the_model_lacks(parse, wrapper):
    assert list(parse(tensors=pair_of(MODULE.replace("model.", wrapper))).pairs) == [MODULE]


def test_names_may_be_those_of_a_compiled_or_checkpointed_model(parse):
    pair = pair_of(MODULE.replace("self_attn", "_checkpoint_wrapped_module.self_attn"))
    wrapped = {f"_orig_mod.{name}": each for name, each in pair.items()}
    assert parse(tensors=wrapped).fingerprint == parse(tensors=pair_of(MODULE)).fingerprint


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16])
def test_the_fingerprint_follows_the_maths_and_not_the_files(model, spec, parse, dtype):
    exact = {name: np.round(each * 64) / 64 for name, each in adapter_tensors(model).items()}
    narrow = {name: torch.from_numpy(each).to(dtype) for name, each in exact.items()}
    files = adapter_files(model, lora_dropout=0.1)._replace(tensors=safetensors.torch.save(narrow))
    fingerprint = parse_lora(files, spec, MAX_RANK).fingerprint
    assert parse(tensors=exact).fingerprint == fingerprint
    assert parse(tensors=exact, lora_alpha=9).fingerprint != fingerprint
    assert parse(tensors=exact | {B: -exact[B]}).fingerprint != fingerprint


@settings(derandomize=True, deadline=None, max_examples=300)
@given(
    st.integers(0, 260), st.binary(max_size=2) | st.sampled_from([b"9", b"-", b"["]), st.booleans()
)
def test_a_damaged_file_is_refused_unless_the_library_reads_it_too(model, spec, at, junk, is_cut):
    files = adapter_files(model, tensors=pair_of(MODULE))
    damaged = files.tensors[:at] + junk + (b"" if is_cut else files.tensors[at + len(junk) :])
    try:
        pair = parse_lora(files._replace(tensors=memoryview(damaged)), spec, MAX_RANK).pairs[MODULE]
    except WeightsError:
        return
    assert np.array_equal(pair.a, safetensors.torch.load(damaged)[A])


def test_no_adapter_at_a_path_is_told_from_a_bad_one(model, spec, tmp_path):
    for missing in (tmp_path / "nothing", tmp_path, model / "config.json"):
        with pytest.raises(NotFoundError):
            read_lora(str(missing), spec, MAX_RANK)

    tensors = write_adapter(tmp_path, model) / "adapter_model.safetensors"
    tensors.rename(tensors.with_suffix(".bin"))
    with pytest.raises(WeightsError, match="pickled adapters are never loaded") as caught:
        read_lora(str(tmp_path), spec, MAX_RANK)
    assert not isinstance(caught.value, NotFoundError)


def test_a_config_as_an_editor_saves_it(model, spec, parse, tmp_path):
    config = write_adapter(tmp_path, model) / "adapter_config.json"
    text = json.dumps(json.loads(config.read_text()), indent=2)
    config.write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert read_lora(str(tmp_path), spec, MAX_RANK).fingerprint == parse().fingerprint


def test_a_file_too_large_for_any_adapter_is_not_read(model, spec, tmp_path):
    os.truncate(write_adapter(tmp_path, model) / "adapter_model.safetensors", 1 << 36)
    with pytest.raises(WeightsError, match="that this model and --max-lora-rank allow"):
        read_lora(str(tmp_path), spec, MAX_RANK)


def test_a_folder_that_is_saved_over_between_its_two_files(model, spec, tmp_path, monkeypatch):
    write_adapter(tmp_path, model)

    def save_again(config):
        write_adapter(tmp_path, model, seed=1, lora_alpha=100)

    monkeypatch.setattr(lora_folder, "parse_lora_config", save_again)
    with pytest.raises(WeightsError, match="changed while"):
        read_lora(str(tmp_path), spec, MAX_RANK)


def test_nothing_outside_the_weights_root_is_read(model, spec, tmp_path):
    root = tmp_path / "root"
    inside, outside = write_adapter(root / "in", model), write_adapter(tmp_path / "out", model)
    assert read_lora("in", spec, MAX_RANK, root).rank == 4
    (inside / "adapter_config.json").unlink()
    (inside / "adapter_config.json").symlink_to(outside / "adapter_config.json")
    for source in ("in", "../out", str(outside)):
        with pytest.raises(WeightsError, match="outside --weights-root"):
            read_lora(source, spec, MAX_RANK, root)
