"""The plain path: torch's own operators, on any device. The fast paths are checked against it."""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from engine_worker.model.batch import Batch, Indices, context_slots
from engine_worker.model.llama import Llama
from engine_worker.model.transfer import upload


class PlainRunner:
    def __init__(self, model: Llama, pool: Tensor) -> None:
        self._model = model
        self._pool = pool.unbind()

    def run(self, batch: Batch) -> Tensor:
        model = self._model
        tokens, outputs = upload(batch.tokens, model.device), upload(batch.outputs, model.device)
        return model.forward(tokens, outputs, _PlainKernels(model, self._pool, batch))


class _Prefill(NamedTuple):
    """One chunk of several rows."""

    rows: slice
    slots: Tensor  # [context]
    mask: Tensor | None  # [rows, context]; None is plainly causal

    def attend(self, queries: Tensor, cache: Tensor) -> Tensor:
        keys, values = cache.index_select(0, self.slots)[None].transpose(1, 2).chunk(2, 1)
        mine = queries[None, self.rows].transpose(1, 2)
        attended = F.scaled_dot_product_attention(
            mine, keys, values, self.mask, is_causal=self.mask is None, enable_gqa=True
        )
        return attended[0].transpose(0, 1)


class _Decodes(NamedTuple):
    """Chunks of one row each, with contexts of similar length."""

    rows: Tensor
    slots: Tensor  # [rows * context]
    mask: Tensor  # [rows, 1, 1, context]

    def attend(self, queries: Tensor, cache: Tensor) -> Tensor:
        count, (_, heads, head_dim) = len(self.rows), cache.shape
        context = cache.index_select(0, self.slots).view(count, -1, heads, head_dim)
        keys, values = context.transpose(1, 2).chunk(2, 1)
        # The queries that share a key head pose as a sequence, so that its keys are read once.
        mine = queries.index_select(0, self.rows).view(count, heads // 2, -1, head_dim)
        return F.scaled_dot_product_attention(mine, keys, values, self.mask).reshape(count, -1, head_dim)


class _PlainKernels:
    def __init__(self, model: Llama, pool: tuple[Tensor, ...], batch: Batch) -> None:
        self._model = model
        self._config = model.config
        self._pool = pool
        self._slots = upload(batch.slots, model.device)
        cos, sin = model.rope.turns(upload(batch.positions, model.device))
        self._cos = torch.cat([cos, cos], 1)[:, None].to(model.dtype)
        self._sin = torch.cat([-sin, sin], 1)[:, None].to(model.dtype)
        self._groups = {window: self._group(batch, window) for window in set(self._config.sliding_windows)}

    def add_norm(self, residual: Tensor, update: Tensor | None, weight: Tensor) -> Tensor:
        if update is not None:
            residual.add_(update)
        return torch.rms_norm(residual, weight.shape, weight, self._config.rms_norm_eps)

    def activate(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, 1)
        return F.silu(gate).mul_(up)

    def attend(self, layer: int, qkv: Tensor, head_norms: tuple[Tensor, Tensor] | None) -> Tensor:
        config, cache = self._config, self._pool[layer]
        heads = qkv.view(len(qkv), -1, config.head_dim)
        queries = heads[:, : config.num_attention_heads]
        turning = heads[:, : config.num_attention_heads + config.num_key_value_heads]
        if head_norms:
            for part, weight in zip(
                (queries, turning[:, config.num_attention_heads :]), head_norms, strict=True
            ):
                part.copy_(self.add_norm(part, None, weight))
        partners = turning.roll(config.head_dim // 2, 2)
        turning.mul_(self._cos).addcmul_(partners, self._sin)
        cache.index_copy_(0, self._slots, heads[:, config.num_attention_heads :])

        groups = self._groups[config.sliding_windows[layer]]
        if len(groups) == 1:
            return groups[0].attend(queries, cache).flatten(1)
        attended = queries.new_empty(queries.shape)
        for group in groups:
            attended[group.rows] = group.attend(queries, cache)
        return attended.flatten(1)

    def _group(self, batch: Batch, window: int | None) -> list[_Prefill | _Decodes]:
        groups: list[_Prefill | _Decodes] = []
        # Contexts are padded only to the longest within a factor of two, so one long one costs only itself.
        by_length: dict[int, dict[int, Indices]] = {}
        for chunk, row in zip(batch.chunks, batch.offsets, strict=False):
            slots = context_slots(chunk, window)
            if chunk.end - chunk.start == 1:
                by_length.setdefault(len(slots).bit_length(), {})[row] = slots
            else:
                groups.append(self._prefill(row, chunk.end - chunk.start, slots, window))
        return groups + [self._decodes(contexts) for contexts in by_length.values()]

    def _prefill(self, row: int, count: int, slots: Indices, window: int | None) -> _Prefill:
        device, earlier = self._model.device, len(slots) - count
        mask = None
        if earlier or (window and count > window):
            hidden = torch.full((count, len(slots)), -torch.inf, dtype=self._model.dtype, device=device)
            mask = hidden.triu(earlier + 1)
            if window:
                mask += hidden.tril(earlier - window)
        return _Prefill(slice(row, row + count), upload(slots, device), mask)

    def _decodes(self, contexts: dict[int, Indices]) -> _Decodes:
        device = self._model.device
        shape = len(contexts), max(map(len, contexts.values()))
        padded, mask = np.empty(shape, np.int64), np.zeros(shape, np.float32)
        for index, slots in enumerate(contexts.values()):
            padded[index, : len(slots)] = slots
            # Padding repeats a slot of the sequence's own: no mask hides a NaN left in a foreign one.
            padded[index, len(slots) :] = slots[-1]
            mask[index, len(slots) :] = -np.inf
        return _Decodes(
            upload(np.array(list(contexts)), device),
            upload(padded.ravel(), device),
            upload(mask, device).to(self._model.dtype)[:, None, None],
        )
