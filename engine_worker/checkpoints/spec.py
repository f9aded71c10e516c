"""What an update must match: the model's tensors by name and shape, its config and its text."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from engine_worker.checkpoints.config import ConfigError, ModelConfig, read_raw_config
from engine_worker.checkpoints.config_differences import config_differences
from engine_worker.checkpoints.naming import USUAL_NAMING, Naming
from engine_worker.checkpoints.tensor import WeightsError
from engine_worker.checkpoints.text_differences import text_differences
from engine_worker.checkpoints.tokenizer import TextSettings

_TEXT_ADVICE = (
    "an update replaces tensors only. To serve these tensors with the fleet's tokenizer, template "
    "and defaults, give a folder with only the safetensors and config.json. To serve them with "
    "their own, start workers on this checkpoint: `tidegate serve --fresh`, or another --fleet"
)


@dataclass(frozen=True, slots=True)
class CheckpointSpec:
    shapes: dict[str, tuple[int, ...]]
    config: ModelConfig | dict[str, Any]  # config.json itself, unless native code covers the model
    text: TextSettings
    naming: Naming = USUAL_NAMING
    on_vllm: bool = False
    vision: frozenset[str] = frozenset()  # those of `shapes` that only images need
    # Tensors whose names begin with one of these and a dot are stored in that subfolder.
    module_folders: Mapping[str, str] = field(default_factory=dict)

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
            update = read_raw_config(folder)
            differences = config_differences(update, self.config, on_vllm=self.on_vllm)
        except ConfigError as error:
            raise WeightsError(str(error)) from error
        for name, theirs, ours in differences:
            if name.endswith("tie_word_embeddings") and theirs and self._has_own_head(folder):
                continue
            raise WeightsError(
                f"{folder / 'config.json'} has {name} {theirs}, but the model has "
                f"{ours}; an update replaces tensors only"
            )

    def _has_own_head(self, folder: Path) -> bool:
        """Whether a folder whose config says "tied" holds an untied model, or some of one."""
        naming = self.naming
        if naming.embedding not in self.shapes:
            return False
        names = set(map(naming.rename, _tensor_names(folder)))
        return naming.head in names or naming.embedding not in names


def _tensor_names(folder: Path) -> set[str]:
    names: set[str] = set()
    for path in filter(Path.is_file, folder.glob("*.safetensors")):
        # Whoever reads the tensors reports a file that is damaged.
        with contextlib.suppress(OSError, SafetensorError), safe_open(path, "numpy") as file:
            names.update(file.keys())
    return names
