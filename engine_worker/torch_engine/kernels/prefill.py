"""Attention on torch's own operators, over keys and values that were copied out of the pool."""

import functools
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from engine_worker.torch_engine.families.model import Model
from engine_worker.torch_engine.layers import LayerAttention

# The most scores that `attend_in_steps` is given to hold at once.
_SCORES_PER_SLICE = 2**22
# The most values in a mask on a GPU, where a chunk may have thousands of rows.
_MASK_VALUES = 2**25
# Torch's efficient kernel takes a copy of any mask whose rows don't start at such multiples.
_MASK_ALIGNMENT = 8
# cuDNN's kernel is left out, since it is built anew for each shape.
_GPU_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Prefill:
    """Attention for one chunk of several rows, whose context ends with those rows."""

    def __init__(
        self,
        model: Model,
        rows: slice,
        context_length: int,
        window: int | None,
        *,
        both_ways: bool = False,
    ) -> None:
        """With `both_ways`, a row sees the chunk's later rows too."""
        self.rows = rows
        self._both_ways = both_ways
        self._model = model
        self._row_count = rows.stop - rows.start
        self._context_length = context_length
        self._window = window
        # Torch's own causal mask is right only if the context is the chunk itself and the window
        # hides none of it. Any other chunk needs its mask spelled out.
        window_hides_some = window is not None and self._row_count > window
        is_alone = context_length == self._row_count
        self._is_plainly_causal = is_alone and not window_hides_some and not both_ways

    @property
    def _is_on_cpu(self) -> bool:
        return self._model.device.type == "cpu"

    @functools.cached_property
    def _mask(self) -> Tensor:
        earlier_tokens = self._context_length - self._row_count
        padding = 0 if self._is_on_cpu else -self._context_length % _MASK_ALIGNMENT
        shape = (self._row_count, self._context_length + padding)
        masked = torch.full(shape, -torch.inf, dtype=self._model.dtype, device=self._model.device)
        mask = torch.zeros_like(masked) if self._both_ways else masked.triu(earlier_tokens + 1)
        if self._window:
            mask += masked.tril(earlier_tokens - self._window)
        return mask[:, : self._context_length]

    def attend_to(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        layer: LayerAttention,
        sinks: Tensor | None,
    ) -> Tensor:
        """The chunk's output, [its rows, heads, head_dim].

        `queries` are those of the whole batch, [rows, heads, head_dim]. `keys` and `values` are
        [kv_heads, context, head_dim].
        """
        needs_mask = not self._is_plainly_causal or layer.softcap or sinks is not None
        # Rows that look both ways can't be cut into pieces, and are only as many as an image has.
        if self._is_on_cpu or not needs_mask or self._both_ways:
            return self._attend_at_once(queries, keys, values, layer, sinks)
        attended = [
            piece._attend_at_once(queries, keys[:, seen], values[:, seen], layer, sinks)
            for piece, seen in self._pieces()
        ]
        return torch.cat(attended)

    def _pieces(self) -> Iterator[tuple["Prefill", slice]]:
        """Runs of rows whose masks are small, each with the span of the context that it sees."""
        rows_per_piece = max(1, _MASK_VALUES // self._context_length)
        position_of_row_0 = self._context_length - self.rows.stop
        for first_row in range(self.rows.start, self.rows.stop, rows_per_piece):
            rows = slice(first_row, min(first_row + rows_per_piece, self.rows.stop))
            end = position_of_row_0 + rows.stop
            start = max(0, position_of_row_0 + first_row + 1 - (self._window or end))
            yield Prefill(self._model, rows, end - start, self._window), slice(start, end)

    def _attend_at_once(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        layer: LayerAttention,
        sinks: Tensor | None,
    ) -> Tensor:
        own_queries = queries[self.rows].transpose(0, 1)
        if layer.softcap or sinks is not None:
            return self._attend_in_slices(own_queries, keys, values, layer, sinks).transpose(0, 1)
        if not self._is_on_cpu:
            return self._attend_by_key_head(own_queries, keys, values, layer)
        attended = F.scaled_dot_product_attention(
            own_queries[None],
            keys[None],
            values[None],
            attn_mask=None if self._is_plainly_causal else self._mask,
            is_causal=self._is_plainly_causal,
            scale=layer.scale,
            enable_gqa=True,
        )
        return attended[0].transpose(0, 1)

    def _attend_by_key_head(
        self, queries: Tensor, keys: Tensor, values: Tensor, layer: LayerAttention
    ) -> Tensor:
        """From `queries` as [heads, rows, head_dim] to [rows, heads, head_dim].

        With a mask, in float32 or before Ampere, only torch's efficient kernel avoids holding every
        score, and it wants as many key heads as query heads. So each key head is passed as a
        sequence of its own, and repeated by a stride of zero, which copies nothing.
        """
        grouped = torch.unflatten(queries, 0, (len(keys), -1))
        repeated = (-1, grouped.shape[1], -1, -1)
        with sdpa_kernel(_GPU_BACKENDS):
            attended = F.scaled_dot_product_attention(
                grouped,
                keys[:, None].expand(repeated),
                values[:, None].expand(repeated),
                attn_mask=None if self._is_plainly_causal else self._mask,
                is_causal=self._is_plainly_causal,
                scale=layer.scale,
            )
        return attended.permute(2, 0, 1, 3).flatten(1, 2)

    def _attend_in_slices(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        layer: LayerAttention,
        sinks: Tensor | None,
    ) -> Tensor:
        """`queries` and the result are [heads, rows, head_dim]."""
        rows_per_slice = max(1, _SCORES_PER_SLICE // (len(queries) * self._context_length))
        grouped = torch.unflatten(queries, 0, (len(keys), -1))
        slices = zip(
            torch.split(grouped, rows_per_slice, 2),
            torch.split(self._mask, rows_per_slice),
            strict=True,
        )
        attended = [
            attend_in_steps(some_queries, keys, values, mask, layer, sinks)
            for some_queries, mask in slices
        ]
        return torch.cat(attended, 2).flatten(0, 1)


def attend_in_steps(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Tensor,
    layer: LayerAttention,
    sinks: Tensor | None,
) -> Tensor:
    """Attention with a soft cap or sinks, for which torch's single operator has no arguments.

    `queries` and the result are [..., kv_heads, heads per key head, rows, head_dim]. `keys` and
    `values` are [..., kv_heads, context, head_dim].
    """
    scores = torch.einsum("...grd,...cd->...grc", queries, keys).float() * layer.scale
    if layer.softcap:
        scores = torch.tanh(scores / layer.softcap) * layer.softcap
    scores += mask
    log_mass = scores.logsumexp(-1, keepdim=True)
    if sinks is not None:
        log_mass = log_mass.logaddexp(sinks.float().view(keys.shape[-3], -1, 1, 1))
    weights = (scores - log_mass).exp().to(values.dtype)
    return torch.einsum("...grc,...cd->...grd", weights, values)
