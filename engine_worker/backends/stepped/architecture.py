"""Whose code runs a model, Tidegate's or transformers', and what follows from that."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import orjson

from engine_worker.backends.digest import native_form, transformers_form
from engine_worker.checkpoints.config import (
    ConfigError,
    ModelConfig,
    NotNativeError,
    longest_context,
    parse_config,
    read_raw_config,
    untied,
)
from engine_worker.checkpoints.naming import USUAL_NAMING, Naming
from engine_worker.checkpoints.spec import CheckpointSpec
from engine_worker.checkpoints.tokenizer import TextSettings
from engine_worker.engines.interface import Context
from tidegate.runtime.worker_settings import WorkerSettings

if TYPE_CHECKING:
    from engine_worker.torch_engine.families.from_transformers.empty_model import EmptyModel


@dataclass(frozen=True, slots=True)
class Architecture:
    for_engine: "ModelConfig | EmptyModel"
    # If native code covers the model, these stand for it whichever code runs it.
    for_updates: ModelConfig | dict[str, Any]
    for_digest: orjson.Fragment
    naming: Naming
    context: Context

    @property
    def implementation(self) -> str:
        return "native" if isinstance(self.for_engine, ModelConfig) else "transformers"

    def spec(self, text: TextSettings) -> CheckpointSpec:
        return CheckpointSpec(self.for_engine.tensor_shapes(), self.for_updates, text, self.naming)


def read_architecture(
    folder: Path, settings: WorkerSettings, *, untie: bool = False
) -> Architecture:
    """`untie` overrules a config that ties the embeddings. Raises ConfigError or StartupError."""
    stated = read_raw_config(folder)
    raw = untied(stated) if untie else stated
    native = _native_config(raw, settings)
    for_digest = native_form(native, raw) if native else transformers_form(stated, untie=untie)
    if native and (settings.model_impl != "transformers" or settings.engine == "simulated"):
        positions = native.max_position_embeddings
        context = Context(positions, longest_context(native.rope_scaling, positions))
        return Architecture(native, native, for_digest, USUAL_NAMING, context)

    from engine_worker.torch_engine.families.from_transformers.empty_model import EmptyModel

    empty_model = EmptyModel(raw)
    return Architecture(
        empty_model, native or raw, for_digest, empty_model.naming, empty_model.context
    )


def _native_config(raw: dict[str, Any], settings: WorkerSettings) -> ModelConfig | None:
    """None for a model that is left to transformers."""
    try:
        return parse_config(raw)
    except NotNativeError as error:
        if settings.engine == "simulated":
            raise ConfigError(f"with --engine simulated, {error}") from error
        if settings.model_impl == "native":
            raise ConfigError(f"with --model-impl native, {error}") from error
        return None
