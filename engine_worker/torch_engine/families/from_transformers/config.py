"""A config as transformers reads it, and what it alone tells of whether the model can run."""

import json
from pathlib import Path
from typing import Any

import transformers
from transformers import CONFIG_MAPPING, PreTrainedConfig, PreTrainedModel
from transformers.models.auto import modeling_auto

from engine_worker.checkpoints.config import as_transformers_reads
from engine_worker.checkpoints.json_files import ConfigError
from engine_worker.checkpoints.raw_config import read_raw_config
from engine_worker.checkpoints.rope import TRAINED_LENGTH, longest_context
from engine_worker.engines.interface import Context, needs_sidecar

# By `model_type`, the names of the classes that generate text. A multimodal one comes first, since
# its checkpoints have the tensors of every part.
_GENERATORS = (
    modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
)
# The first three could name code to download, and the others change what a forward pass returns.
_IGNORED_KEYS = {
    "auto_map",
    "attn_implementation",
    "experts_implementation",
    "output_attentions",
    "output_hidden_states",
    "output_router_logits",
    "return_dict",
}
_PAGED_LAYERS = {"full_attention", "sliding_attention"}
_RECURRENT_LAYERS = {"linear_attention", "hybrid"}


def parse(raw: dict[str, Any]) -> tuple[type[PreTrainedModel], PreTrainedConfig]:
    """The model's class and its config. Raises ConfigError or StartupError."""
    text_section = raw.get("text_config") or {}
    if raw.get("quantization_config") or text_section.get("quantization_config"):
        raise needs_sidecar("the checkpoint is quantised")
    plain = as_transformers_reads(raw)
    model_class = _model_class(plain.get("model_type"), plain.get("architectures"))
    config = _from_raw(raw)
    _check_layers(config)
    return model_class, config


def spelled_out(config: PreTrainedConfig) -> dict[str, Any]:
    """With every default, and alike for a published config and transformers' own copy of it."""
    settings: dict[str, Any] = json.loads(config.to_json_string(use_diff=False))
    # Whether a multimodal model's embeddings are tied is for the outer config to say.
    (settings.get("text_config") or {}).pop("tie_word_embeddings", None)
    return settings


def read_spelled_out(folder: Path) -> dict[str, Any]:
    """Raises ConfigError."""
    raw = read_raw_config(folder)
    try:
        return spelled_out(_from_raw(raw))
    except Exception as error:  # each family's class checks its values in its own way
        raise ConfigError(f"transformers can't read {folder / 'config.json'}: {error!r}") from error


def context_of(config: PreTrainedConfig) -> Context:
    """`config` is that of the text model."""
    positions = getattr(config, "max_position_embeddings", None)
    if not positions:
        raise needs_sidecar("its config states no max_position_embeddings")
    rope = getattr(config, "rope_parameters", None) or {}
    # Some families have a section for each kind of layer.
    sections = [value for value in rope.values() if isinstance(value, dict)] or [rope]
    for section in sections:
        if section.get("rope_type") == "longrope" and section[TRAINED_LENGTH] < positions:
            reason = "past which longrope would change the frequencies of a whole batch"
            return Context(section[TRAINED_LENGTH], section[TRAINED_LENGTH], reason)
    return Context(positions, min(longest_context(section, positions) for section in sections))


def _model_class(family: str | None, architectures: list[str] | None) -> type[PreTrainedModel]:
    if family not in CONFIG_MAPPING:
        raise needs_sidecar(
            f"transformers {transformers.__version__} has no model_type {family!r}, "
            "and a checkpoint's own code is never run"
        )
    names = [generators[family] for generators in _GENERATORS if family in generators]
    if not names:
        raise ConfigError(f"the model_type {family!r} is not supported: it generates no text")
    known = {name.lower() for generators in _GENERATORS for name in generators.values()}
    if architectures and architectures[0].lower() not in known:
        raise ConfigError(
            f"the architecture {architectures[0]!r} is not supported: "
            f"transformers generates text from a {family} model with {names[0]}"
        )
    return getattr(transformers, names[0])  # type: ignore[no-any-return]


def _from_raw(raw: dict[str, Any]) -> PreTrainedConfig:
    family = as_transformers_reads(raw)["model_type"]
    return CONFIG_MAPPING[family].from_dict(_cleaned(raw))


def _cleaned(value: Any) -> Any:
    if isinstance(value, list):
        return [_cleaned(each) for each in value]
    if not isinstance(value, dict):
        return value
    if "__float__" in value:
        return float(value["__float__"])
    return {
        name: _cleaned(inner)
        for name, inner in value.items()
        if name not in _IGNORED_KEYS and not name.startswith("_")
    }


def _check_layers(config: PreTrainedConfig) -> None:
    text = config.get_text_config(decoder=True)
    if config.is_encoder_decoder:
        raise needs_sidecar("the model has an encoder")
    if text.to_dict().get("kv_lora_rank"):
        raise needs_sidecar("the model has latent attention")
    other_layers = sorted(set(getattr(text, "layer_types", None) or ()) - _PAGED_LAYERS)
    if _RECURRENT_LAYERS.intersection(other_layers):
        raise needs_sidecar("the model has state-space layers or linear attention")
    if other_layers:
        raise needs_sidecar(f"the model has layers of the kind {other_layers[0]!r}")
    # That takes thousands of rows to show, so the comparison at start-up would miss it.
    if getattr(text, "attn_temperature_tuning", False):
        raise needs_sidecar("attn_temperature_tuning would scale a row by its place in the batch")
