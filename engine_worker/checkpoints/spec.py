"""What an update must match: the model's tensors by name and shape, its config and its traits."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import orjson

from engine_worker.checkpoints.config import ConfigError, ModelConfig, read_config
from engine_worker.checkpoints.tensor import WeightsError
from engine_worker.checkpoints.tokenizer import TextSettings, text_differences

# Keys of a config.json that say how it was saved or trained, and decide no arithmetic.
_INCIDENTAL_KEYS = frozenset(
    {
        "_name_or_path",
        "attention_dropout",
        "bos_token_id",
        "dtype",
        "eos_token_id",
        "initializer_range",
        "output_router_logits",
        "pad_token_id",
        "router_aux_loss_coef",
        "torch_dtype",
        "transformers_version",
        "use_cache",
    }
)


@dataclass(frozen=True, slots=True)
class CheckpointSpec:
    shapes: dict[str, tuple[int, ...]]
    # For an architecture that only vLLM knows, this is what `read_raw_config` gives.
    config: ModelConfig | dict[str, Any]
    text: TextSettings

    def check_text(self, folder: Path) -> None:
        """Raises WeightsError if the weights in `folder` expect other prompts or sampling."""
        try:
            difference = text_differences(folder, self.text)
        except ConfigError as error:
            raise WeightsError(str(error)) from error
        except (ValueError, KeyError, TypeError) as error:
            raise WeightsError(
                f"can't read the tokenizer's files in {folder}: {error!r}"
            ) from error
        if difference:
            raise WeightsError(f"{folder} has {difference}; an update replaces tensors only")

    def check_config(self, folder: Path) -> None:
        """Raises WeightsError if the config in `folder` describes another model."""
        try:
            offered, live = self._comparable_configs(folder)
        except ConfigError as error:
            raise WeightsError(str(error)) from error
        for name in live | offered:
            if offered.get(name) != live.get(name):
                raise WeightsError(
                    f"{folder / 'config.json'} has {name} {offered.get(name)}, but the model has "
                    f"{live.get(name)}; an update replaces tensors only"
                )

    def _comparable_configs(self, folder: Path) -> tuple[dict[str, Any], dict[str, Any]]:
        live = self.config
        if isinstance(live, dict):
            return read_raw_config(folder), live

        offered = read_config(folder)
        # Only YaRN computes with the length of the context. Without it, a checkpoint that states
        # another length is still the same model.
        if live.rope_scaling.get("rope_type") != "yarn":
            live_length = live.max_position_embeddings
            offered = dataclasses.replace(offered, max_position_embeddings=live_length)
        return dataclasses.asdict(offered), dataclasses.asdict(live)


def read_raw_config(folder: Path) -> dict[str, Any]:
    """The config.json of any architecture, without the keys that are null or incidental."""
    path = folder / "config.json"
    try:
        config = dict(orjson.loads(path.read_bytes()))
        return _essential_keys(config)
    except (OSError, ValueError, TypeError) as error:
        raise ConfigError(f"can't read {path}: {error}") from error


def _essential_keys(config: dict[str, Any]) -> dict[str, Any]:
    essential = {}
    for name, value in config.items():
        if name in _INCIDENTAL_KEYS or value is None:
            continue
        essential[name] = _essential_keys(value) if isinstance(value, dict) else value
    return essential
