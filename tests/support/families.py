"""Tiny random checkpoints of any family, built and saved by transformers."""

import torch

from loadtest.harness.checkpoints import EOS, VOCAB_SIZE, write_config_and_tokenizer

SIZES = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": EOS,
}
WINDOW = 11
ALTERNATING = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
LOCAL_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
GEMMA = ALTERNATING | {"head_dim": 32, "query_pre_attn_scalar": 24}
VISION = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 28,
    "patch_size": 14,
}

# By `model_type`, what each config has beside `SIZES`.
MAIN_FAMILIES = {
    "qwen3_moe": EXPERTS | {"head_dim": 32},
    "mixtral": LOCAL_EXPERTS | {"sliding_window": WINDOW},
    "gemma3_text": GEMMA,
    "phi3": {"sliding_window": WINDOW, "partial_rotary_factor": 0.75},
    "phi": {},
    "olmo3": ALTERNATING,
    "smollm3": {"no_rope_layer_interval": 2},
    "granite": {
        "attention_multiplier": 0.1,
        "embedding_multiplier": 3.0,
        "residual_multiplier": 0.5,
        "logits_scaling": 2.0,
    },
    "gpt_oss": ALTERNATING | LOCAL_EXPERTS | {"head_dim": 16},
}
OTHER_FAMILIES = {
    "gemma2": GEMMA | {"attn_logit_softcapping": 1.5, "final_logit_softcapping": 4.0},
    "gemma3": {"text_config": GEMMA, "vision_config": VISION, "mm_tokens_per_image": 4},
    "idefics3": {"text_config": {"model_type": "llama"}, "vision_config": VISION},
    "llava_next": {
        "text_config": {"model_type": "mistral"},
        "vision_config": VISION | {"model_type": "clip_vision_model"},
    },
    # Its layers have heads of two sizes, and its last ones use the keys of earlier ones.
    "gemma4_text": {
        "num_hidden_layers": 4,
        "layer_types": ALTERNATING["layer_types"] * 2,
        "sliding_window": WINDOW,
        "num_kv_shared_layers": 2,
        "head_dim": 16,
        "global_head_dim": 32,
        "num_global_key_value_heads": 1,
        "attention_k_eq_v": True,
        "vocab_size_per_layer_input": VOCAB_SIZE,
        "hidden_size_per_layer_input": 8,
    },
    "glm4_moe": {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    "cohere2": ALTERNATING,
    "gpt2": {},
    "gpt_neox": {},
    "phimoe": LOCAL_EXPERTS | {"sliding_window": WINDOW},
}
FAMILIES = MAIN_FAMILIES | OTHER_FAMILIES

HYBRID = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
}
DELTA_NET = HYBRID | {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 8,
}
QWEN3_5 = DELTA_NET | {
    "head_dim": 32,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 10000.0,
        "partial_rotary_factor": 0.5,
        "mrope_section": [3, 3, 2],
        "mrope_interleaved": True,
    },
}
QWEN_EXPERTS = EXPERTS | {"shared_expert_intermediate_size": 32}
QWEN_VISION = {
    "depth": 1,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_heads": 2,
    "out_hidden_size": SIZES["hidden_size"],
    "num_position_embeddings": 16,
}
MAMBA2 = {"mamba_n_heads": 8, "mamba_n_groups": 2, "mamba_d_state": 8, "mamba_chunk_size": 16}
SHORT_CONVOLUTIONS = HYBRID | {"layer_types": ["conv", "full_attention", "conv"]}
ROUTED_EXPERTS = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
LATENTS = {
    "num_key_value_heads": SIZES["num_attention_heads"],
    "kv_lora_rank": 24,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 16,
    "v_head_dim": 32,
}

RECURRENT_FAMILIES = {
    "qwen3_5": {"text_config": QWEN3_5, "vision_config": QWEN_VISION},
    "qwen3_5_text": QWEN3_5,
    "qwen3_5_moe": {"text_config": QWEN3_5 | QWEN_EXPERTS, "vision_config": QWEN_VISION},
    "nemotron_h": ROUTED_EXPERTS
    | {
        "num_hidden_layers": 5,
        "layers_block_type": [
            "linear_attention",
            "moe",
            "full_attention",
            "linear_attention",
            "mlp",
        ],
        "head_dim": 16,
        "mamba_num_heads": 4,
        "mamba_head_dim": 16,
        "n_groups": 2,
        "ssm_state_size": 8,
        "chunk_size": 16,
        "moe_shared_expert_intermediate_size": 32,
    },
    "granitemoehybrid": HYBRID | MAMBA2 | LOCAL_EXPERTS | {"shared_intermediate_size": 32},
    "lfm2": SHORT_CONVOLUTIONS | {"block_auto_adjust_ff_dim": False},
}
LATENT_FAMILIES = {"glm4_moe_lite": ROUTED_EXPERTS | LATENTS | {"q_lora_rank": 32}}
OTHER_RECURRENT_FAMILIES = {
    "qwen3_next": DELTA_NET | QWEN_EXPERTS | {"head_dim": 32},
    "olmo_hybrid": DELTA_NET | {"linear_value_head_dim": 24},
    "kimi_linear": HYBRID
    | LATENTS
    | LOCAL_EXPERTS
    | {"moe_intermediate_size": 32, "linear_num_heads": 2, "linear_head_dim": 16},
    "bamba": MAMBA2 | {"num_hidden_layers": 3, "attn_layer_indices": [1]},
    "falcon_h1": MAMBA2 | {"mamba_d_ssm": 64},
    "zamba2": {
        "num_hidden_layers": 3,
        "layers_block_type": ["hybrid", "linear_attention", "hybrid"],
        "mamba_d_state": 8,
        "chunk_size": 16,
    },
    "zamba": {
        "num_hidden_layers": 3,
        "layers_block_type": ["hybrid", "linear_attention", "hybrid"],
    },
    "zaya": EXPERTS | {"num_experts_per_tok": 1, "head_dim": 16},
    "jamba": {"num_experts": 4, "attn_layer_period": 2, "attn_layer_offset": 1},
    "mamba": {"max_position_embeddings": None},
    "mamba2": {
        "max_position_embeddings": None,
        "num_heads": 8,
        "head_dim": 16,
        "n_groups": 2,
        "state_size": 8,
        "chunk_size": 16,
    },
    "lfm2_moe": SHORT_CONVOLUTIONS | EXPERTS | {"num_dense_layers": 1},
}
_SETTINGS = FAMILIES | RECURRENT_FAMILIES | LATENT_FAMILIES | OTHER_RECURRENT_FAMILIES


def tiny_config(family, **overrides):
    from transformers import AutoConfig

    settings = _SETTINGS.get(family, {}) | overrides
    if "text_config" in settings:
        return AutoConfig.for_model(
            family, **settings | {"text_config": SIZES | settings["text_config"]}
        )
    return AutoConfig.for_model(family, **SIZES | settings)


def auto_class(config):
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

    return AutoModelForImageTextToText if "vision_config" in config else AutoModelForCausalLM


@torch.no_grad()
def tiny_model(family, seed=0, **overrides):
    """transformers starts biases at zero and norms at one, which would hide a missing one."""
    config = tiny_config(family, **overrides)
    torch.manual_seed(seed)
    model = auto_class(config).from_config(config, attn_implementation="eager")
    for name, tensor in model.state_dict().items():
        tensor += torch.randn_like(tensor) * (1 if name.endswith("sinks") else 0.1)
        _make_states_matter(name, tensor)
    return model.eval()


def _make_states_matter(name, tensor):
    """As transformers starts them, states take in little, or forget it within a token or two."""
    if name.endswith("A_log"):
        tensor.normal_(-3, 0.5)
    elif name.endswith(("dt_bias", "dt_proj.bias")):
        tensor.normal_(0, 0.3)
    elif name.endswith(("conv1d.weight", "conv.conv.weight")):
        tensor.normal_(0, 0.5)


def save_family(folder, family, seed=0, **overrides):
    write_config_and_tokenizer(folder)
    tiny_model(family, seed, **overrides).save_pretrained(folder)
    return folder


def load_with_transformers(folder):
    from transformers import AutoConfig

    return auto_class(AutoConfig.from_pretrained(folder)).from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
    )
