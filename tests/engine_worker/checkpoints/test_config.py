"""A config that transformers loads is loaded, and means the same."""

import math

import pytest

from engine_worker.checkpoints.config import ConfigError, read_config, read_raw_config
from engine_worker.checkpoints.files import tensor_files
from engine_worker.checkpoints.tokenizer import read_text_settings
from engine_worker.engines.interface import StartupError
from loadtest.harness.checkpoints import write_checkpoint
from tests.engine_worker.checkpoints.folders import (
    assert_computes_as_transformers,
    edit_json,
    load,
    saved_again,
    sidecar_spec,
    with_config,
)
from tests.engine_worker.torch_engine.driving import LLAMA3, YARN

INFINITIES = [math.inf, {"__float__": "Infinity"}]
ALTERNATING = {"sliding_window": 7, "layer_types": ["full_attention", "sliding_attention"]}
MINISTRAL = {"model_type": "ministral", "architectures": ["MinistralForCausalLM"]}
SPELLINGS = {
    "fsdp": {"architectures": ["FSDPLlamaForCausalLM"]},
    "fsdp-qwen": {"family": "qwen2", "architectures": ["FSDPQwen2ForCausalLM"]},
    "first-llama": {"architectures": ["LLaMAForCausalLM"], "hidden_act": "swish"},
    "mistral-layer-types": {"family": "mistral", **ALTERNATING},
    "mistral-null-layer-types": {"family": "mistral", "sliding_window": 7, "layer_types": None},
    "ministral": {"family": "mistral", **MINISTRAL, **ALTERNATING},
    "yarn-without-length": {"rope_scaling": {"type": "yarn", "factor": 2}},
    "outer-trained-length": {"rope_scaling": LLAMA3, "original_max_position_embeddings": 16},
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_each_spelling_computes_as_in_transformers_and_matches_its_saved_copy(tmp_path, name):
    folder = write_checkpoint(tmp_path / "model", **SPELLINGS[name])
    assert_computes_as_transformers(folder)
    sidecar_spec(folder).check_config(saved_again(folder, tmp_path / "saved"))


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3"])
def test_a_missing_length_is_transformers_default(tmp_path, family):
    from transformers import AutoConfig

    edit_json(write_checkpoint(tmp_path, family) / "config.json", ["max_position_embeddings"])
    expected = AutoConfig.from_pretrained(tmp_path).max_position_embeddings
    assert read_config(tmp_path).max_position_embeddings == expected


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"architectures": ["FSDPLlamaForSequenceClassification"]}, "not supported"),
        ({"rope_scaling": {"rope_type": "linear"}}, "needs a number for factor"),
        (MINISTRAL | {"layer_types": ["full_attention"]}, r"layers` \(2\).*layer_types` \(1\)"),
        ({"hidden_size": "wide"}, "config.json.*hidden_size.*wide"),
        ({"vocab_size": None}, "config.json lacks 'vocab_size'"),
        ({"per_layer_config": {"0": {"sliding_window": 3}}}, "per_layer_config"),
        ({"rope_scaling": 3}, "can't read config.json"),
    ],
)
def test_a_config_that_cannot_be_computed_is_refused(tiny, tmp_path, changes, words):
    with pytest.raises(ConfigError, match=words):
        read_config(with_config(tiny, tmp_path, **changes))


@pytest.mark.parametrize("infinity", INFINITIES)
def test_infinity_is_read_in_every_file(tiny, tmp_path, infinity):
    folder = with_config(tiny, tmp_path, time_step_limit=[0, infinity])
    edit_json(folder / "tokenizer_config.json", model_max_length=infinity)
    edit_json(folder / "special_tokens_map.json", model_max_length=infinity)
    edit_json(folder / "generation_config.json", max_new_tokens=infinity, temperature=0.5)
    shard = (folder / "model.safetensors").rename(folder / "model-00001-of-00001.safetensors")
    index = {"metadata": {"best_loss": infinity}, "weight_map": {"any": shard.name}}
    edit_json(folder / "model.safetensors.index.json", **index)

    assert tensor_files(folder) == [shard]
    assert read_text_settings(folder).sampling_defaults == {"temperature": 0.5}
    assert load(folder).card.digest == load(tiny).card.digest


def test_both_spellings_of_infinity_are_one_model_to_the_sidecar(tiny, tmp_path):
    bare, tagged = (
        with_config(tiny, tmp_path / str(number), model_type="other", limit=[0, infinity])
        for number, infinity in enumerate(INFINITIES)
    )
    sidecar_spec(bare).check_config(tagged)
    assert read_raw_config(bare)["limit"] == [0, {"__float__": "Infinity"}]


LLAMA_3_1 = LLAMA3 | {"factor": 8.0, "original_max_position_embeddings": 8192}


@pytest.mark.parametrize(
    ("scaling", "positions", "longest"),
    [
        (None, 4096, 4096),
        (LLAMA_3_1, 131072, 131072),
        ({"rope_type": "linear", "factor": 4.0}, 4096, 16384),
        (YARN, 64, 256),  # as Qwen's users write it, with the length before stretching
        (YARN, 80, 256),
        (YARN, 256, 256),
        ({"rope_type": "yarn", "factor": 2.0}, 64, 128),
        (YARN | {"factor": None}, 512, 512),
    ],
)
def test_the_context_ends_where_rope_does(tiny, tmp_path, scaling, positions, longest):
    folder = with_config(tiny, tmp_path, rope_scaling=scaling, max_position_embeddings=positions)
    settings = {"engine": "simulated", "kv_cache_memory": 1 << 28}
    assert load(folder, max_model_len=longest, **settings).card.max_model_len == longest
    with pytest.raises(StartupError, match=f"beyond the model's {longest} positions"):
        load(folder, max_model_len=longest + 1, **settings)


@pytest.mark.parametrize(
    "changes",
    [
        {"max_position_embeddings": 256.0},
        {"tie_word_embeddings": 1},
        {"hidden_size": 70, "num_attention_heads": 4, "head_dim": 16},
    ],
)
def test_a_config_that_only_transformers_4_takes_is_read(tiny, tmp_path, changes):
    config = read_config(with_config(tiny, tmp_path, pretraining_tp=1.0, **changes))
    assert {name: getattr(config, name) for name in changes} == changes
