"""What an update must match: the model's tensors by name and shape, its config and its traits."""

import contextlib
import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from engine_worker.checkpoints.config import ConfigError, ModelConfig, read_config
from engine_worker.checkpoints.naming import USUAL_NAMING, Naming
from engine_worker.checkpoints.raw_config import UNKNOWN, comparable_settings, read_raw_config
from engine_worker.checkpoints.rope import comparable_rope
from engine_worker.checkpoints.tensor import WeightsError
from engine_worker.checkpoints.tokenizer import TextSettings, text_differences

_TEXT_ADVICE = (
    "an update replaces tensors only. To serve these tensors with the fleet's tokenizer, template "
    "and defaults, give a folder with only the safetensors and config.json. To serve them with "
    "their own, start workers on this checkpoint: `tidegate serve --fresh`, or another --fleet"
)


@dataclass(frozen=True, slots=True)
class CheckpointSpec:
    shapes: dict[str, tuple[int, ...]]
    # For an architecture that `read_config` doesn't know, this is what `read_settings` gives.
    config: ModelConfig | dict[str, Any]
    text: TextSettings
    naming: Naming = USUAL_NAMING
    read_settings: Callable[[Path], dict[str, Any]] = read_raw_config  # raises ConfigError

    def check_text(self, folder: Path) -> None:
        """Raises WeightsError if the weights in `folder` expect other prompts or sampling."""
        try:
            difference = text_differences(folder, self.text)
        except ConfigError as error:
            raise WeightsError(str(error)) from error
        if difference:
            raise WeightsError(f"{folder} has {difference}; {_TEXT_ADVICE}")

    def check_config(self, folder: Path) -> None:
        """Raises WeightsError if the config in `folder` describes another model."""
        try:
            offered, live = self._comparable_configs(folder)
        except ConfigError as error:
            raise WeightsError(str(error)) from error
        for name in live | offered:
            theirs = offered.get(name)
            ours = live.get(name)
            if theirs == ours or UNKNOWN in (theirs, ours):
                continue
            if name.endswith("tie_word_embeddings") and theirs and self._has_own_head(folder):
                continue
            raise WeightsError(
                f"{folder / 'config.json'} has {name} {theirs}, but the model has "
                f"{ours}; an update replaces tensors only"
            )

    def _comparable_configs(self, folder: Path) -> tuple[dict[str, Any], dict[str, Any]]:
        if isinstance(self.config, ModelConfig):
            return _comparable_fields(read_config(folder)), _comparable_fields(self.config)
        return comparable_settings(self.read_settings(folder)), comparable_settings(self.config)

    def _has_own_head(self, folder: Path) -> bool:
        """Whether a folder whose config says "tied" holds an untied model, or a part of one."""
        naming = self.naming
        if naming.embedding not in self.shapes:
            return False
        names = set(map(naming.rename, _tensor_names(folder)))
        return naming.head in names or naming.embedding not in names


def _comparable_fields(config: ModelConfig) -> dict[str, Any]:
    fields = dataclasses.asdict(config)
    fields["rope_scaling"] = comparable_rope(config.rope_scaling, config.max_position_embeddings)
    # Only YaRN computes with the length of the context. Without it, a checkpoint that states
    # another length is still the same model.
    if config.rope_scaling.get("rope_type") != "yarn":
        fields["max_position_embeddings"] = UNKNOWN
    return fields


def _tensor_names(folder: Path) -> set[str]:
    names: set[str] = set()
    for path in filter(Path.is_file, folder.glob("*.safetensors")):
        # Whoever reads the tensors reports a file that is damaged.
        with contextlib.suppress(OSError, SafetensorError), safe_open(path, "numpy") as file:
            names.update(file.keys())
    return names
