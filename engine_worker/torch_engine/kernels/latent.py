"""Latent attention, in which the pool has one row for a token, whatever the number of heads.

The row is a latent and then a few values that RoPE has turned. A head's key is a matrix times the
latent, followed by those values, and its value is another matrix times the latent. There are two
ways to the same result:

- Expanded: make every head's keys and values for the whole context, and attend as usual.
- Absorbed: multiply the query by the key's matrix, attend to the rows as they are, and multiply
  the result by the value's matrix. Nothing is done per token of the context but attention itself,
  which is wider. So this is the way for decodes and short chunks.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from engine_worker.scheduling.step import Chunk
from engine_worker.torch_engine.batch import Batch, context_slots
from engine_worker.torch_engine.families.model import Model
from engine_worker.torch_engine.kernels.gathered import Group, group_chunks
from engine_worker.torch_engine.kernels.prefill import Prefill
from engine_worker.torch_engine.layers import LayerAttention, widened
from engine_worker.torch_engine.transfer import upload

# Expanding a context pays from about 150 rows on at DeepSeek's shape, and 350 at GLM's.
_ROWS_TO_EXPAND = 256
# The most values of expanded keys to hold at once.
_EXPANDED_VALUES = 2**25
# On the CPU a decode copies a longer context out in pieces, which stay in the processor's cache. A
# copy of the whole would cost more than the attention.
_TOKENS_PER_PIECE = 512
# Scores far below a head's best would give subnormal weights, which are many times slower to
# multiply. So they are raised to this.
_LOWEST_SCORE = -60


class LatentAttention:
    """For one step, and all the layers that have one window."""

    def __init__(self, model: Model, batch: Batch, window: int | None) -> None:
        self._expanded: list[_ExpandedPrefill] = []
        # The rows of these groups are places in `absorbed_rows`.
        self._absorbed: list[Group | _DecodeInPieces] = []
        absorbed_rows: list[int] = []
        to_gather = []
        is_on_cpu = model.device.type == "cpu"
        for chunk, rows in batch.chunk_rows():
            count = chunk.end - chunk.start
            # With no earlier tokens, expanding costs what absorbing does, and attention less.
            if count >= _ROWS_TO_EXPAND or (count > 1 and chunk.start == 0):
                self._expanded.append(_ExpandedPrefill(model, chunk, rows, window))
                continue
            places = slice(len(absorbed_rows), len(absorbed_rows) + count)
            absorbed_rows += range(rows.start, rows.stop)
            if count == 1 and is_on_cpu and chunk.end > _TOKENS_PER_PIECE // 2:
                self._absorbed.append(_DecodeInPieces(chunk, places, window))
            else:
                to_gather.append((chunk, places))
        self._absorbed += group_chunks(model, to_gather, window)
        self._absorbed_rows = upload(np.array(absorbed_rows, np.int64), model.device)

    def attend(
        self,
        queries: Tensor,
        cache: Tensor,
        matrices: Tensor,
        layer: LayerAttention,
        sinks: Tensor | None,
    ) -> Tensor:
        """From `queries` as [rows, heads, key width] to [rows, heads, value width].

        `matrices` is [heads, the key's rows then the value's, latent width].
        """
        row_count, heads, key_width = queries.shape
        turned_width = layer.shape.head_dim - matrices.shape[2]
        key_matrices, value_matrices = matrices.tensor_split([key_width - turned_width], 1)

        attended = queries.new_empty((row_count, heads, value_matrices.shape[1]))
        if self._absorbed:
            own_queries = queries.index_select(0, self._absorbed_rows)
            attended[self._absorbed_rows] = self._attend_absorbed(
                own_queries, cache, key_matrices, value_matrices, layer, sinks
            )
        for prefill in self._expanded:
            prefill.attend(
                queries[prefill.rows], cache, matrices, layer, sinks, out=attended[prefill.rows]
            )
        return attended

    def _attend_absorbed(
        self,
        queries: Tensor,
        cache: Tensor,
        key_matrices: Tensor,
        value_matrices: Tensor,
        layer: LayerAttention,
        sinks: Tensor | None,
    ) -> Tensor:
        _, unturned_width, latent_width = key_matrices.shape
        unturned, turned = queries.tensor_split([unturned_width], 2)
        for_latents = torch.bmm(unturned.transpose(0, 1), key_matrices).transpose(0, 1)
        absorbed = torch.cat([for_latents, turned], 2)

        averages = absorbed.new_empty(absorbed.shape)
        for group in self._absorbed:
            averages[group.rows] = group.attend(absorbed, cache, layer, sinks)
        latents = averages[:, :, :latent_width].transpose(0, 1)
        return torch.bmm(latents, value_matrices.mT).transpose(0, 1)


class _DecodeInPieces:
    def __init__(self, chunk: Chunk, rows: slice, window: int | None) -> None:
        self.rows = rows
        self._pieces = torch.split(
            torch.from_numpy(context_slots(chunk, window)), _TOKENS_PER_PIECE
        )

    def attend(
        self, queries: Tensor, cache: Tensor, layer: LayerAttention, sinks: Tensor | None
    ) -> Tensor:
        """[1, heads, head_dim], from the absorbed `queries` of all rows."""
        query = queries[self.rows.start].float() * layer.scale
        bests, masses, sums = [], [], []
        for slots in self._pieces:
            context = cache.index_select(0, slots)[:, 0].float()
            scores = query @ context.T  # [heads, tokens]
            if layer.softcap:
                scores = torch.tanh(scores / layer.softcap) * layer.softcap
            best = scores.amax(1, keepdim=True)
            weights = scores.sub_(best).clamp_(min=_LOWEST_SCORE).exp_()
            bests.append(best)
            masses.append(weights.sum(1, keepdim=True))
            sums.append(weights @ context)

        # Each piece's mass and sum are relative to its own best score.
        overall_best = torch.stack(bests).amax(0)
        shares = (torch.stack(bests) - overall_best).exp()  # [pieces, heads, 1]
        mass = (torch.stack(masses) * shares).sum(0)
        if sinks is not None:
            mass += (sinks[:, None] - overall_best).exp()
        return ((torch.stack(sums) * shares).sum(0) / mass).to(queries.dtype)[None]


class _ExpandedPrefill:
    def __init__(self, model: Model, chunk: Chunk, rows: slice, window: int | None) -> None:
        slots = context_slots(chunk, window)
        self.rows = rows
        self._slots = upload(slots, model.device)
        self._prefill = Prefill(model, slice(0, rows.stop - rows.start), len(slots), window)

    def attend(
        self,
        queries: Tensor,
        cache: Tensor,
        matrices: Tensor,
        layer: LayerAttention,
        sinks: Tensor | None,
        out: Tensor,
    ) -> None:
        """`queries` and `out` have only the chunk's rows."""
        context = cache.index_select(0, self._slots)[:, 0]
        latents, turned = context.tensor_split([matrices.shape[2]], 1)
        value_width = out.shape[2]
        # Torch's fast kernels want keys and values of one width. Zeros change no result.
        width = max(queries.shape[2], value_width)

        heads_at_once = max(1, _EXPANDED_VALUES // (len(context) * width))
        for first_head in range(0, len(matrices), heads_at_once):
            heads = slice(first_head, first_head + heads_at_once)
            expanded = F.linear(latents, matrices[heads].flatten(0, 1))
            by_head = expanded.view(len(context), -1, matrices.shape[1]).transpose(0, 1)
            unturned, values = by_head.tensor_split([-value_width], 2)
            keys = torch.cat([unturned, turned.expand(len(by_head), -1, -1)], 2)
            attended = self._prefill.attend_to(
                widened(queries[:, heads], width),
                widened(keys, width),
                widened(values, width),
                layer,
                None if sinks is None else sinks[heads],
            )
            out[:, heads] = attended[:, :, :value_width]
