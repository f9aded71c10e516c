"""The plain path: torch's own operators, on any device. The fast paths are checked against it.

Attention gathers a copy of each context out of the pool. One layer of the pool, called `cache`
here, is [slots, 2 * kv_heads, head_dim], with the key heads before the value heads.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from engine_worker.torch_engine.batch import Batch, Indices, context_slots
from engine_worker.torch_engine.families.model import Kernels, LayerAttention, Model, Rotation
from engine_worker.torch_engine.kernels.operators import (
    PLAIN_ROW_KERNELS,
    RowKernels,
    RowOperators,
)
from engine_worker.torch_engine.kernels.prefill import Prefill, attend_in_steps
from engine_worker.torch_engine.transfer import upload


class PlainExecutor:
    def __init__(
        self, model: Model, pool: Tensor, row_kernels: RowKernels = PLAIN_ROW_KERNELS
    ) -> None:
        self._row_kernels = row_kernels
        self._model = model
        self._pool = pool.unbind()

    def run(self, batch: Batch) -> Tensor:
        tokens = batch.upload_tokens(self._model.device)
        outputs = upload(batch.outputs, self._model.device)
        return self._model.forward(tokens, outputs, self.kernels(batch))

    def kernels(self, batch: Batch) -> Kernels:
        return _PlainKernels(self._model, self._pool, batch, self._row_kernels)


class _PlainKernels(RowOperators):
    def __init__(
        self, model: Model, pool: tuple[Tensor, ...], batch: Batch, row_kernels: RowKernels
    ) -> None:
        super().__init__(model, batch, row_kernels)
        self._pool = pool
        self._slots = upload(batch.slots, model.device)
        windows = model.attention.windows
        self._groups = {window: _group_chunks(model, batch, window) for window in windows}

    def attend(
        self, layer: int, qkv: Tensor, rotation: Rotation | None = None, sinks: Tensor | None = None
    ) -> Tensor:
        cache = self._pool[layer]
        attention = self._shape.layers[layer]
        if rotation:
            self.rotate(qkv, rotation)
        heads = torch.unflatten(qkv, 1, (-1, self._shape.head_dim))
        queries, keys_and_values = heads.tensor_split([self._shape.heads], 1)
        cache.index_copy_(0, self._slots, keys_and_values)

        attended = queries.new_empty(queries.shape)  # [rows, heads, head_dim]
        for group in self._groups[attention.window]:
            attended[group.rows] = group.attend(queries, cache, attention, sinks)
        return attended.flatten(1)


class _GatheredPrefill(Prefill):
    def __init__(self, model: Model, rows: slice, slots: Indices, window: int | None) -> None:
        super().__init__(model, rows, context_length=len(slots), window=window)
        self._slots = upload(slots, model.device)

    def attend(
        self, queries: Tensor, cache: Tensor, layer: LayerAttention, sinks: Tensor | None
    ) -> Tensor:
        context = cache.index_select(0, self._slots)
        keys, values = context.transpose(0, 1).chunk(2)
        return self.attend_to(queries, keys, values, layer, sinks)


class _GatheredDecodes:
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
        _, cached_heads, head_dim = cache.shape
        kv_heads = cached_heads // 2
        context = cache.index_select(0, self._slots).view(count, -1, cached_heads, head_dim)
        keys, values = context.transpose(1, 2).chunk(2, 1)  # [count, kv_heads, longest, head_dim]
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


def _group_chunks(
    model: Model, batch: Batch, window: int | None
) -> list[_GatheredPrefill | _GatheredDecodes]:
    """Divide a batch into groups that each take one call of torch's attention."""
    groups: list[_GatheredPrefill | _GatheredDecodes] = []
    # If all decodes were padded together, one long context would make every one as costly. So a
    # bucket holds only contexts whose lengths are within a factor of two.
    buckets: dict[int, dict[int, Indices]] = {}
    for chunk, rows in batch.chunk_rows():
        slots = context_slots(chunk, window)
        if chunk.end - chunk.start == 1:
            bucket = buckets.setdefault(len(slots).bit_length(), {})
            bucket[rows.start] = slots
        else:
            groups.append(_GatheredPrefill(model, rows, slots, window))
    for bucket in buckets.values():
        groups.append(_GatheredDecodes(model, bucket))
    return groups
