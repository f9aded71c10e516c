"""What an executor needs of a model, and what it gives the model for a step."""

import functools
from typing import NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from engine_worker.torch_engine.batch import Batch
from engine_worker.torch_engine.layers import Layers


class Angles:
    """RoPE's cosines and sines for a step's rows, each float32 [rows, head_dim / 2]."""

    def __init__(self, cos: Tensor, sin: Tensor, dtype: torch.dtype) -> None:
        self.cos = cos
        self.sin = sin
        self._dtype = dtype

    @functools.cached_property
    def for_whole_heads(self) -> tuple[Tensor, Tensor]:
        """Each [rows, 1, head_dim], so that a head rotates as head * cos + swapped_halves * sin."""
        cos = torch.cat([self.cos, self.cos], 1)
        sin = torch.cat([-self.sin, self.sin], 1)
        return cos[:, None].to(self._dtype), sin[:, None].to(self._dtype)


class Rotation(NamedTuple):
    """What is done to queries and keys before attention, for a model that leaves it to a kernel."""

    angles: Angles
    head_norms: tuple[Tensor, Tensor] | None  # the weights of the query norm and the key norm
    eps: float


class Kernels(Protocol):
    """The operators of one step. Of them, a model from transformers uses only `attend`."""

    batch: Batch  # an empty one while a CUDA graph is captured
    positions: Tensor  # `batch.positions`, on the device
    states: tuple[Tensor, ...]  # [slots, *shape] for each of `Model.states`

    def attend(
        self, layer: int, qkv: Tensor, rotation: Rotation | None = None, sinks: Tensor | None = None
    ) -> Tensor:
        """Rotate `qkv` in place, store its keys and values in the pool, and attend.

        `qkv` is [rows, (heads + 2 * kv_heads) * head_dim], and the result is
        [rows, heads * head_dim]. A head's sink is a score that takes its share of the softmax, and
        has no value.
        """

    def project(self, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """As `F.linear`."""

    def add_norm(
        self, residual: Tensor, update: Tensor | None, weight: Tensor, eps: float
    ) -> Tensor:
        """Add `update` to `residual` in place, and return the RMS norm of the sum."""

    def activate(self, gate_up: Tensor) -> Tensor:
        """SiLU of each row's first half, times its second half."""


class LatentKernels(Kernels, Protocol):
    """Start-up gives a model with latent attention no other kind."""

    def attend_to_latents(
        self, layer: int, queries: Tensor, latents: Tensor, matrices: Tensor, sinks: Tensor | None
    ) -> Tensor:
        """Store `latents`, [rows, 1, head_dim], and attend as kernels/latent.py describes.

        `queries` is [rows, heads, key width], and the result is [rows, heads, value width].
        `matrices` is [heads, the key's rows then the value's, latent width].
        """


class Model(Layers, Protocol):
    vocab_size: int

    def forward(self, tokens: Tensor, outputs: Tensor | None, kernels: Kernels) -> Tensor:
        """The final hidden states of the rows `outputs`, or of all rows."""

    def logits(self, hidden: Tensor) -> Tensor:
        """Float32 [rows, vocab_size]."""


class Executor(Protocol):
    """A way to run a model over a `Pool`.

    Each executor decides the order of the values within a block.
    """

    def run(self, batch: Batch) -> Tensor:
        """The final hidden states of `batch.outputs`, valid until the next call."""


def float32_logits(hidden: Tensor, head: Tensor) -> Tensor:
    """`hidden` is [rows, width], and `head` is [vocab_size, width]."""
    if hidden.is_cuda and hidden.dtype != torch.float32:
        # Rounding a logit to bfloat16 would move its probability by up to 6% and make ties
        # common, so the product itself comes out in float32.
        return torch.mm(hidden, head.T, out_dtype=torch.float32)
    return F.linear(hidden, head).float()
