"""Rotary position embeddings, with the scalings that stretch a model's context."""

import math
from typing import Any

import torch
from torch import Tensor

from engine_worker.checkpoints.config import ModelConfig


class Rope:
    def __init__(self, config: ModelConfig, device: torch.device) -> None:
        # Float32 throughout, as in training: exact angles would differ from those the model learned.
        exponents = torch.arange(0, config.head_dim, 2, dtype=torch.float32) / config.head_dim
        frequencies = 1.0 / config.rope_theta**exponents
        scaling = config.rope_scaling
        self._gain = 1.0
        match scaling.get("rope_type"):
            case "linear":
                frequencies = frequencies / scaling["factor"]
            case "llama3":
                frequencies = _stretch(
                    frequencies, scaling["factor"], _llama3_share(frequencies, config)
                )
            case "yarn":
                factor = scaling.get("factor") or config.max_position_embeddings / _trained_length(
                    config
                )
                frequencies = _stretch(frequencies, factor, _yarn_share(config))
                self._gain = _yarn_gain(factor, scaling)
        self._frequencies = frequencies.to(device)

    def turns(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Cosines and sines, each float32 [tokens, head_dim / 2]."""
        angles = positions[:, None] * self._frequencies
        if self._gain == 1.0:
            return angles.cos(), angles.sin()
        return angles.cos() * self._gain, angles.sin() * self._gain


def _trained_length(config: ModelConfig) -> int:
    return int(
        config.rope_scaling.get("original_max_position_embeddings")
        or config.max_position_embeddings
    )


def _stretch(frequencies: Tensor, factor: float, share: Tensor) -> Tensor:
    """Slow each frequency by `factor` where its `share` is 1, and leave it where that is 0."""
    return frequencies / factor * share + frequencies * (1 - share)


def _llama3_share(frequencies: Tensor, config: ModelConfig) -> Tensor:
    low, high = config.rope_scaling["low_freq_factor"], config.rope_scaling["high_freq_factor"]
    revolutions = frequencies * (_trained_length(config) / math.tau)
    share: Tensor = (high - revolutions) / max(high - low, 1e-9)
    return share.clamp(0, 1)


def _yarn_share(config: ModelConfig) -> Tensor:
    def pair_that_turns(revolutions: float) -> float:
        wavelength = _trained_length(config) / revolutions
        return config.head_dim / 2 * math.log(wavelength / math.tau, config.rope_theta)

    first = pair_that_turns(config.rope_scaling.get("beta_fast") or 32)
    last = pair_that_turns(config.rope_scaling.get("beta_slow") or 1)
    if config.rope_scaling.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, config.head_dim - 1)
    return ((torch.arange(config.head_dim // 2) - first) / (last - first or 1e-3)).clamp(0, 1)


def _yarn_gain(factor: float, scaling: dict[str, Any]) -> float:
    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    if scaling.get("attention_factor") is not None:
        return float(scaling["attention_factor"])
    if scaling.get("mscale") and scaling.get("mscale_all_dim"):
        return gain(scaling["mscale"]) / gain(scaling["mscale_all_dim"])
    return gain(1)
