"""Whose code runs a model, Tidegate's or transformers', and what follows from that."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from engine_worker.backends.released_config import essential_keys
from engine_worker.checkpoints.config import ModelConfig, read_config
from engine_worker.checkpoints.json_files import ConfigError, NotNativeError
from engine_worker.checkpoints.naming import USUAL_NAMING, Naming
from engine_worker.checkpoints.raw_config import read_raw_config
from engine_worker.checkpoints.rope import longest_context
from engine_worker.checkpoints.spec import CheckpointSpec
from engine_worker.checkpoints.tokenizer import TextSettings
from engine_worker.engines.interface import Context
from tidegate.runtime.worker_settings import WorkerSettings

if TYPE_CHECKING:
    from engine_worker.torch_engine.families.from_transformers.blueprint import Blueprint


@dataclass(frozen=True, slots=True)
class Architecture:
    for_engine: "ModelConfig | Blueprint"
    # If native code covers the model, this stands for it whichever code runs it.
    native: ModelConfig | None
    naming: Naming
    context: Context

    @property
    def implementation(self) -> str:
        return "native" if isinstance(self.for_engine, ModelConfig) else "transformers"

    @property
    def for_digest(self) -> ModelConfig | dict[str, Any]:
        config = self.native or self.for_engine
        if isinstance(config, ModelConfig):
            return config
        # A sidecar holds such a model's tensors under other names, so it can't share our fleet.
        return {"transformers": essential_keys(config.raw)}

    def spec(self, text: TextSettings) -> CheckpointSpec:
        shapes = self.for_engine.tensor_shapes()
        config = self.native or self.for_engine
        if isinstance(config, ModelConfig):
            return CheckpointSpec(shapes, config, text, self.naming)

        from engine_worker.torch_engine.families.from_transformers.config import read_spelled_out

        return CheckpointSpec(shapes, config.spelled_out, text, self.naming, read_spelled_out)


def read_architecture(
    folder: Path, settings: WorkerSettings, *, untie: bool = False
) -> Architecture:
    """`untie` overrules a config that ties the embeddings. Raises ConfigError or StartupError."""
    native = _native_config(folder, settings)
    if native and untie:
        native = dataclasses.replace(native, tie_word_embeddings=False)
    if native and (settings.model_impl != "transformers" or settings.engine == "simulated"):
        positions = native.max_position_embeddings
        context = Context(positions, longest_context(native.rope_scaling, positions))
        return Architecture(native, native, USUAL_NAMING, context)

    from engine_worker.torch_engine.families.from_transformers.blueprint import Blueprint

    blueprint = Blueprint(read_raw_config(folder), untie=untie)
    return Architecture(blueprint, native, blueprint.naming, blueprint.context)


def _native_config(folder: Path, settings: WorkerSettings) -> ModelConfig | None:
    """None for a model that is left to transformers."""
    try:
        return read_config(folder)
    except NotNativeError as error:
        if settings.engine == "simulated":
            raise ConfigError(f"with --engine simulated, {error}") from error
        if settings.model_impl == "native":
            raise ConfigError(f"with --model-impl native, {error}") from error
        return None
