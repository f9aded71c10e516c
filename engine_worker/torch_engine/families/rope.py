"""Rotary position embeddings, with the scalings that stretch a model's context."""

import math
from typing import Any

import torch
from torch import Tensor

from engine_worker.checkpoints.config import ModelConfig


class Rope:
    def __init__(self, config: ModelConfig, device: torch.device) -> None:
        # The model was trained on angles computed in float32. More exact ones would differ from
        # those that it learned, so this uses float32 throughout.
        exponents = torch.arange(0, config.head_dim, 2, dtype=torch.float32) / config.head_dim
        frequencies = 1.0 / config.rope_theta**exponents  # [head_dim / 2]
        scaling = config.rope_scaling
        self._gain = 1.0
        match scaling.get("rope_type"):
            case "linear":
                frequencies = frequencies / scaling["factor"]
            case "llama3":
                factor = scaling["factor"]
                frequencies = _stretch(frequencies, factor, _llama3_share(frequencies, config))
            case "yarn":
                factor = scaling.get("factor")
                if not factor:
                    factor = config.max_position_embeddings / _trained_length(config)
                frequencies = _stretch(frequencies, factor, _yarn_share(config))
                self._gain = _yarn_gain(factor, scaling)
        self._frequencies = frequencies.to(device)

    def cos_sin(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Cosines and sines, each float32 [tokens, head_dim / 2]."""
        angles = positions[:, None] * self._frequencies
        if self._gain == 1.0:
            return angles.cos(), angles.sin()
        return angles.cos() * self._gain, angles.sin() * self._gain


def _trained_length(config: ModelConfig) -> int:
    """The length of the context before it was stretched."""
    original = config.rope_scaling.get("original_max_position_embeddings")
    return int(original or config.max_position_embeddings)


def _stretch(frequencies: Tensor, factor: float, share: Tensor) -> Tensor:
    """Slow each frequency by `factor` where its `share` is 1, and leave it where that is 0."""
    return frequencies / factor * share + frequencies * (1 - share)


def _llama3_share(frequencies: Tensor, config: ModelConfig) -> Tensor:
    """A ramp over the number of revolutions that each frequency makes in the trained context."""
    low = config.rope_scaling["low_freq_factor"]
    high = config.rope_scaling["high_freq_factor"]
    revolutions = frequencies * (_trained_length(config) / math.tau)
    share: Tensor = (high - revolutions) / max(high - low, 1e-9)
    return share.clamp(0, 1)


def _yarn_share(config: ModelConfig) -> Tensor:
    """A ramp over the frequencies' indices, from the fast ones to the slow ones."""
    scaling = config.rope_scaling
    first = _frequency_index(config, revolutions=scaling.get("beta_fast") or 32)
    last = _frequency_index(config, revolutions=scaling.get("beta_slow") or 1)
    if scaling.get("truncate", True):
        first = math.floor(first)
        last = math.ceil(last)
    first = max(first, 0)
    last = min(last, config.head_dim - 1)

    ramp_length = (last - first) or 1e-3
    indices = torch.arange(config.head_dim // 2)
    return ((indices - first) / ramp_length).clamp(0, 1)


def _frequency_index(config: ModelConfig, revolutions: float) -> float:
    """The fractional index of the frequency that makes `revolutions` in the trained context."""
    wavelength = _trained_length(config) / revolutions
    return config.head_dim / 2 * math.log(wavelength / math.tau, config.rope_theta)


def _yarn_gain(factor: float, scaling: dict[str, Any]) -> float:
    """The factor by which YaRN scales the cosines and sines, to sharpen attention."""

    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    if scaling.get("attention_factor") is not None:
        return float(scaling["attention_factor"])
    if scaling.get("mscale") and scaling.get("mscale_all_dim"):
        return gain(scaling["mscale"]) / gain(scaling["mscale_all_dim"])
    return gain(1)
