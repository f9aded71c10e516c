"""Comparing the configs of an architecture that only transformers or vLLM knows.

When transformers saves a config, it spells out every default and renames some keys. So a key that
one config lacks stands for its family's default. `family_defaults.json` has those, by `model_type`,
and `python -m tests.engine_worker.checkpoints.family_defaults` writes it from transformers.
"""

import functools
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from engine_worker.checkpoints.config import WRONG_VALUE_ERRORS, as_transformers_reads
from engine_worker.checkpoints.config import read_raw_config as read_raw_config
from engine_worker.checkpoints.json_files import ConfigError, read_json
from engine_worker.checkpoints.rope import comparable_rope, stated_rope

FAMILIES_FILE = Path(__file__).with_name("family_defaults.json")
# The value of a setting that a config leaves for transformers to work out. It matches any other.
UNKNOWN = object()

# Keys that say how a model was saved or trained, or how it generates, and decide no arithmetic.
_INCIDENTAL_KEYS = """
    attention_dropout attn_implementation bad_words_ids begin_suppress_tokens bos_token_id
    chunk_size_feed_forward diversity_penalty do_sample dtype early_stopping
    encoder_no_repeat_ngram_size eos_token_id forced_bos_token_id forced_eos_token_id
    gradient_checkpointing id2label initializer_range label2id length_penalty max_length min_length
    no_repeat_ngram_size num_beam_groups num_beams num_labels num_return_sequences output_attentions
    output_hidden_states output_router_logits output_scores pad_token_id problem_type
    remove_invalid_values repetition_penalty return_dict return_dict_in_generate
    router_aux_loss_coef suppress_tokens temperature top_p torch_dtype transformers_version
    typical_p use_cache
"""
INCIDENTAL_KEYS = frozenset(_INCIDENTAL_KEYS.split())
# These are compared only if both configs state them.
OPTIONAL_KEYS = frozenset(
    {
        # The tensors' names and shapes show any difference.
        "architectures",
        "head_dim",
        "hidden_size",
        "intermediate_size",
        "moe_intermediate_size",
        "num_hidden_layers",
        "num_key_value_heads",
        "vocab_size",
        # transformers drops it as a sampling default, but to a custom mixture it may count experts.
        "top_k",
    }
)
# transformers 4 wrote these beside the section on RoPE. The values are their names inside it.
OUTER_ROPE_KEYS = {
    "rope_theta": "rope_theta",
    "rotary_emb_base": "rope_theta",
    "partial_rotary_factor": "partial_rotary_factor",
    "rotary_pct": "partial_rotary_factor",
}


@dataclass(frozen=True, slots=True)
class _Family:
    defaults: dict[str, Any] = field(default_factory=dict)
    derived: list[str] = field(default_factory=list)  # from other keys, or turned into others
    aliases: dict[str, str] = field(default_factory=dict)
    rope: dict[str, Any] = field(default_factory=dict)
    sections: dict[str, str] = field(default_factory=dict)  # the family of `text_config` and so on


def comparable_settings(raw: dict[str, Any]) -> dict[str, Any]:
    """By a dotted name, such as `text_config.rope_parameters.factor`. Raises ConfigError."""
    try:
        return _settings(raw)
    except WRONG_VALUE_ERRORS as error:
        raise ConfigError(f"config.json has a value of the wrong type: {error}") from error


def _settings(raw: dict[str, Any]) -> dict[str, Any]:
    family = _families().get(raw.get("model_type", ""))
    stated = as_transformers_reads(raw)
    if family:
        stated = _in_familys_words(stated, family)
    else:
        family = _Family()

    settings: dict[str, Any] = dict.fromkeys([*OPTIONAL_KEYS, *family.derived], UNKNOWN)
    settings |= family.defaults
    for name, value in stated.items():
        is_incidental = name.startswith("_") or name in INCIDENTAL_KEYS
        is_left_open = value in (None, "auto") and settings.get(name) is UNKNOWN
        if not (is_incidental or is_left_open):
            settings[name] = value
    # Qwen's configs state a window that they don't use, and transformers erases it.
    if settings.get("use_sliding_window") is False:
        settings["sliding_window"] = None

    settings |= _rope_settings(stated, family, settings.get("max_position_embeddings"))
    for name in ["rope_scaling", "rope_parameters", "rope_local_base_freq", *OUTER_ROPE_KEYS]:
        settings.pop(name, None)
    return _with_sections_spelled_out(settings, family)


def _in_familys_words(stated: dict[str, Any], family: _Family) -> dict[str, Any]:
    renamed = {}
    for name, value in stated.items():
        name = family.aliases.get(name, name)
        # A newer or older transformers has switches that the table lacks. Off is their default.
        if value or name in family.defaults or name in family.derived:
            renamed[name] = value
    return renamed


def _rope_settings(
    stated: dict[str, Any], family: _Family, positions: int | None
) -> dict[str, Any]:
    """Some families have a section for each kind of layer. The main one is for full attention."""
    main = stated_rope(stated)
    others = {kind: main.pop(kind) for kind in list(main) if _is_section(main[kind])}
    main = others.pop("full_attention", main)
    if stated.get("rope_local_base_freq"):
        others.setdefault("sliding_attention", {"rope_theta": stated["rope_local_base_freq"]})

    defaults = family.rope
    if main:
        defaults = {name: defaults.get(name) for name in OUTER_ROPE_KEYS.values()}
    outer = {inner: stated[name] for name, inner in OUTER_ROPE_KEYS.items() if stated.get(name)}
    sections = comparable_rope(defaults | outer | main, positions)
    for kind, section in others.items():
        sections[kind] = comparable_rope(section, positions)
    return {f"rope_parameters.{name}": value for name, value in sections.items()}


def _with_sections_spelled_out(settings: dict[str, Any], family: _Family) -> dict[str, Any]:
    flat = {}
    for name, value in settings.items():
        compared_whole = name in family.derived or name.startswith("rope_parameters.")
        if compared_whole or not _is_section(value):
            flat[name] = value
            continue
        if name in family.sections:
            value = {"model_type": family.sections[name]} | value
        for inner_name, inner_value in _settings(value).items():
            flat[f"{name}.{inner_name}"] = inner_value
    return flat


def _is_section(value: object) -> bool:
    return isinstance(value, dict) and "__float__" not in value


@functools.cache
def _families() -> dict[str, _Family]:
    return {name: _Family(**entry) for name, entry in read_json(FAMILIES_FILE).items()}
