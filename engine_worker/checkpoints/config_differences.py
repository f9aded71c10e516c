"""Whether an update's config.json describes the fleet's model.

Saving a config spells out defaults and renames keys, and trainers add keys of their own. So two
configs are compared by what transformers computes with, once it has read both.
"""

import dataclasses
import functools
import inspect
import json
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from engine_worker.checkpoints.config import (
    TRAINED_LENGTH,
    ConfigError,
    ModelConfig,
    architecture_of,
    family_of,
    parse_config,
    stated_rope,
    transformers_config,
    without_withheld_keys,
)
from engine_worker.checkpoints.library import import_transformers

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

_Settings = dict[str, Any]

# How a family's code reads a key: `config.name`, or `getattr(config, "name")`.
_KEY_IN_CODE = re.compile(r'config(?:\.|, ")(\w+)')
# The code that all families share reads these.
_SHARED_KEYS = (
    "model_type",
    "quantization_config",
    "per_layer_config",
    "rope_parameters",
    "sliding_window",
    "attention_chunk_size",
    "is_causal",
)
# vLLM computes with these, and has its own default for each.
_KEYS_OF_VLLM = {
    "dual_chunk_attention_config",
    "llama_4_scaling",
    "logit_scale",
    "moe_layer_freq",
    "rswa_window",
    "scoring_func",
    "topk_method",
}
# These are compared only if both configs state them.
_OPTIONAL_KEYS = {
    # The tensors' names and shapes show any difference.
    "architecture",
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
# They say how a model was saved or trained, or how it generates, and decide no arithmetic.
_INCIDENTAL_KEYS = {
    "attention_dropout",
    "bos_token_id",
    "dtype",
    "eos_token_id",
    "gradient_checkpointing",
    "initializer_range",
    "num_labels",
    "pad_token_id",
    "router_aux_loss_coef",
    "torch_dtype",
    "use_cache",
}
# Values that mean the same as none.
_NEUTRAL_ROPE = {
    "rope_type": "default",
    "partial_rotary_factor": 1,
    "beta_fast": 32,
    "beta_slow": 1,
    "truncate": True,
}


class Difference(NamedTuple):
    name: str  # with dots, such as `text_config.rope_parameters.factor`
    in_update: object
    in_model: object


def config_differences(
    update: dict[str, Any], model: ModelConfig | dict[str, Any], *, on_vllm: bool
) -> list[Difference]:
    """Each dict is a config.json. Raises ConfigError."""
    # transformers may not know the update's family, and its error would then hide the cause.
    if on_vllm and isinstance(model, dict) and family_of(update) != family_of(model):
        return [Difference("model_type", family_of(update), family_of(model))]
    try:
        theirs, ours = _comparable(update, model)
        if on_vllm and isinstance(model, dict):
            theirs, ours = _with_unread_keys(theirs, ours, update, model)
    except (ValueError, TypeError, AttributeError, LookupError) as error:
        raise ConfigError(f"config.json has a value of the wrong type: {error}") from error
    compared = (Difference(name, theirs.get(name), ours.get(name)) for name in ours | theirs)
    differing = (each for each in compared if each.in_update != each.in_model)
    return [each for each in differing if not _is_left_open(each)]


def _is_left_open(difference: Difference) -> bool:
    return None in difference and difference.name.rpartition(".")[2] in _OPTIONAL_KEYS


def _comparable(
    update: dict[str, Any], model: ModelConfig | dict[str, Any]
) -> tuple[_Settings, _Settings]:
    if isinstance(model, ModelConfig):
        return _native_settings(parse_config(update)), _native_settings(model)
    try:
        ours = _computed_settings(_counterpart(transformers_config(model), update))
    except ConfigError:  # only vLLM knows the family, so any key may matter
        return _flat(_stated_settings(update)), _flat(_stated_settings(model))
    return _flat(_computed_settings(transformers_config(update))), _flat(ours)


def _counterpart(model: "PreTrainedConfig", update: dict[str, Any]) -> "PreTrainedConfig":
    """A trainer that holds only the text of a multimodal model saves only that part's config."""
    text = model.get_text_config(decoder=True)
    if family_of(update) == model.model_type or family_of(update) != text.model_type:
        return model
    text.tie_word_embeddings = getattr(model, "tie_word_embeddings", False)
    return text


def _with_unread_keys(
    theirs: _Settings, ours: _Settings, update: dict[str, Any], model: dict[str, Any]
) -> tuple[_Settings, _Settings]:
    """vLLM computes with keys that transformers ignores, such as DeepSeek's `scoring_func`.

    Nothing tells one that we don't know from a trainer's note, so it counts if both state it.
    """
    in_update = _flat(_stated_settings(update))
    in_model = _flat(_stated_settings(model))

    def counts(name: str) -> bool:
        if _KEYS_OF_VLLM.intersection(name.split(".")):
            return True
        is_label = name.endswith(("_name", "_version"))
        return not is_label and None not in (in_update.get(name), in_model.get(name))

    names = [name for name in in_model | in_update if counts(name)]
    return (
        {name: in_update.get(name) for name in names} | theirs,
        {name: in_model.get(name) for name in names} | ours,
    )


def _native_settings(config: ModelConfig) -> _Settings:
    settings = dataclasses.asdict(config) | {"rope_scaling": _plain_rope(config.rope_scaling)}
    # Only YaRN computes with the length of the context. Without it, a checkpoint that states
    # another length is still the same model.
    if config.rope_scaling.get("rope_type") != "yarn":
        del settings["max_position_embeddings"]
    return settings


def _computed_settings(config: "PreTrainedConfig") -> _Settings:
    if getattr(config, "rope_parameters", None):
        config.standardize_rope_params()  # only now does it see a trained length beside the section
    saved = json.loads(config.to_json_string(use_diff=False))
    keys = _keys_read_by(config.__class__)
    settings = {name: saved.get(config.attribute_map.get(name, name)) for name in keys}
    settings["architecture"] = architecture_of(saved)
    if settings.get("hidden_act") == "swish":
        settings["hidden_act"] = "silu"
    settings["rope_parameters"] = _plain_rope(settings["rope_parameters"] or {})
    for name in config.sub_configs:
        if section := getattr(config, name, None):
            settings[name] = _computed_settings(section)
            # Whether a multimodal model's embeddings are tied is for the outer config to say.
            settings[name].pop("tie_word_embeddings", None)
    return settings


@functools.cache
def _keys_read_by(config_class: type) -> list[str]:
    """A config has an attribute for any key in its file, so only the code tells which count."""
    keys = [field.name for field in dataclasses.fields(config_class)]
    # The model's code is read and not imported, since that would import torch.
    for path in Path(inspect.getfile(config_class)).parent.glob("modeling_*.py"):
        keys += _KEY_IN_CODE.findall(path.read_text("utf-8"))
    return [name for name in [*_SHARED_KEYS, *keys] if not _is_incidental(name)]


def _stated_settings(raw: dict[str, Any]) -> _Settings:
    settings = {
        name: _stated_settings(value) if isinstance(value, dict) else value
        for name, value in without_withheld_keys(raw).items()
        if not (_is_incidental(name) or name in ("rope_scaling", "rope_parameters"))
    }
    settings["architecture"] = architecture_of(raw)
    # transformers 4 wrote these beside the section on RoPE, and transformers 5 writes them inside.
    outer = {name: settings.pop(name, None) for name in ("rope_theta", "partial_rotary_factor")}
    rope = outer | stated_rope(raw)
    if rope["rope_type"] in ("llama3", "yarn", "longrope"):
        stated_length = rope.get(TRAINED_LENGTH, raw.get("max_position_embeddings"))
        rope[TRAINED_LENGTH] = raw.get(TRAINED_LENGTH) or stated_length
    return settings | {"rope_parameters": _plain_rope(rope)}


def _is_incidental(name: str) -> bool:
    return name.startswith("_") or name in _incidental_keys()


@functools.cache
def _incidental_keys() -> set[str]:
    transformers = import_transformers()
    of_any_model = {field.name for field in dataclasses.fields(transformers.PreTrainedConfig)}
    for_generation = set(transformers.GenerationConfig().to_dict())
    return (_INCIDENTAL_KEYS | of_any_model | for_generation) - {"top_k", "is_encoder_decoder"}


def _plain_rope(rope: dict[str, Any]) -> _Settings:
    """Without the defaults that it spells out. Some families have a section per kind of layer."""
    return {
        name: _plain_rope(value) if isinstance(value, dict) else value
        for name, value in rope.items()
        if name != "type" and value not in (None, _NEUTRAL_ROPE.get(name))
    }


def _flat(settings: _Settings) -> _Settings:
    flat: _Settings = {}
    for name, value in settings.items():
        if isinstance(value, dict):
            flat |= {f"{name}.{inner}": each for inner, each in _flat(value).items()}
        else:
            flat[name] = value
    return flat
