"""Tiny models whose config.json is spelled as published ones are: mostly as transformers 4 did."""

import json

import torch

from loadtest.harness.checkpoints import write_config_and_tokenizer
from tests.support.families import (
    ALTERNATING,
    LATENT_FAMILIES,
    MAMBA2,
    QWEN3_5,
    QWEN_VISION,
    RECURRENT_FAMILIES,
    SIZES,
    VISION,
    WINDOW,
    auto_class,
)

# Prompts of 40 tokens go past this.
YARN = {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 32}
GEMMA = SIZES | {
    "model_type": "gemma3_text",
    "head_dim": 32,
    "query_pre_attn_scalar": 24,
    "rope_scaling": {"factor": 8.0, "rope_type": "linear"},
    "sliding_window": WINDOW,
    "sliding_window_pattern": 2,
}
PIXTRAL = VISION | {"model_type": "pixtral", "head_dim": 16, "rope_theta": 10000.0}

CONFIGS = {
    "gemma-3-1b": GEMMA
    | {
        "architectures": ["Gemma3ForCausalLM"],
        "attn_logit_softcapping": None,
        "cache_implementation": "hybrid",
        "rope_local_base_freq": 100,
        "rope_scaling": None,
        "rope_theta": 1000000,
    },
    "gemma-3-4b": {
        "architectures": ["Gemma3ForConditionalGeneration"],
        "model_type": "gemma3",
        "mm_tokens_per_image": 4,
        "text_config": GEMMA,
        "vision_config": VISION | {"model_type": "siglip_vision_model", "vision_use_head": False},
    },
    "phi-4-mini": SIZES
    | {
        "architectures": ["Phi3ForCausalLM"],
        "model_type": "phi3",
        "auto_map": {"AutoConfig": "configuration_phi3.Phi3Config"},
        "full_attn_mod": 1,
        "interpolate_factor": 1,
        "original_max_position_embeddings": 128,
        "partial_rotary_factor": 0.75,
        "rope_scaling": {"type": "longrope", "short_factor": [1.5] * 6, "long_factor": [4.0] * 6},
        "rope_theta": 10000.0,
        "sliding_window": 262144,
        "tie_word_embeddings": True,
    },
    "phi-3-128k": SIZES
    | {
        "architectures": ["Phi3ForCausalLM"],
        "model_type": "phi3",
        "original_max_position_embeddings": 128,
        "rope_scaling": {"type": "su", "short_factor": [1.5] * 8, "long_factor": [4.0] * 8},
        "rope_theta": 10000.0,
    },
    "gpt-oss": SIZES
    | ALTERNATING
    | {
        "architectures": ["GptOssForCausalLM"],
        "model_type": "gpt_oss",
        "experts_per_token": 2,
        "head_dim": 16,
        "initial_context_length": 32,
        "num_experts_per_tok": 2,
        "num_local_experts": 4,
        "rope_scaling": YARN | {"beta_fast": 32.0, "beta_slow": 1.0, "truncate": False},
        "rope_theta": 150000,
        "swiglu_limit": 7.0,
    },
    "olmo-3": SIZES
    | ALTERNATING
    | {
        "architectures": ["Olmo3ForCausalLM"],
        "model_type": "olmo3",
        "rope_scaling": YARN | {"attention_factor": 1.2, "beta_fast": 32, "beta_slow": 1},
        "rope_theta": 500000,
    },
    "smollm3": SIZES
    | {
        "architectures": ["SmolLM3ForCausalLM"],
        "model_type": "smollm3",
        "max_window_layers": 28,
        "no_rope_layers": [1, 0],
        "rope_scaling": None,
        "rope_theta": 5000000.0,
        "sliding_window": None,
        "use_sliding_window": False,
    },
    "qwen3-30b-a3b": SIZES
    | {
        "architectures": ["Qwen3MoeForCausalLM"],
        "model_type": "qwen3_moe",
        "head_dim": 32,
        "max_window_layers": 48,
        "moe_intermediate_size": 32,
        "norm_topk_prob": True,
        "num_experts": 12,
        "num_experts_per_tok": 3,
        "rope_scaling": None,
        "rope_theta": 1000000.0,
        "sliding_window": None,
        "use_sliding_window": False,
    },
    "mistral-small-3.1": {
        "architectures": ["Mistral3ForConditionalGeneration"],
        "model_type": "mistral3",
        "image_token_index": 10,
        "text_config": SIZES
        | {"model_type": "mistral", "head_dim": 16, "rope_theta": 1e9, "sliding_window": None},
        "vision_config": PIXTRAL,
    },
    "ministral-3": {
        "architectures": ["Mistral3ForConditionalGeneration"],
        "model_type": "mistral3",
        "image_token_index": 10,
        "text_config": SIZES
        | {
            "model_type": "ministral3",
            "head_dim": 16,
            "rope_parameters": YARN
            | {"llama_4_scaling_beta": 0.1, "mscale": 1.0, "mscale_all_dim": 1.0}
            | {"rope_theta": 1e6},
            "tie_word_embeddings": True,
        },
        "vision_config": PIXTRAL,
    },
    "qwen2.5-vl": SIZES
    | {
        "architectures": ["Qwen2_5_VLForConditionalGeneration"],
        "model_type": "qwen2_5_vl",
        "rope_scaling": {"type": "mrope", "mrope_section": [2, 3, 3]},
        "rope_theta": 1000000.0,
        "sliding_window": 32768,
        "tie_word_embeddings": True,
        "use_sliding_window": False,
        "vision_config": {
            "depth": 1,
            "hidden_size": 32,
            "intermediate_size": 32,
            "num_heads": 2,
            "out_hidden_size": 64,
        },
    },
    "qwen3.5": {
        "architectures": ["Qwen3_5ForConditionalGeneration"],
        "model_type": "qwen3_5",
        "tie_word_embeddings": True,
        "text_config": SIZES
        | QWEN3_5
        | {
            "model_type": "qwen3_5_text",
            "attn_output_gate": True,
            "full_attention_interval": 2,
            "mamba_ssm_dtype": "float32",
            "mtp_num_hidden_layers": 1,
            "tie_word_embeddings": True,
        },
        "vision_config": QWEN_VISION | {"model_type": "qwen3_5", "deepstack_visual_indexes": []},
    },
    "nemotron-3": SIZES
    | RECURRENT_FAMILIES["nemotron_h"]
    | {
        "architectures": ["NemotronHForCausalLM"],
        "model_type": "nemotron_h",
        "auto_map": {"AutoConfig": "configuration_nemotron_h.NemotronHConfig"},
        "hybrid_override_pattern": "ME*M-",
        "layers_block_type": None,
        "time_step_limit": [0.0, float("inf")],
    },
    "granite-4-h": SIZES
    | MAMBA2
    | {
        "architectures": ["GraniteMoeHybridForCausalLM"],
        "model_type": "granitemoehybrid",
        "layer_types": ["mamba", "attention"],
        "num_experts_per_tok": 0,
        "num_local_experts": 0,
        "position_embedding_type": "nope",
        "rope_scaling": None,
        "rope_theta": 10000,
        "shared_intermediate_size": 96,
        "tie_word_embeddings": True,
    },
    "lfm2": SIZES
    | {
        "architectures": ["Lfm2ForCausalLM"],
        "model_type": "lfm2",
        "block_ff_dim": 144,
        "block_multiple_of": 32,
        "conv_L_cache": 3,
        "full_attn_idxs": [1],
        "rope_theta": 1000000.0,
        "tie_embedding": True,
    },
    "glm-4.7-flash": SIZES
    | LATENT_FAMILIES["glm4_moe_lite"]
    | {
        "architectures": ["Glm4MoeLiteForCausalLM"],
        "model_type": "glm4_moe_lite",
        "first_k_dense_replace": 1,
        "num_nextn_predict_layers": 1,
        "partial_rotary_factor": 1.0,
        "rope_scaling": None,
        "rope_theta": 1000000,
        "topk_method": "noaux_tc",
    },
}


@torch.no_grad()
def save_published(folder, name, own_head=False):
    """In shards of bfloat16. Returns the model, whose own saves have transformers' spelling."""
    from transformers import AutoConfig

    written = json.dumps(CONFIGS[name] | {"torch_dtype": "bfloat16"})
    write_config_and_tokenizer(folder)
    (folder / "config.json").write_text(written)
    config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    torch.manual_seed(0)
    model = auto_class(config).from_config(config, dtype=torch.bfloat16, trust_remote_code=False)
    if own_head:
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
    for tensor in model.parameters():
        tensor += torch.randn_like(tensor) * 0.1
    model.save_pretrained(folder, max_shard_size="100KB")
    (folder / "config.json").write_text(written)
    return model
