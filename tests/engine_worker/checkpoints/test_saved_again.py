"""A model's own copy, saved again by transformers, is the same model. Another one is not."""

import copy
import json
from dataclasses import replace

import pytest

from engine_worker.checkpoints.config import read_raw_config
from engine_worker.checkpoints.files import in_layout, open_checkpoint
from engine_worker.checkpoints.spec import CheckpointSpec
from engine_worker.checkpoints.tensor import WeightsError
from loadtest.harness.checkpoints import write_checkpoint
from tests.engine_worker.checkpoints.folders import (
    contents,
    load,
    saved_again,
    sidecar_spec,
    stored_in,
    with_config,
)
from tests.engine_worker.torch_engine.driving import VARIANTS, YARN
from tests.support.families import save_family

VERSION_4 = {"rope_theta": 500000.0, "rope_scaling": None, "torch_dtype": "bfloat16"}
UNUSED_WINDOW = {"sliding_window": 32768, "use_sliding_window": False}
GEMMA_3 = {
    "rope_theta": 2e6,
    "rope_local_base_freq": 2e4,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    "sliding_window_pattern": 4,
}
OLDER_CONFIGS = {
    "qwen3_moe": VERSION_4 | UNUSED_WINDOW | {"num_experts": 4, "temperature": 0.7, "top_k": 20},
    "qwen2_moe": VERSION_4 | UNUSED_WINDOW,
    "qwen3_next": VERSION_4 | {"partial_rotary_factor": 0.5, "full_attention_interval": 2},
    "mixtral": VERSION_4 | {"head_dim": None, "sliding_window": None},
    "olmoe": VERSION_4 | {"_attn_implementation_autoset": True},
    "olmo3": VERSION_4 | {"rope_scaling": YARN},
    "deepseek_v3": VERSION_4 | {"rope_scaling": {"type": "yarn", "factor": 40, "mscale": 1.0}},
    "glm4_moe": VERSION_4,
    "gpt_oss": {},
    "gpt_neox": {"rotary_emb_base": 20000, "rotary_pct": 0.5},
    "gpt2": {"n_layer": 2},
    "gemma2": VERSION_4,
    "gemma3_text": GEMMA_3,
    "gemma3": {"text_config": GEMMA_3, "vision_config": {"patch_size": 14}},
    "gemma4_text": {},
    "phi3": VERSION_4 | {"original_max_position_embeddings": 4096},
    "mamba2": {"time_step_limit": [0.0, float("inf")], "time_step_rank": "auto"},
}


def written(folder, config):
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def config_saved_again(config):
    from transformers import CONFIG_MAPPING

    loaded = CONFIG_MAPPING[config["model_type"]].from_dict(copy.deepcopy(config))
    return json.loads(loaded.to_json_string())


def check(live, update, folder):
    config = read_raw_config(written(folder / "live", live))
    spec = CheckpointSpec({}, config, text=None, on_vllm=True)
    spec.check_config(written(folder / "update", update))


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_parsed_config_matches_its_saved_copy(tmp_path, variant):
    folder = write_checkpoint(tmp_path / "model", **VARIANTS[variant])
    sidecar_spec(folder).check_config(saved_again(folder, tmp_path / "saved"))


@pytest.mark.parametrize("change", [{"factor": 8.0}, {"beta_fast": 16}, {"truncate": False}])
def test_a_parsed_config_with_other_rope_is_refused(tiny, tmp_path, change):
    spec = sidecar_spec(with_config(tiny, tmp_path / "live", rope_scaling=YARN))
    with pytest.raises(WeightsError, match="rope_scaling"):
        spec.check_config(with_config(tiny, tmp_path / "update", rope_scaling=YARN | change))


@pytest.mark.parametrize("family", OLDER_CONFIGS)
@pytest.mark.parametrize("order", [1, -1], ids=["update", "rollback"])
def test_any_config_matches_its_saved_copy(tmp_path, family, order):
    older = {"model_type": family, **OLDER_CONFIGS[family]}
    check(*[older, config_saved_again(older)][::order], tmp_path)


@pytest.mark.parametrize(
    ("family", "change", "name"),
    [
        ("qwen3_moe", {"num_experts": 8}, "num_experts"),
        ("qwen3_moe", {"norm_topk_prob": True}, "norm_topk_prob"),
        ("qwen3_moe", {"num_experts_per_tok": 2}, "num_experts_per_tok"),
        ("qwen3_moe", {"use_sliding_window": True}, "sliding_window"),
        ("qwen3_moe", {"rope_theta": 1e4}, "rope_theta"),
        ("qwen3_moe", {"rope_scaling": YARN}, "rope_parameters"),
        ("qwen3_moe", {"tie_word_embeddings": True}, "tie_word_embeddings"),
        ("qwen3_moe", {"is_causal": False}, "is_causal"),
        ("qwen3_moe", {"quantization_config": {"quant_method": "fp8"}}, "quant_method"),
        ("phi3", {"original_max_position_embeddings": 2048}, "original_max_position_embeddings"),
        ("glm4_moe", {"norm_topk_prob": False}, "norm_topk_prob"),
        ("glm4_moe", {"partial_rotary_factor": 1.0}, "partial_rotary_factor"),
        ("mixtral", {"sliding_window": 64}, "sliding_window"),
        ("gemma2", {"attn_logit_softcapping": None}, "attn_logit_softcapping"),
        ("gemma3_text", {"rope_local_base_freq": 1e4}, "sliding_attention"),
        ("gemma3", {"text_config": GEMMA_3 | {"rms_norm_eps": 0.1}}, "text_config.rms_norm_eps"),
    ],
)
@pytest.mark.parametrize("order", [1, -1], ids=["update", "rollback"])
def test_a_saved_config_that_really_differs_is_refused(tmp_path, family, change, name, order):
    older = {"model_type": family, **OLDER_CONFIGS[family]}
    with pytest.raises(WeightsError, match=name):
        check(*[older, config_saved_again(older | change)][::order], tmp_path)


ADDED_BY_TOOLS = {
    "unsloth": {"unsloth_version": "2025.3.19", "unsloth_fixed": True, "model_name": "org/base"},
    "llama-factory": {"keys_to_ignore_at_inference": ["past_key_values"], "use_cache": False},
    "notes": {"training_notes": {"run": "a", "step": 7}, "_name_or_path": "out/step-7"},
    "own-code": {"auto_map": {"AutoConfig": "own.Config"}, "attn_implementation": "sdpa"},
}


@pytest.mark.parametrize("tool", ADDED_BY_TOOLS)
@pytest.mark.parametrize("family", ["gemma3_text", "gemma3", "qwen3_moe"])
@pytest.mark.parametrize("order", [1, -1], ids=["update", "rollback"])
def test_a_key_that_transformers_never_reads_is_no_difference(tmp_path, family, tool, order):
    older = {"model_type": family, **OLDER_CONFIGS[family]}
    saved = config_saved_again(older) | ADDED_BY_TOOLS[tool]
    saved.get("text_config", {}).update(ADDED_BY_TOOLS[tool])
    check(*[older, saved][::order], tmp_path)


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_a_worker_takes_what_unsloth_saved(tmp_path, family):
    boot = save_family(tmp_path / "boot", family)
    update = with_config(boot, tmp_path / "update", **ADDED_BY_TOOLS["unsloth"])
    load(boot).spec.check_config(update)


def test_on_vllm_a_key_that_both_configs_state_counts_unless_it_is_a_label(tmp_path):
    live = {"model_type": "deepseek_v3", "scoring_func": "sigmoid", "unsloth_version": "1"}
    check(live, live | {"unsloth_version": "2", "hidden_act": "swish"}, tmp_path / "same")
    with pytest.raises(WeightsError, match="scoring_func softmax"):
        check(live, live | {"scoring_func": "softmax"}, tmp_path / "other")


@pytest.mark.parametrize(
    "stated", [{"scoring_func": "sigmoid"}, {"dual_chunk_attention_config": {"chunk_size": 8}}]
)
@pytest.mark.parametrize("order", [1, -1], ids=["added", "dropped"])
def test_a_key_that_vllm_reads_counts_if_either_config_states_it(tmp_path, stated, order):
    plain = {"model_type": "deepseek_v3"}
    (name,) = stated
    with pytest.raises(WeightsError, match=name):
        check(*[plain, plain | stated][::order], tmp_path)


@pytest.mark.parametrize("update", [{}, {"model_type": "new"}, {"model_type": "mixtral"}])
def test_another_family_is_named_as_the_cause(tmp_path, update):
    with pytest.raises(WeightsError, match=r"has model_type .*, but the model has qwen3_moe"):
        check({"model_type": "qwen3_moe"}, update, tmp_path)


def test_a_key_counts_if_only_the_models_code_names_it(tmp_path):
    live = {"model_type": "qwen3_moe", "head_dim": 32}
    with pytest.raises(WeightsError, match="head_dim 64"):
        check(live, live | {"head_dim": 64}, tmp_path)


@pytest.mark.parametrize("value", [True, False])
def test_any_key_counts_in_a_family_that_transformers_lacks(tmp_path, value):
    with pytest.raises(WeightsError, match="a_custom_switch"):
        check({"model_type": "new"}, {"model_type": "new", "a_custom_switch": value}, tmp_path)


def test_a_family_that_transformers_lacks_matches_its_saved_copy(tmp_path):
    shared = {"model_type": "new", "max_position_embeddings": 64}
    older = shared | VERSION_4 | {"rope_scaling": {"type": "yarn", "factor": 4.0}, "top_p": 0.9}
    saved = shared | {"rope_parameters": YARN | {"rope_theta": 500000.0}, "head_dim": 16}
    check(older, saved | {"dtype": "float32", "transformers_version": "5.0.0"}, tmp_path)


@pytest.fixture(scope="module", params=["qwen3_moe", "mixtral"])
def layouts(request, tmp_path_factory):
    """One mixture's folder, with its experts apart and with them fused."""
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(
        request.param,
        vocab_size=259,
        hidden_size=16,
        intermediate_size=8,
        moe_intermediate_size=8,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=1,
        num_local_experts=12,
    )
    model = AutoModelForCausalLM.from_config(config)
    folders = []
    for apart in (True, False):
        folders.append(write_checkpoint(tmp_path_factory.mktemp("experts")))
        model.save_pretrained(folders[-1], save_original_format=apart)
    return folders


@pytest.mark.parametrize("order", [1, -1], ids=["split", "fuse"])
def test_experts_take_the_layout_of_the_model(layouts, order):
    boot, update = layouts[::order]
    expected = contents(stored_in(boot))
    assert contents(stored_in(update)).keys() != expected.keys()
    spec = sidecar_spec(boot)
    with open_checkpoint(str(update), spec, None, committed=False) as tensors:
        read = {each.name: ("F32", each.shape, b"".join(each.pieces)) for each in tensors}
    assert read == expected


@pytest.mark.parametrize("order", [1, -1], ids=["split", "fuse"])
def test_transposed_experts_are_refused(layouts, order):
    boot, update = layouts[::order]
    tensors = [
        replace(each, shape=(*each.shape[:-2], *each.shape[:-3:-1])) for each in stored_in(update)
    ]
    with pytest.raises(WeightsError, match=r"experts.* has shape"):
        in_layout(tensors, sidecar_spec(boot).shapes)


def test_a_missing_expert_is_refused(layouts):
    apart, fused = layouts
    tensors = [each for each in stored_in(apart) if ".experts.7." not in each.name]
    with pytest.raises(WeightsError, match="only some of the experts"):
        in_layout(tensors, sidecar_spec(fused).shapes)
