"""What an update must match: the model's tensors by name and shape, and its config."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import orjson

from engine_worker.checkpoints.config import ConfigError, ModelConfig, read_config
from engine_worker.checkpoints.tensor import WeightsError

# Keys of a config.json that say how it was saved or trained, and decide no arithmetic.
_INCIDENTAL = frozenset(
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
    # Raw for an architecture that only vLLM knows.
    config: ModelConfig | dict[str, Any]

    def check_config(self, folder: Path) -> None:
        try:
            offered, live = self._comparable(folder)
        except ConfigError as error:
            raise WeightsError(str(error)) from error
        for name in {**live, **offered}:
            if offered.get(name) != live.get(name):
                raise WeightsError(
                    f"{folder / 'config.json'} has {name} {offered.get(name)}, but the model has "
                    f"{live.get(name)}; an update replaces tensors only"
                )

    def _comparable(self, folder: Path) -> tuple[dict[str, Any], dict[str, Any]]:
        live = self.config
        if isinstance(live, dict):
            return read_raw_config(folder), live
        offered = read_config(folder)
        if (
            live.rope_scaling.get("rope_type") != "yarn"
        ):  # only YaRN computes with the context's length
            offered = dataclasses.replace(
                offered, max_position_embeddings=live.max_position_embeddings
            )
        return dataclasses.asdict(offered), dataclasses.asdict(live)


def read_raw_config(folder: Path) -> dict[str, Any]:
    path = folder / "config.json"
    try:
        return _essential(dict(orjson.loads(path.read_bytes())))
    except (OSError, ValueError, TypeError) as error:
        raise ConfigError(f"can't read {path}: {error}") from error


def _essential(config: dict[str, Any]) -> dict[str, Any]:
    return {
        name: _essential(value) if isinstance(value, dict) else value
        for name, value in config.items()
        if name not in _INCIDENTAL and value is not None
    }
