"""The operators that the plain path and the CPU's fast path share. None touches the KV pool."""

import torch
import torch.nn.functional as F
from torch import Tensor

from engine_worker.engines.torch.batch import Batch
from engine_worker.engines.torch.families.llama import Llama
from engine_worker.engines.torch.transfer import upload


class RowOperators:
    """The part of `Kernels` that treats each row by itself."""

    def __init__(self, model: Llama, batch: Batch) -> None:
        self._config = model.config
        positions = upload(batch.positions, model.device)
        cos, sin = model.rope.cos_sin(positions)
        # Each is [rows, 1, head_dim], so that a head rotates as head * cos + swapped_halves * sin.
        self._cos = torch.cat([cos, cos], 1)[:, None].to(model.dtype)
        self._sin = torch.cat([-sin, sin], 1)[:, None].to(model.dtype)

    def project(self, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return F.linear(rows, weight, bias)

    def add_norm(self, residual: Tensor, update: Tensor | None, weight: Tensor) -> Tensor:
        if update is not None:
            residual.add_(update)
        return torch.rms_norm(residual, weight.shape, weight, self._config.rms_norm_eps)

    def activate(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, 1)
        return F.silu(gate).mul_(up)

    def rotate(self, qkv: Tensor, head_norms: tuple[Tensor, Tensor] | None) -> None:
        """Norm and rotate the queries and keys, in place."""
        config = self._config
        first_key_head = config.num_attention_heads
        first_value_head = first_key_head + config.num_key_value_heads
        heads = torch.unflatten(qkv, 1, (-1, config.head_dim))
        queries_and_keys = heads[:, :first_value_head]
        if head_norms:
            query_norm, key_norm = head_norms
            queries, keys = queries_and_keys.tensor_split([first_key_head], 1)
            queries.copy_(self.add_norm(queries, None, query_norm))
            keys.copy_(self.add_norm(keys, None, key_norm))
        swapped_halves = queries_and_keys.roll(config.head_dim // 2, 2)
        queries_and_keys.mul_(self._cos).addcmul_(swapped_halves, self._sin)


class Prefill:
    """Attention for one chunk of several rows, whose context ends with those rows."""

    def __init__(self, model: Llama, rows: slice, context_length: int, window: int | None) -> None:
        self.rows = rows
        row_count = rows.stop - rows.start
        earlier_tokens = context_length - row_count
        # Torch's own causal mask is right only if the context is the chunk itself and the window
        # hides none of it. Any other chunk needs its mask spelled out.
        self._mask = None
        if earlier_tokens or (window and row_count > window):
            shape = (row_count, context_length)
            masked = torch.full(shape, -torch.inf, dtype=model.dtype, device=model.device)
            self._mask = masked.triu(earlier_tokens + 1)
            if window:
                self._mask += masked.tril(earlier_tokens - window)

    def attend_to(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """The chunk's output, [its rows, heads, head_dim].

        `queries` are those of the whole batch, [rows, heads, head_dim]. `keys` and `values` are
        [kv_heads, context, head_dim].
        """
        own_queries = queries[None, self.rows].transpose(1, 2)
        attended = F.scaled_dot_product_attention(
            own_queries,
            keys[None],
            values[None],
            attn_mask=self._mask,
            is_causal=self._mask is None,
            enable_gqa=True,
        )
        return attended[0].transpose(0, 1)
