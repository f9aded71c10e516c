"""Checkpoints as they are published: sharded, in bfloat16, and with older spellings."""

import pytest

from engine_worker.checkpoints.config import read_raw_config
from engine_worker.checkpoints.files import open_checkpoint
from engine_worker.checkpoints.tensor import WeightsError
from tests.engine_worker.checkpoints.folders import (
    assert_computes_as_transformers,
    load,
    saved_again,
    with_config,
)
from tests.support.published_configs import CONFIGS, GEMMA, save_published
from tidegate.trainer.configs import check_config


def names_in_update(loaded, folder):
    with open_checkpoint(str(folder), loaded.spec, None, committed=False) as tensors:
        return {tensor.name for tensor in tensors}


@pytest.mark.parametrize("name", CONFIGS)
def test_it_matches_transformers_and_takes_a_copy_that_was_saved_again(tmp_path, name):
    folder = tmp_path / "published"
    model = save_published(folder, name)
    model.save_pretrained(tmp_path / "saved")
    assert_computes_as_transformers(folder)
    # As a trainer does before it pushes the model.
    served = {"hf_config": read_raw_config(folder)}
    check_config(model.config, {"vllm_config": {"model_config": served}})
    loaded = load(folder)
    for update in (folder, tmp_path / "saved"):
        assert names_in_update(loaded, update) == set(loaded.spec.shapes)


@pytest.mark.parametrize("name", ["mistral-small-3.1", "ministral-3", "qwen2.5-vl"])
def test_a_multimodal_head_that_is_tied_only_by_its_config_can_be_updated(tmp_path, name):
    folder = tmp_path / "published"
    model = save_published(folder, name, own_head=True)
    model.save_pretrained(tmp_path / "saved")
    assert_computes_as_transformers(folder)
    loaded = load(folder)
    for update in (folder, tmp_path / "saved"):
        assert "lm_head.weight" in names_in_update(loaded, update)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"text_config": GEMMA | {"sliding_window_pattern": 1}}, "text_config.layer_types"),
        ({"text_config": GEMMA | {"rope_local_base_freq": 5}}, "sliding_attention"),
        ({"text_config": GEMMA | {"rope_scaling": None}}, "rope_parameters"),
        ({"text_config": GEMMA | {"hidden_size": "wide"}}, "can't read .*hidden_size"),
        ({"model_type": "home_made"}, "can't read .*home_made"),
    ],
)
def test_an_update_whose_config_means_something_else_is_refused(tmp_path, change, cause):
    folder = tmp_path / "published"
    save_published(folder, "gemma-3-4b")
    with pytest.raises(WeightsError, match=cause) as caught:
        names_in_update(load(folder), with_config(folder, tmp_path / "other", **change))
    assert "\n" not in str(caught.value)


def test_a_trainer_may_save_only_the_text_of_a_multimodal_model(tmp_path):
    folder, text = tmp_path / "published", tmp_path / "text"
    save_published(folder, "qwen3.5")
    saved_again(folder, text)
    assert read_raw_config(text)["model_type"] == "qwen3_5_text"
    loaded = load(folder)
    assert names_in_update(loaded, text) == {
        name for name in loaded.spec.shapes if "language_model" in name
    }
    with pytest.raises(WeightsError, match=r"rms_norm_eps 0\.5"):
        names_in_update(loaded, with_config(text, tmp_path / "other", rms_norm_eps=0.5))
