"""The Llama-family decoder: Llama, Mistral, Qwen2 and Qwen3 differ only in their config."""

from typing import Protocol, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from engine_worker.checkpoints.config import EMBEDDING, FINAL_NORM, LM_HEAD, ModelConfig
from engine_worker.engines.torch.batch import Batch
from engine_worker.engines.torch.families.rope import Rope
from engine_worker.engines.torch.parameters.base import Parameters
from engine_worker.engines.torch.parameters.packed import PackedMatrix


class Kernels(Protocol):
    """The operators of one step. Only a product with a `PackedMatrix` goes around them."""

    def project(self, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """As `F.linear`."""

    def add_norm(self, residual: Tensor, update: Tensor | None, weight: Tensor) -> Tensor:
        """Add `update` to `residual` in place, and return the RMS norm of the sum."""

    def attend(self, layer: int, qkv: Tensor, head_norms: tuple[Tensor, Tensor] | None) -> Tensor:
        """Norm and rotate `qkv` in place, store its keys and values in the pool, and attend.

        `qkv` is [rows, (heads + 2 * kv_heads) * head_dim], and the result is
        [rows, heads * head_dim]. `head_norms` has the weights of the query norm and the key norm.
        """

    def activate(self, gate_up: Tensor) -> Tensor:
        """SiLU of each row's first half, times its second half."""


class Executor(Protocol):
    """A way to run the model over a KV pool of `Llama.pool_shape`.

    Each executor decides the order of the values within a block.
    """

    def run(self, batch: Batch) -> Tensor:
        """The final hidden states of `batch.outputs`, valid until the next call."""


class Llama:
    def __init__(self, config: ModelConfig, parameters: Parameters, device: torch.device) -> None:
        self.config = config
        self.device = device
        self.dtype = parameters.dtype
        self.rope = Rope(config, device)
        self._live = parameters.live

    def forward(self, tokens: Tensor, outputs: Tensor | None, kernels: Kernels) -> Tensor:
        """The final hidden states of the rows `outputs`, or of all rows."""
        last_layer = self.config.num_hidden_layers - 1
        residual = F.embedding(tokens, self._tensor(EMBEDDING)).to(self.dtype)  # [rows, hidden]
        # The output of the last attention or MLP, which the next norm adds to the residual.
        update = None
        for layer in range(self.config.num_hidden_layers):
            prefix = f"model.layers.{layer}."

            attention_norm = self._tensor(prefix + "input_layernorm.weight")
            hidden = kernels.add_norm(residual, update, attention_norm)
            qkv = self._project(kernels, hidden, prefix + "self_attn.qkv_proj")
            attended = kernels.attend(layer, qkv, self._head_norms(prefix))
            if outputs is not None and layer == last_layer:
                # All of the KV is stored by now, so only the output rows need the remaining work.
                attended = attended[outputs]
                residual = residual[outputs]
                if len(outputs) == 0:
                    return residual
            update = self._project(kernels, attended, prefix + "self_attn.o_proj")

            mlp_norm = self._tensor(prefix + "post_attention_layernorm.weight")
            hidden = kernels.add_norm(residual, update, mlp_norm)
            # A name for the product, the widest tensor of a step, would keep it in memory longer.
            activated = kernels.activate(
                self._project(kernels, hidden, prefix + "mlp.gate_up_proj")
            )
            update = self._project(kernels, activated, prefix + "mlp.down_proj")
        return kernels.add_norm(residual, update, self._tensor(FINAL_NORM))

    def logits(self, hidden: Tensor) -> Tensor:
        """Float32 [rows, vocab_size]."""
        head = self._live[LM_HEAD]
        if isinstance(head, PackedMatrix):
            return head.project(hidden)
        if hidden.is_cuda and hidden.dtype != torch.float32:
            # Rounding a logit to bfloat16 would move its probability by up to 6% and make ties
            # common, so the product itself comes out in float32.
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
        if bias is not None:
            product.add_(bias)
        return product

    def _head_norms(self, prefix: str) -> tuple[Tensor, Tensor] | None:
        if not self.config.qk_norm:
            return None
        query_norm = self._tensor(prefix + "self_attn.q_norm.weight")
        key_norm = self._tensor(prefix + "self_attn.k_norm.weight")
        return query_norm, key_norm

    def _tensor(self, name: str) -> Tensor:
        """A parameter that is never packed."""
        return cast("Tensor", self._live[name])
