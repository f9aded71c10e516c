"""All that is known of a model before its weights are: its modules, tensors and context."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from transformers import CONFIG_MAPPING, PreTrainedConfig, PreTrainedModel
from transformers.models.auto import modeling_auto

from engine_worker.checkpoints.config import (
    TRAINED_LENGTH,
    ConfigError,
    architecture_of,
    family_of,
    longest_context,
    transformers_config,
)
from engine_worker.checkpoints.library import one_line
from engine_worker.engines.interface import Context, StartupError, needs_sidecar
from engine_worker.torch_engine.families.from_transformers.image_processor import ImageProcessor
from engine_worker.torch_engine.families.from_transformers.mixer_probe import find_mixers
from engine_worker.torch_engine.families.from_transformers.modules import Modules
from engine_worker.torch_engine.families.from_transformers.names import naming_of
from engine_worker.torch_engine.parameters.base import ParameterSpec

_NOR_POOLS = (
    "To embed or classify, it would need sentence-transformers' modules.json, or a "
    "...ForSequenceClassification architecture"
)
# By `model_type`, the names of the classes that generate text. A multimodal one comes first, since
# its checkpoints have the tensors of every modality.
_GENERATORS = (
    modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
)
_ATTENTION_LAYERS = {"full_attention", "sliding_attention", "hybrid", "hybrid_sliding"}
_RECURRENT_LAYERS = {"linear_attention", "conv", "hybrid", "hybrid_sliding"}
_KNOWN_LAYERS = _ATTENTION_LAYERS | _RECURRENT_LAYERS | {"mlp", "moe"}
# A model without attention has no positions, so nothing in it limits its context.
_CONTEXT_WITHOUT_ATTENTION = Context(32_768, 1 << 20)


class EmptyModel:
    def __init__(self, raw: dict[str, Any], processor: ImageProcessor | None = None) -> None:
        """`raw` is a config.json. Raises ConfigError or StartupError.

        Without a `processor`, only the text of a multimodal model is run.
        """
        self.processor = processor
        with as_refusal("transformers can't build the model from config.json"):
            self._class, self._config = _parse(raw)
            text_config = self._config.get_text_config(decoder=True)
            self._modules = self.build(torch.float32, with_images=bool(processor))
            _check_modules(self._modules)
            self.context = _context_of(text_config)
            self.vocab_size: int = text_config.vocab_size
            self.naming = naming_of(self._modules)
        self._shapes = {name: tuple(each.shape) for name, each in self._modules.tensors.items()}
        self.vision_tensors = self._modules.vision_tensors
        self.is_multimodal = "image" in self._class.input_modalities
        self.tie_word_embeddings = self.naming.head not in self._shapes

    @property
    def decoder(self) -> PreTrainedModel:
        return self._modules.decoder

    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        """Every tensor that is used, by its name in a model that transformers has loaded."""
        return self._shapes

    def parameter_spec(self, dtype: torch.dtype) -> ParameterSpec:
        return self._modules.parameter_spec(dtype)

    def build(self, dtype: torch.dtype, *, with_images: bool = False) -> Modules:
        """The tensors take no memory, and have no values."""
        config = copy.deepcopy(self._config)  # in which each model notes whose attention it calls
        with torch.device("meta"):
            outer: PreTrainedModel = self._class._from_config(
                config, dtype=dtype, attn_implementation="eager"
            )
        return Modules(outer.eval(), with_images=with_images)


@contextlib.contextmanager
def as_refusal(what_failed: str) -> Iterator[None]:
    """Hundreds of families' code can fail in any way. The operator gets one line."""
    try:
        yield
    except (ConfigError, StartupError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise needs_sidecar(f"{what_failed} ({one_line(error)})") from error


def _parse(raw: dict[str, Any]) -> tuple[type[PreTrainedModel], PreTrainedConfig]:
    """The model's class and its config. Raises ConfigError or StartupError."""
    text_section = raw.get("text_config") or {}
    if raw.get("quantization_config") or text_section.get("quantization_config"):
        raise needs_sidecar("the checkpoint is quantised")
    model_class = _model_class(family_of(raw), architecture_of(raw))
    try:
        config = transformers_config(raw)
    except ConfigError as error:
        raise needs_sidecar(str(error)) from error
    _check_layers(config)
    return model_class, config


def _context_of(config: PreTrainedConfig) -> Context:
    """`config` is that of the text model."""
    positions = getattr(config, "max_position_embeddings", None)
    kinds = _kinds_of_layers(config)
    if not positions and kinds and kinds.isdisjoint(_ATTENTION_LAYERS):
        return _CONTEXT_WITHOUT_ATTENTION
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


def _model_class(family: str | None, architecture: str | None) -> type[PreTrainedModel]:
    if family not in CONFIG_MAPPING:
        raise needs_sidecar(
            f"transformers {transformers.__version__} has no model_type {family!r}, "
            "and a checkpoint's own code is never run"
        )
    names = [generators[family] for generators in _GENERATORS if family in generators]
    if not names:
        raise ConfigError(f"a {family} model generates no text here. {_NOR_POOLS}")
    known = {name.lower() for generators in _GENERATORS for name in generators.values()}
    if architecture and architecture.lower() not in known:
        raise ConfigError(
            f"the architecture {architecture!r} is not supported: "
            f"transformers generates text from a {family} model with {names[0]}. {_NOR_POOLS}"
        )
    return getattr(transformers, names[0])  # type: ignore[no-any-return]


def _check_layers(config: PreTrainedConfig) -> None:
    text = config.get_text_config(decoder=True)
    if config.is_encoder_decoder:
        raise needs_sidecar("the model has an encoder")
    if other_layers := _kinds_of_layers(text) - _KNOWN_LAYERS:
        raise needs_sidecar(f"the model has layers of the kind {min(other_layers)!r}")
    # That takes thousands of rows to show, so the comparison at start-up would miss it.
    if getattr(text, "attn_temperature_tuning", False):
        raise needs_sidecar("attn_temperature_tuning would scale a row by its place in the batch")


def _kinds_of_layers(config: PreTrainedConfig) -> set[str]:
    """Empty for a config that doesn't list them."""
    return set(getattr(config, "layer_types", None) or ())


def _check_modules(modules: Modules) -> None:
    decoder = modules.decoder
    if not find_mixers(decoder) and _kinds_of_layers(decoder.config) & _RECURRENT_LAYERS:
        raise needs_sidecar("its recurrent layers are not delta nets, Mamba or short convolutions")
    if not decoder._can_set_attn_implementation():
        raise needs_sidecar(f"transformers can't replace the attention of {type(decoder).__name__}")
    for name, tensor in modules.tensors.items():
        if not tensor.is_floating_point():
            raise needs_sidecar(f"the model's tensor {name} holds integers")
