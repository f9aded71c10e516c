"""What each layer of a model keeps of a sequence."""

from typing import NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor


class AttentionShape(NamedTuple):
    heads: int
    kv_heads: int
    head_dim: int


# Layers of one kind read the same places in their caches, so a step works those out once.
LayerKind = tuple[AttentionShape, int | None]


class LayerAttention(NamedTuple):
    """What one layer keeps of a token, and how it turns queries and keys into weights."""

    shape: AttentionShape
    scale: float
    window: int | None = None  # how many tokens a row sees, itself included
    softcap: float | None = None  # a score becomes softcap * tanh(score / softcap)
    has_sinks: bool = False
    shares: int | None = None  # the earlier layer whose keys and values it reads, storing none
    is_latent: bool = False  # its one key head is a latent, which serves as the value too
    both_ways: bool = False  # whether the tokens of an `Image.both_ways` run all see each other

    @property
    def kind(self) -> LayerKind:
        return self.shape, self.window

    @property
    def token_shape(self) -> tuple[int, int]:
        """In its cache: [key heads then value heads, head_dim]."""
        _, kv_heads, head_dim = self.shape
        return (1 if self.is_latent else 2 * kv_heads), head_dim


class StateShape(NamedTuple):
    """One tensor of one sequence's recurrent state."""

    shape: tuple[int, ...]
    dtype: torch.dtype


class Layers(Protocol):
    """As much of a model as its pool depends on."""

    device: torch.device
    dtype: torch.dtype
    attention: tuple[LayerAttention, ...]  # one for each call of attention, in order
    states: tuple[StateShape, ...]  # of its recurrent layers


def widened(heads: Tensor, width: int) -> Tensor:
    """With zeros at the end of each head."""
    missing = width - heads.shape[-1]
    return F.pad(heads, (0, missing)) if missing else heads
