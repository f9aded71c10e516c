"""All that is known of a model that embeds or classifies before its weights are."""

import contextlib
import copy
import inspect
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
import transformers
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.models.auto import modeling_auto

from engine_worker.checkpoints.library import one_line
from engine_worker.checkpoints.naming import Naming
from engine_worker.checkpoints.pipeline import Pipeline
from engine_worker.checkpoints.pipeline_text import PipelineText
from engine_worker.engines.interface import StartupError
from engine_worker.torch_engine.families.from_transformers.modules import Modules
from engine_worker.torch_engine.families.from_transformers.names import Names
from engine_worker.torch_engine.parameters.base import ParameterSpec

# Of these, sentence-transformers runs only the encoder.
_ENCODERS = {"t5": "T5EncoderModel", "mt5": "MT5EncoderModel", "umt5": "UMT5EncoderModel"}
# Under these, the versions of SentenceTransformer and CrossEncoder hold their transformer.
_HOLDER = re.compile(r"^0\.(auto_model|model)\.")
# What pre-training leaves in a checkpoint, and buffers that older versions of transformers saved.
_LEFTOVER = re.compile(
    r"^(\w+\.)?(pooler\.|embeddings\.(position|token_type)_ids$)"
    r"|^(cls|lm_head|lm_predictions|mask_predictions|predictions|sop_classifier|head|decoder"
    r"|vocab_(transform|layer_norm|projector)|(generator|discriminator)_\w+)\."
)


class EmptyPoolingModel:
    def __init__(self, config: PreTrainedConfig, pipeline: Pipeline, text: PipelineText) -> None:
        """Raises StartupError."""
        self.pipeline = pipeline
        self.text = text
        self._config = config
        self._class = _model_class(config, has_head=not pipeline.modes)
        with as_refusal("transformers can't build the model from config.json"):
            self._modules = self.build(torch.float32)
            self._names = Names(self._modules)
        held = {name: tuple(each.shape) for name, each in self._modules.tensors.items()}
        self.shapes = held | pipeline.tensor_shapes()
        # It has no head that could be tied to its embedding.
        self.naming = Naming(embedding="", head="", rename=self._rename, is_unused=self._is_unused)

    @property
    def positions(self) -> int | None:
        """How many tokens it can take, if anything limits that."""
        positions = getattr(self._config, "max_position_embeddings", None)
        if not positions or positions < 0:
            return None
        # RoBERTa and its kin number their positions from after the padding token's id.
        embeddings = getattr(self._modules.outer.base_model, "embeddings", None)
        padding = getattr(getattr(embeddings, "position_embeddings", None), "padding_idx", None)
        return int(positions if padding is None else positions - padding - 1)

    def parameter_spec(self, dtype: torch.dtype) -> ParameterSpec:
        spec = self._modules.parameter_spec(dtype)
        in_float32 = {*spec.in_float32, *self.pipeline.tensor_shapes()}
        return replace(spec, shapes=self.shapes, in_float32=in_float32)

    def build(self, dtype: torch.dtype) -> Modules:
        """The tensors take no memory, and have no values."""
        arguments: dict[str, Any] = {}
        if "add_pooling_layer" in inspect.signature(self._class.__init__).parameters:
            arguments["add_pooling_layer"] = False
        config = copy.deepcopy(self._config)
        config.use_cache = False
        with torch.device("meta"):
            outer: PreTrainedModel = self._class._from_config(config, dtype=dtype, **arguments)
        return Modules(outer.eval(), is_whole=True)

    def _rename(self, name: str) -> str:
        if name in self.shapes:
            return name
        renamed = self._names.rename(_HOLDER.sub("", name))
        if renamed in self.shapes:
            return renamed
        # CrossEncoder held its transformer as `model` before it had modules.
        inner = self._names.rename(name.removeprefix("model."))
        return inner if inner in self.shapes else renamed

    def _is_unused(self, name: str) -> bool:
        return name not in self.shapes and bool(
            _LEFTOVER.match(name) or self._names.is_unused(name)
        )


@contextlib.contextmanager
def as_refusal(what_failed: str) -> Iterator[None]:
    """Hundreds of families' code can fail in any way. The operator gets one line."""
    try:
        yield
    except StartupError:
        raise
    except Exception as error:
        raise StartupError(f"{what_failed} ({one_line(error)})") from error


def _model_class(config: PreTrainedConfig, *, has_head: bool) -> type[PreTrainedModel]:
    family = config.model_type
    if has_head:
        name = modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES.get(family)
    elif config.is_encoder_decoder or family in _ENCODERS:
        name = _ENCODERS.get(family)
    else:
        name = modeling_auto.MODEL_MAPPING_NAMES.get(family)
    if not isinstance(name, str):
        task = "classify" if has_head else "embed"
        raise StartupError(f"a model of the type {family!r} can't {task} here")
    return getattr(transformers, name)  # type: ignore[no-any-return]
