"""Whose code runs a model, Tidegate's or transformers', and what follows from that."""

from dataclasses import dataclass, replace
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
from engine_worker.checkpoints.files import PROCESSOR_FILES, stored_tensors
from engine_worker.checkpoints.library import one_line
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
    raw: dict[str, Any]  # the config, as the engine takes it
    vision_tensors: frozenset[str] = frozenset()
    no_images: str | None = None  # why only the text of a multimodal model is served

    @property
    def implementation(self) -> str:
        return "native" if isinstance(self.for_engine, ModelConfig) else "transformers"

    def spec(self, text: TextSettings) -> CheckpointSpec:
        shapes = self.for_engine.tensor_shapes()
        return CheckpointSpec(
            shapes, self.for_updates, text, self.naming, vision=self.vision_tensors
        )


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
        return Architecture(native, native, for_digest, USUAL_NAMING, context, raw)

    from engine_worker.torch_engine.families.from_transformers.empty_model import EmptyModel

    empty_model = EmptyModel(raw)
    return Architecture(
        empty_model, native or raw, for_digest, empty_model.naming, empty_model.context, raw
    )


def with_images(of_text: Architecture, folder: Path, settings: WorkerSettings) -> Architecture:
    """With the vision tower of a model that has one, or else with the reason against that."""
    if isinstance(of_text.for_engine, ModelConfig) or not of_text.for_engine.is_multimodal:
        return of_text
    if settings.language_model_only:
        return replace(of_text, no_images="its workers have --language-model-only")
    if not any(folder.glob(PROCESSOR_FILES)):
        return replace(of_text, no_images="its checkpoint has no preprocessor_config.json")

    from engine_worker.torch_engine.families.from_transformers.empty_model import EmptyModel
    from engine_worker.torch_engine.families.from_transformers.image_processor import ImageProcessor

    try:
        whole = EmptyModel(of_text.raw, ImageProcessor(folder))
        stored = {whole.naming.rename(tensor.name) for tensor in stored_tensors(folder)}
    except Exception as error:  # whatever it is, the text can still be served
        cause = one_line(error)
        return replace(of_text, no_images=f"its processor or vision tower can't be run ({cause})")
    if stored.isdisjoint(whole.vision_tensors):
        return replace(of_text, no_images="its checkpoint has no vision tower")
    return replace(
        of_text, for_engine=whole, naming=whole.naming, vision_tensors=whole.vision_tensors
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
