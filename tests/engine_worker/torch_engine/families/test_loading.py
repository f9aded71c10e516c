"""Which code runs a checkpoint, and the one line for a checkpoint that none can."""

import json
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.models.granite import modeling_granite

from engine_worker.checkpoints.json_files import ConfigError
from engine_worker.checkpoints.tensor import WeightsError
from engine_worker.engines.interface import StartupError
from engine_worker.torch_engine.host_memory import host_memory
from loadtest.harness.checkpoints import write_checkpoint
from tests.engine_worker.checkpoints.folders import (
    assert_computes_as_transformers,
    edit_json,
    load,
    with_config,
)
from tests.engine_worker.torch_engine.agreement import assert_matches
from tests.engine_worker.torch_engine.driving import chunk, prompt
from tests.support.families import SIZES, save_family

LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 10000.0,
    "short_factor": [1.5] * 8,
    "long_factor": [4.0] * 8,
}


@pytest.fixture(scope="module")
def granite(tmp_path_factory):
    return save_family(tmp_path_factory.mktemp("granite"), "granite")


def refusal(folder, **settings):
    with pytest.raises((ConfigError, StartupError)) as caught:
        load(folder, **settings)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def test_a_native_model_imports_none_of_transformers_model_code(tiny):
    program = (
        "import sys, engine_worker.main; from engine_worker.backends.stepped.loading import *;"
        f"load_engine({str(tiny)!r}, WorkerSettings(max_model_len=64), None);"
        "print('transformers.modeling_utils' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False\n"


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3"])
def test_both_implementations_are_one_model_and_exchange_blocks(tmp_path, family):
    folder = write_checkpoint(tmp_path, family)
    native, forced = (load(folder, model_impl=each) for each in ("native", "transformers"))
    assert (native.card, native.boot.fingerprint) == (forced.card, forced.boot.fingerprint)

    tokens = prompt(20)
    native.weight_holder.step([chunk(tokens, [0, 1])])
    forced.weight_holder.write_blocks([0], bytearray(native.weight_holder.read_blocks([0])))
    assert_matches(
        folder, tokens, *forced.weight_holder.step([chunk(tokens, [0, 1], 16)]), start=16
    )


@pytest.mark.parametrize(
    "change", [{"hidden_act": "gelu"}, {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}]
)
def test_auto_takes_transformers_for_a_variant_that_native_code_lacks(tiny, tmp_path, change):
    folder = with_config(tiny, tmp_path, **change)
    assert_computes_as_transformers(folder)
    assert "with --model-impl native" in refusal(folder, model_impl="native")


def test_the_digest_tells_configs_apart(granite, tmp_path):
    other = with_config(granite, tmp_path / "other", logits_scaling=3.0)
    same = with_config(granite, tmp_path / "same", use_cache=False, transformers_version="9")
    assert load(same).card.digest == load(granite).card.digest != load(other).card.digest


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"model_type": "qwen4_text"}, "indexed_attention"),
        ({"model_type": "glm_moe_dsa"}, "indexed_attention"),
        ({"model_type": "minimax"}, "not delta nets, Mamba or short convolutions"),
        ({"model_type": "qwen3_5", "quantization_config": {"quant_method": "fp8"}}, "quantised"),
        ({"model_type": "llama4_text"}, "chunked_attention"),
        ({"model_type": "llama4_text", "attention_chunk_size": None}, "its place in the batch"),
        ({"model_type": "bloom"}, "can't replace the attention"),
        ({"model_type": "gpt_oss", "quantization_config": {"quant_method": "mxfp4"}}, "quantised"),
        ({"model_type": "llama", "quantization_config": {"quant_method": "awq"}}, "quantised"),
        ({"model_type": "mixtral", "num_local_experts": 4096}, "too large for one device"),
        ({"model_type": "llama", **SIZES, "vocab_size": 2**36}, "too large for one device"),
        ({"model_type": "home_made", "auto_map": {"AutoConfig": "a.B"}}, "own code is never run"),
    ],
)
def test_the_config_alone_is_refused_with_its_cause_and_the_sidecar(tmp_path, config, cause):
    (tmp_path / "config.json").write_text(json.dumps(config))
    message = refusal(tmp_path)
    assert cause in message
    assert "vLLM sidecar" in message


def test_weights_that_would_fit_only_in_16_bits_are_too_large_for_float32(tmp_path):
    vocab_size = host_memory() // 3 // SIZES["hidden_size"]
    config = SIZES | {"model_type": "llama", "tie_word_embeddings": True, "vocab_size": vocab_size}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert "too large for one device" in refusal(tmp_path, dtype="float32")
    with pytest.raises(WeightsError, match=r"has no \.safetensors file"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"architectures": ["GraniteForSequenceClassification"]}, "is not supported"),
        ({"model_type": "vit"}, "generates no text here. To embed or classify"),
        ({"model_type": None}, "model_type"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"is_causal": False}, "causal"),
    ],
)
def test_a_wrong_config_is_named(granite, tmp_path, change, cause):
    assert cause in refusal(with_config(granite, tmp_path, **change))


def test_a_checkpoints_own_code_is_never_run(granite, tmp_path):
    folder = with_config(
        granite,
        tmp_path,
        auto_map={"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"},
        attn_implementation="someone/kernel",
        _attn_implementation="someone/kernel",
    )
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    tokens = prompt(20)
    assert_matches(granite, tokens, *load(folder).weight_holder.step([chunk(tokens, [0, 1])]))
    assert not (tmp_path / "ran").exists()


def test_a_trainers_switches_in_the_config_change_nothing(tmp_path):
    folder = save_family(tmp_path / "saved", "mixtral")
    switches = {"output_router_logits": True, "output_hidden_states": True, "return_dict": False}
    engine = load(
        with_config(folder, tmp_path / "a", attention_dropout=0.5, **switches)
    ).weight_holder
    tokens = prompt(20)
    assert_matches(folder, tokens, *engine.step([chunk(tokens, [0, 1])]))


def test_longrope_stops_where_it_would_depend_on_the_batch(tmp_path, caplog):
    folder = save_family(
        tmp_path,
        "phi3",
        partial_rotary_factor=1.0,
        rope_parameters=LONGROPE,
        original_max_position_embeddings=48,
    )
    assert "48 positions, past which longrope" in refusal(folder, max_model_len=49)
    loaded = load(folder, max_model_len=None)
    assert loaded.card.max_model_len == 48
    assert "the context is limited" in caplog.text
    short, long = prompt(5), prompt(48)
    results = loaded.weight_holder.step([chunk(short, [0]), chunk(long, [1, 2, 3])])
    assert_matches(folder, short, results[0])
    assert_matches(folder, long, results[1])


def test_an_unknown_argument_to_attention_is_refused(granite, monkeypatch):
    usual = modeling_granite.GraniteAttention.forward

    def forward(*arguments, **named):
        return usual(*arguments, **named, slopes=torch.ones(4))

    monkeypatch.setattr(modeling_granite.GraniteAttention, "forward", forward)
    assert "unknown argument 'slopes'" in refusal(granite)


def test_a_model_that_counts_positions_itself_fails_the_comparison(granite, monkeypatch):
    usual = modeling_granite.GraniteRotaryEmbedding.forward

    def forward(self, hidden, position_ids):
        return usual(self, hidden, torch.arange(hidden.shape[1])[None])

    monkeypatch.setattr(modeling_granite.GraniteRotaryEmbedding, "forward", forward)
    assert "probabilities differ from transformers'" in refusal(granite)


@pytest.mark.parametrize(
    ("family", "head"), [("gemma3", "language_model.lm_head.weight"), ("gpt2", "lm_head.weight")]
)
def test_a_head_that_differs_from_a_tied_embedding_is_used(tmp_path, family, head):
    folder = save_family(tmp_path, family)
    tensors = load_file(folder / "model.safetensors")
    tensors[head] = torch.randn(SIZES["vocab_size"], SIZES["hidden_size"]) / 8
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    assert_computes_as_transformers(folder)


def test_a_multimodal_checkpoint_holds_only_its_text_and_finds_its_end_token(tmp_path):
    folder = save_family(tmp_path, "gemma3")
    (folder / "generation_config.json").unlink()
    config = json.loads((folder / "config.json").read_text())
    text_config = config["text_config"] | {"eos_token_id": 7}
    edit_json(folder / "config.json", without=["eos_token_id"], text_config=text_config)
    loaded = load(folder)
    assert all(name.startswith("model.language_model.") for name in loaded.weight_holder.exported)
    assert 7 in loaded.card.eos_token_ids
