"""The digest on a model's card, which the fleet stores.

A worker whose digest differs from the fleet's exits, so what goes in must never change. Each config
therefore enters in a fixed form, and not always as transformers reads it.
"""

import contextlib
from typing import Any

import orjson
import xxhash

from engine_worker.checkpoints.config import (
    ARCHITECTURES,
    TRAINED_LENGTH,
    ConfigError,
    ModelConfig,
    parse_config,
    stated_rope,
)

# In the order in which they are hashed. A new field of `ModelConfig` stays out of the digest.
_NATIVE_KEYS = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "rms_norm_eps",
    "max_position_embeddings",
    "rope_theta",
    "rope_scaling",
    "sliding_windows",
    "qkv_bias",
    "output_bias",
    "mlp_bias",
    "qk_norm",
    "tie_word_embeddings",
)
# Any other config enters as it is written, less these and its nulls.
_LEFT_OUT = {
    "_name_or_path",
    "attention_dropout",
    "bos_token_id",
    "dtype",
    "eos_token_id",
    "initializer_range",
    "output_router_logits",
    "pad_token_id",
    "router_aux_loss_coef",
    "torch_dtype",
    "transformers_version",
    "use_cache",
}


def model_digest(config: orjson.Fragment, tokenizer_json: str, engine: str) -> str:
    """`config` comes from one of the functions below."""
    hashed = [config, tokenizer_json, engine == "simulated"]
    return xxhash.xxh3_64_hexdigest(orjson.dumps(hashed))


def native_form(config: ModelConfig, raw: dict[str, Any]) -> orjson.Fragment:
    """Of a model that native code covers, whichever code runs it. `raw` is its config.json."""
    values = {name: getattr(config, name) for name in _NATIVE_KEYS}
    if config.rope_scaling:
        # The section enters as it is written, without the defaults that transformers adds.
        rope = values["rope_scaling"] = stated_rope(raw)
        rope.pop("rope_theta", None)
        stated_length = rope.get(TRAINED_LENGTH, config.max_position_embeddings)
        if rope["rope_type"] != "linear" and raw.get(TRAINED_LENGTH) not in (None, stated_length):
            rope[TRAINED_LENGTH] = raw[TRAINED_LENGTH]
    return orjson.Fragment(orjson.dumps({name: _sorted(each) for name, each in values.items()}))


def transformers_form(raw: dict[str, Any], *, untie: bool) -> orjson.Fragment:
    """A sidecar holds such a model's tensors under other names, so it can't share our fleet."""
    overruled = {"tie_word_embeddings": False} if untie else {}
    return _sorted({"transformers": _essential_keys(raw | overruled)})


def pipeline_form(raw: dict[str, Any], pipeline: dict[str, object]) -> orjson.Fragment:
    """Of a model that embeds or classifies."""
    return _sorted({"transformers": _essential_keys(raw), "pipeline": pipeline})


def sidecar_form(raw: dict[str, Any]) -> orjson.Fragment:
    """The native one only for a config in its plainest spelling, and two keys don't count then.

    Its answers are right all the same, since vLLM does the arithmetic.
    """
    family = raw.get("model_type")
    is_plain = (
        family in ARCHITECTURES
        and all(name == ARCHITECTURES[family] for name in (raw.get("architectures") or [])[:1])
        and raw.get("hidden_act") != "swish"
        and raw.get("max_position_embeddings") is not None
    )
    if is_plain:
        ignored = (TRAINED_LENGTH, "layer_types") if family == "mistral" else (TRAINED_LENGTH,)
        counted = {name: value for name, value in raw.items() if name not in ignored}
        with contextlib.suppress(ConfigError):
            return native_form(parse_config(counted), counted)
    return _sorted(_essential_keys(raw))


def _essential_keys(config: dict[str, Any]) -> dict[str, Any]:
    essential = {}
    for name, value in config.items():
        if name in _LEFT_OUT or value is None:
            continue
        essential[name] = _essential_keys(value) if isinstance(value, dict) else value
    return essential


def _sorted(value: object) -> orjson.Fragment:
    return orjson.Fragment(orjson.dumps(value, option=orjson.OPT_SORT_KEYS))
