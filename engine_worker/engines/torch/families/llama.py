"""The Llama-family decoder: Llama, Mistral, Qwen2 and Qwen3 differ only in their config."""

from typing import Protocol, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from engine_worker.checkpoints.config import EMBEDDING, FINAL_NORM, LM_HEAD, ModelConfig
from engine_worker.engines.torch.batch import Batch
from engine_worker.engines.torch.families.rope import Rope
from engine_worker.engines.torch.parameters.live import Parameters
from engine_worker.engines.torch.parameters.packed import PackedMatrix


class Kernels(Protocol):
    """One step's arithmetic, less the products with packed matrices."""

    def project(self, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """As `F.linear`."""

    def add_norm(self, residual: Tensor, update: Tensor | None, weight: Tensor) -> Tensor:
        """Add `update` to `residual` in place, and return the RMS norm of the sum."""

    def attend(self, layer: int, qkv: Tensor, head_norms: tuple[Tensor, Tensor] | None) -> Tensor:
        """Norm and rotate in place, store the keys and values, and attend: [rows, heads * head_dim]."""

    def activate(self, gate_up: Tensor) -> Tensor:
        """SiLU of each row's first half, times its second half."""


class Executor(Protocol):
    """A way to run the model over a KV pool of `Llama.pool_shape`. The order within a block is its own."""

    def run(self, batch: Batch) -> Tensor:
        """The final hidden states of `batch.outputs`, valid until the next call."""


class Llama:
    def __init__(self, config: ModelConfig, weights: Parameters, device: torch.device) -> None:
        self.config = config
        self.device = device
        self.dtype = weights.dtype
        self.rope = Rope(config, device)
        self._live = weights.live

    def forward(self, tokens: Tensor, outputs: Tensor | None, kernels: Kernels) -> Tensor:
        """The final hidden states of the rows `outputs`, or of all rows."""
        residual = F.embedding(tokens, self._tensor(EMBEDDING)).to(self.dtype)  # [rows, hidden]
        update = None
        for layer in range(self.config.num_hidden_layers):
            at = f"model.layers.{layer}."
            hidden = kernels.add_norm(residual, update, self._tensor(at + "input_layernorm.weight"))
            qkv = self._project(kernels, hidden, at + "self_attn.qkv_proj")
            attended = kernels.attend(layer, qkv, self._head_norms(at))
            if outputs is not None and layer == self.config.num_hidden_layers - 1:
                # All of the KV is stored by now, so the other rows have nothing left to give.
                attended, residual = attended[outputs], residual[outputs]
                if not len(outputs):
                    return residual
            update = self._project(kernels, attended, at + "self_attn.o_proj")
            hidden = kernels.add_norm(
                residual, update, self._tensor(at + "post_attention_layernorm.weight")
            )
            inner = kernels.activate(self._project(kernels, hidden, at + "mlp.gate_up_proj"))
            update = self._project(kernels, inner, at + "mlp.down_proj")
        return kernels.add_norm(residual, update, self._tensor(FINAL_NORM))

    def logits(self, hidden: Tensor) -> Tensor:
        """Float32 [rows, vocabulary]."""
        head = self._live[LM_HEAD]
        if isinstance(head, PackedMatrix):
            return head.project(hidden)
        if hidden.is_cuda and hidden.dtype != torch.float32:
            # Rounding a logit to bfloat16 would move its probability by up to 6%, and make ties common.
            return torch.mm(hidden, head.T, out_dtype=torch.float32)
        return F.linear(hidden, head).float()

    def pool_shape(self, slots: int) -> tuple[int, int, int, int]:
        """[layers, slots, key heads then value heads, head_dim]"""
        config = self.config
        return config.num_hidden_layers, slots, 2 * config.num_key_value_heads, config.head_dim

    def _project(self, kernels: Kernels, rows: Tensor, name: str) -> Tensor:
        weight = self._live[name + ".weight"]
        bias = cast("Tensor | None", self._live.get(name + ".bias"))
        if not isinstance(weight, PackedMatrix):
            return kernels.project(rows, weight, bias)
        product = weight.project(rows)
        return product if bias is None else product.add_(bias)

    def _head_norms(self, at: str) -> tuple[Tensor, Tensor] | None:
        if not self.config.qk_norm:
            return None
        return self._tensor(at + "self_attn.q_norm.weight"), self._tensor(
            at + "self_attn.k_norm.weight"
        )

    def _tensor(self, name: str) -> Tensor:
        return cast("Tensor", self._live[name])
