"""Attention on torch's own operators, over a copy of each context that is gathered from the pool.

One layer of the pool, called `cache` here, is [slots, *LayerAttention.token_shape].
"""

from collections.abc import Iterable

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from engine_worker.scheduling.step import Chunk
from engine_worker.torch_engine.batch import Batch, Indices, context_slots
from engine_worker.torch_engine.families.model import Model
from engine_worker.torch_engine.kernels.prefill import Prefill, attend_in_steps
from engine_worker.torch_engine.layers import LayerAttention
from engine_worker.torch_engine.transfer import upload


class GatheredPrefill(Prefill):
    def __init__(
        self,
        model: Model,
        chunk: Chunk,
        rows: slice,
        window: int | None,
        *,
        both_ways: bool = False,
    ) -> None:
        slots = context_slots(chunk, window)
        super().__init__(model, rows, len(slots), window, both_ways=both_ways)
        self._slots = upload(slots, model.device)

    def attend(
        self, queries: Tensor, cache: Tensor, layer: LayerAttention, sinks: Tensor | None
    ) -> Tensor:
        keys, values = _keys_and_values(cache.index_select(0, self._slots), layer)
        return self.attend_to(queries, keys, values, layer, sinks)


class GatheredDecodes:
    """Chunks of one row each, whose contexts are padded to one length."""

    def __init__(self, model: Model, slots_by_row: dict[int, Indices]) -> None:
        longest = max(len(slots) for slots in slots_by_row.values())
        shape = (len(slots_by_row), longest)
        padded = np.empty(shape, np.int64)
        mask = np.zeros(shape, np.float32)
        for index, slots in enumerate(slots_by_row.values()):
            padded[index, : len(slots)] = slots
            # Another sequence's slot may hold a NaN, which no mask can hide. So the padding repeats
            # a slot of this sequence.
            padded[index, len(slots) :] = slots[-1]
            mask[index, len(slots) :] = -np.inf

        self.rows = upload(np.array(list(slots_by_row)), model.device)
        self._slots = upload(padded.ravel(), model.device)
        self._mask = upload(mask, model.device).to(model.dtype)[:, None, None]

    def attend(
        self, queries: Tensor, cache: Tensor, layer: LayerAttention, sinks: Tensor | None
    ) -> Tensor:
        count = len(self.rows)
        _, kv_heads, head_dim = layer.shape
        context = cache.index_select(0, self._slots).view(count, -1, *layer.token_shape)
        keys, values = _keys_and_values(context, layer)
        # Several query heads share each key head. They are passed as if they were the positions of
        # one sequence, so that those keys are read once for all of them.
        grouped = queries.index_select(0, self.rows).view(count, kv_heads, -1, head_dim)
        if layer.softcap or sinks is not None:
            mask = self._mask[:, None]
            attended = attend_in_steps(grouped[:, :, :, None], keys, values, mask, layer, sinks)
        else:
            attended = F.scaled_dot_product_attention(
                grouped, keys, values, self._mask, scale=layer.scale
            )
        return attended.reshape(count, -1, head_dim)


Group = GatheredPrefill | GatheredDecodes


def group_chunks(
    model: Model, chunk_rows: Iterable[tuple[Chunk, slice]], window: int | None
) -> list[Group]:
    """Divide chunks into groups that each take one call of torch's attention."""
    groups: list[Group] = []
    # If all decodes were padded together, one long context would make every one as costly. So a
    # bucket holds only contexts whose lengths are within a factor of two.
    buckets: dict[int, dict[int, Indices]] = {}
    for chunk, rows in chunk_rows:
        if chunk.end - chunk.start == 1:
            slots = context_slots(chunk, window)
            bucket = buckets.setdefault(len(slots).bit_length(), {})
            bucket[rows.start] = slots
        else:
            groups.append(GatheredPrefill(model, chunk, rows, window))
    for bucket in buckets.values():
        groups.append(GatheredDecodes(model, bucket))
    return groups


def both_ways_groups(model: Model, batch: Batch, layer: LayerAttention) -> list[GatheredPrefill]:
    """The rows that causal attention gets wrong in this layer, to be computed again after it."""
    if not layer.both_ways:
        return []
    return [
        GatheredPrefill(model, run, rows, layer.window, both_ways=True)
        for run, rows in batch.both_ways_rows()
    ]


def _keys_and_values(context: Tensor, layer: LayerAttention) -> tuple[Tensor, Tensor]:
    """From [..., tokens, *token_shape] to two of [..., kv_heads, tokens, head_dim]."""
    by_head = context.transpose(-3, -2)
    if layer.is_latent:
        return by_head, by_head
    keys, values = by_head.chunk(2, -3)
    return keys, values
