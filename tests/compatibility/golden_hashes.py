"""The checkpoints whose digests golden_hashes.json pins, each as its files' contents by name.

The digest covers the very text of tokenizer.json, so no library may write these.
"""

import json
import math

TRAINED = "original_max_position_embeddings"
SIZES = {
    "vocab_size": 12,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
}
YARN = {"rope_type": "yarn", "factor": 2.0, TRAINED: 64}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LONGROPE = {"type": "longrope", "short_factor": [1.0] * 4, "long_factor": [2.0] * 4}
ALTERNATING = {"sliding_window": 7, "layer_types": ["full_attention", "sliding_attention"]}
INCIDENTAL = {"torch_dtype": "bfloat16", "use_cache": False, "eos_token_id": [2], "unset": None}
VISION = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "dtype": "float32"}


def config(family="llama", without=(), **changes):
    kept = {name: value for name, value in SIZES.items() if name not in without}
    return {"model_type": family, **kept, **changes}


CONFIGS = {
    "llama": config(architectures=["LlamaForCausalLM"], **INCIDENTAL),
    "llama-biased": config(attention_bias=True, mlp_bias=True, tie_word_embeddings=True),
    "llama-wide-heads": config(head_dim=16, rms_norm_eps=1e-5, rope_theta=5000),
    "llama-nulls": config(head_dim=None, num_key_value_heads=None, tie_word_embeddings=None),
    "llama-stray-keys": config(**ALTERNATING, use_sliding_window=True, unsloth_version="2025.1"),
    "llama-odd-incidentals": config(dtype="auto", initializer_range=2, pad_token_id=[0]),
    "llama-no-length": config(without=["max_position_embeddings"]),
    "llama-fsdp": config(architectures=["FSDPLlamaForCausalLM"]),
    "llama-first": config(architectures=["LLaMAForCausalLM"]),
    "llama-swish": config(hidden_act="swish"),
    "llama-gelu": config(hidden_act="gelu", tie_word_embeddings=True),
    "llama-quantised": config(quantization_config={"quant_method": "fp8", "skip": None}),
    "llama-no-size": config(without=["intermediate_size"]),
    "mistral": config("mistral", attention_bias=True, mlp_bias=True),
    "mistral-no-window": config("mistral", sliding_window=None),
    "mistral-no-kv-heads": config("mistral", without=["num_key_value_heads"]),
    "mistral-layer-types": config("mistral", head_dim=8, **ALTERNATING),
    "mistral-null-layer-types": config("mistral", head_dim=8, sliding_window=7, layer_types=None),
    "ministral": config("ministral", architectures=["MinistralForCausalLM"], **ALTERNATING),
    "qwen2": config("qwen2", sliding_window=7, max_window_layers=0),
    "qwen2-no-kv-heads": config("qwen2", without=["num_key_value_heads"]),
    "qwen2-window": config("qwen2", use_sliding_window=True, max_window_layers=1),
    "qwen2-unused-layer-types": config("qwen2", **ALTERNATING),
    "qwen3": config("qwen3", attention_bias=True, without=["max_position_embeddings"]),
    "qwen3-layer-types": config("qwen3", head_dim=None, use_sliding_window=True, **ALTERNATING),
    "rope-default": config(rope_parameters={"rope_type": "default", "rope_theta": 5e5}),
    "rope-both-thetas": config(rope_theta=10.0, rope_scaling=YARN | {"rope_theta": 5e5}),
    "rope-linear": config(rope_scaling={"type": "linear", "factor": 2}),
    "rope-both-types": config(rope_scaling=YARN | {"type": "linear"}),
    "rope-llama3": config(rope_scaling=LLAMA3),
    "rope-llama3-outer-length": config(rope_scaling=LLAMA3, **{TRAINED: 16}),
    "rope-yarn": config(rope_parameters=YARN | {"rope_theta": 5e5, "beta_fast": 32, "mscale": 1}),
    "rope-yarn-no-length": config(rope_scaling={"type": "yarn", "factor": 2}),
    "rope-yarn-no-factor": config(rope_scaling={"type": "yarn", TRAINED: 64}),
    "rope-yarn-null-factor": config(rope_scaling=YARN | {"factor": None}),
    "rope-yarn-outer-length": config(rope_scaling={"type": "yarn", "factor": 2}, **{TRAINED: 64}),
    "rope-yarn-same-length": config(rope_scaling={"type": "yarn", "factor": 2}, **{TRAINED: 128}),
    "rope-yarn-outer-share": config(rope_scaling=YARN, partial_rotary_factor=1.0),
    "rope-dynamic": config(rope_scaling={"type": "dynamic", "factor": 2.0}),
    "phi3": config("phi3", rope_scaling=LONGROPE, pad_token_id=0, **{TRAINED: 64}),
    "gemma3_text": config("gemma3_text", tie_word_embeddings=True, **INCIDENTAL),
    "gemma3": {
        "model_type": "gemma3",
        "text_config": config("gemma3_text", **INCIDENTAL),
        "vision_config": VISION,
    },
    "qwen3_moe": config("qwen3_moe", num_experts=4, output_router_logits=True, _name_or_path="a"),
    "unknown": config("unknown", limit=[0, math.inf], auto_map={"AutoConfig": "own.Config"}),
}

CONFIG = "tokenizer_config.json"
MAP = "special_tokens_map.json"
ADDED = "added_tokens.json"
FLAGS = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False) | {"special": True}


def token(content, **flags):
    return {"content": content, **FLAGS, **flags}


def decoder(**by_id):
    return {"added_tokens_decoder": {name[1:]: entry for name, entry in by_id.items()}}


BARE_TOKENIZER = {
    "version": "1.0",
    "model": {"type": "BPE", "vocab": {"a": 0, "b": 1, "c": 2}, "merges": []},
}
TOKENIZER = BARE_TOKENIZER | {
    "added_tokens": [{"id": 3, **token("<end>")}, {"id": 4, **token("<plain>", special=False)}]
}
PADDING = {
    "strategy": "BatchLongest",
    "direction": "Right",
    "pad_to_multiple_of": None,
    "pad_id": 0,
    "pad_type_id": 0,
    "pad_token": "[PAD]",
}
OLD_TOKEN = {"__type": "AddedToken", "content": "<one>", "lstrip": True, "normalized": True}
TOKENIZER_FILES = {
    "bare": {"tokenizer.json": BARE_TOKENIZER, CONFIG: {"eos_token": "<one>"}},
    "padding": {"tokenizer.json": TOKENIZER | {"padding": PADDING}},
    "decoder": {CONFIG: decoder(_6=token("<two>", special=False), _5=token("<one>"))},
    "decoder-gap": {CONFIG: decoder(_9=token("<one>"))},
    "decoder-strips": {CONFIG: decoder(_3=token("<end>", rstrip=True))},
    "decoder-demotes": {CONFIG: decoder(_3=token("<end>", special=False))},
    "decoder-promotes": {CONFIG: decoder(_4=token("<plain>"))},
    "decoder-normalises": {CONFIG: decoder(_3=token("<end>", normalized=True))},
    "decoder-with-normaliser": {
        "tokenizer.json": TOKENIZER | {"normalizer": {"type": "NFC"}},
        CONFIG: decoder(_3=token("<end>", normalized=True)),
    },
    "decoder-hides-older-files": {
        CONFIG: decoder(),
        MAP: {"bos_token": "<one>"},
        ADDED: {"<two>": 5},
    },
    "named": {CONFIG: {"image_token": "<three>", "pad_token": "<one>", "bos_token": "<two>"}},
    "named-in-vocabulary": {CONFIG: {"pad_token": "a", "eos_token": "<plain>"}},
    "named-with-flags": {CONFIG: {"pad_token": OLD_TOKEN}},
    "named-without-flags": {CONFIG: {"pad_token": {"__type": "AddedToken", "content": "<one>"}}},
    "named-untagged": {CONFIG: {"pad_token": token("<one>", rstrip=True)}},
    "named-and-listed": {
        CONFIG: decoder(_5=token("<one>", special=False)) | {"pad_token": "<one>"}
    },
    "additional": {CONFIG: {"additional_special_tokens": ["<two>", "<one>", "<end>", "a"]}},
    "extra-dict": {CONFIG: {"extra_special_tokens": {"b_token": "<one>"}, "a_token": "<two>"}},
    "extra-dict-and-additional": {
        CONFIG: {"extra_special_tokens": {"b_token": "<one>"}, "additional_special_tokens": ["<2>"]}
    },
    "extra-empty": {CONFIG: {"extra_special_tokens": {}, "additional_special_tokens": ["<one>"]}},
    "beyond-the-embedding": {CONFIG: {"extra_special_tokens": [f"<{n}>" for n in range(9)]}},
    "map": {CONFIG: {"eos_token": "<two>"}, MAP: {"eos_token": {"content": "<one>"}}},
    "map-additional": {MAP: {"additional_special_tokens": ["<two>"]}},
    "map-additional-with-flags": {
        MAP: {"additional_special_tokens": [token("<two>", lstrip=True)]}
    },
    "map-extra": {
        CONFIG: {"extra_special_tokens": ["<one>"]},
        MAP: {"extra_special_tokens": ["<two>"]},
    },
    "added": {
        ADDED: {"<two>": 6, "<one>": 5, "<end>": 3},
        CONFIG: {"additional_special_tokens": ["<two>"]},
    },
    "class": {CONFIG: {"tokenizer_class": "LlamaTokenizerFast", "pad_token": "<one>"}},
    "class-overruled": {
        CONFIG: {"tokenizer_class": "GPT2Tokenizer", "bos_token": None},
        MAP: {"eos_token": "<one>"},
    },
}

CHECKPOINTS = {name: {"config.json": each} for name, each in CONFIGS.items()}
CHECKPOINTS |= {f"tokens-{name}": files for name, files in TOKENIZER_FILES.items()}


def write_files(folder, files):
    for name, contents in ({"config.json": config(), "tokenizer.json": TOKENIZER} | files).items():
        (folder / name).write_text(json.dumps(contents))
