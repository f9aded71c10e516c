"""Experts fused and apart, and multimodal names, on their way through an update's checks."""

import pytest
import torch
from safetensors.torch import save_file

from engine_worker.checkpoints.files import open_checkpoint
from engine_worker.checkpoints.tensor import WeightsError
from engine_worker.updates.checker import UpdateChecker
from engine_worker.updates.copying import stage_in_order
from engine_worker.updates.writers import Writers
from tests.engine_worker.checkpoints.folders import load, step_alone, with_config
from tests.engine_worker.torch_engine.agreement import assert_matches
from tests.engine_worker.torch_engine.driving import prompt, raw, tensors_of
from tests.support.families import DELTA_NET, FAMILIES, load_with_transformers, save_family

APART = "model.layers.0.block_sparse_moe.experts.2.w3.weight"
FUSED = "model.layers.0.mlp.experts.gate_up_proj"


def update(loaded, tensors, partial=False):
    checker = UpdateChecker(loaded.weight_holder, loaded.spec, Writers())
    stage_in_order(checker, [raw(name, tensor.detach()).incoming() for name, tensor in tensors])
    checker.seal(partial=partial)
    checker.staged.prepare()
    checker.staged.commit()


def assert_computes_as(loaded, folder):
    tokens = prompt(20)
    assert_matches(folder, tokens, *step_alone(loaded, tokens))


@pytest.mark.parametrize("family", FAMILIES)
def test_tensors_go_by_their_held_names_and_by_their_saved_ones(tmp_path, family):
    old, new = (save_family(tmp_path / str(seed), family, seed) for seed in range(2))
    loaded = load(old)
    update(loaded, load_with_transformers(new).state_dict().items())
    assert_computes_as(loaded, new)
    update(loaded, tensors_of(old).items())
    assert_computes_as(loaded, old)


def test_a_trainer_may_hold_only_the_text_of_a_multimodal_model(tmp_path):
    old, new = (save_family(tmp_path / str(seed), "gemma3", seed) for seed in range(2))
    loaded = load(old)
    text = load_with_transformers(new).model.language_model
    update(loaded, text.named_parameters(prefix="model"))
    assert_computes_as(loaded, new)


@pytest.fixture(scope="module")
def mixtral(tmp_path_factory):
    return save_family(tmp_path_factory.mktemp("mixtral"), "mixtral")


@pytest.mark.parametrize("partial", [False, True])
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (
            lambda t: [each for each in t if each[0] != APART],
            f"only some of the experts of {FUSED}",
        ),
        (lambda t: [*t, (APART, torch.zeros(96, 64))], "given twice"),
        (lambda t: [*t, (APART.replace("w3", "up_proj"), torch.zeros(96, 64))], "given twice"),
        (lambda t: [*t, (FUSED, torch.zeros(4, 192, 64))], "given twice"),
        (lambda t: [(FUSED, torch.zeros(4, 192, 64)), *t], "given twice"),
        (lambda t: [(APART.replace(".2.", ".4."), torch.zeros(96, 64))], "has no tensor"),
        (lambda t: [(APART, torch.zeros(64, 96))], r"has shape \[64, 96\]"),
        (lambda t: (dict(t) | {APART: torch.zeros(96, 64).half()}).items(), "is float16"),
        (lambda t: (dict(t) | {APART: torch.full((96, 64), torch.nan)}).items(), "NaN"),
    ],
)
def test_wrong_experts_are_named_and_change_nothing(mixtral, change, cause, partial):
    loaded = load(mixtral)
    doubled = [(name, tensor * 2) for name, tensor in tensors_of(mixtral).items()]
    with pytest.raises(WeightsError, match=cause):
        update(loaded, change(doubled), partial)
    assert_computes_as(loaded, mixtral)


def test_files_of_another_model_are_refused(mixtral, tmp_path):
    other = with_config(mixtral, tmp_path, num_experts_per_tok=1)
    with (
        pytest.raises(WeightsError, match="num_experts_per_tok 1"),
        open_checkpoint(str(other), load(mixtral).spec, None, committed=False),
    ):
        pass


def save_with(folder, tensors):
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


@pytest.mark.parametrize(
    ("family", "layer"),
    [
        ("qwen3_5_moe", "mtp.layers.0.mlp"),
        ("qwen3_5_text", "mtp.layers.0.mlp"),
        ("nemotron_h", "mtp.layers.1.mixer"),
    ],
)
def test_layers_that_draft_tokens_are_skipped(tmp_path, family, layer):
    folder = save_family(tmp_path, family)
    drafting = {
        f"{layer}.experts.0.up_proj.weight": torch.ones(4, 4),
        "mtp.norm.weight": torch.ones(4),
    }
    tensors = tensors_of(folder) | drafting
    save_with(folder, tensors)
    loaded = load(folder)
    update(loaded, tensors.items())
    assert_computes_as(loaded, folder)


def test_a_projection_that_is_saved_fused_is_split(tmp_path):
    folder = save_family(tmp_path, "lara_mini", **DELTA_NET, head_dim=32)
    assert "model.layers.0.linear_attn.in_proj.weight" in tensors_of(folder)
    assert_computes_as(load(folder), folder)


CONVOLUTION = "model.layers.0.linear_attn.{}conv1d.weight"


@pytest.fixture(scope="module")
def olmo(tmp_path_factory):
    return save_family(tmp_path_factory.mktemp("olmo"), "olmo_hybrid")


def with_convolutions(folder, channels):
    """Its tensors, with the first layer's 160 channels dealt to queries, keys and values."""
    tensors = tensors_of(folder)
    names = [CONVOLUTION.format(part) for part in ("q_", "k_", "v_")]
    rows = torch.cat([tensors.pop(name) for name in names]).repeat(2, 1, 1)
    pieces = rows[: sum(channels)].split(channels)
    return tensors | {name: piece.clone() for name, piece in zip(names, pieces, strict=False)}


def test_convolutions_of_unequal_sizes_are_joined(olmo, tmp_path):
    tensors = with_convolutions(olmo, [32, 32, 96])
    save_with(with_config(olmo, tmp_path), tensors)
    loaded = load(tmp_path)
    assert_computes_as(loaded, olmo)
    update(loaded, reversed(tensors.items()))
    assert_computes_as(loaded, olmo)


@pytest.mark.parametrize(
    ("channels", "cause"),
    [
        ([32, 32], "only some of the pieces of"),
        ([32, 32, 95], "don't make up"),
        ([16, 48, 96], "don't make up"),
        ([32, 96, 32], "is no piece of"),
        ([32, 32, 161], "is no piece of"),
    ],
)
def test_convolutions_that_do_not_fit_are_named(olmo, tmp_path, channels, cause):
    loaded = load(olmo)
    tensors = with_convolutions(olmo, channels)
    with pytest.raises(WeightsError, match=cause):
        update(loaded, tensors.items())
    save_with(with_config(olmo, tmp_path), tensors)
    with pytest.raises(WeightsError, match=cause):
        load(tmp_path)
