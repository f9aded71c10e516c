"""The plain path: torch's own operators, on any device. The fast paths are checked against it."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from engine_worker.engines.torch.batch import Batch, Indices, context_slots
from engine_worker.engines.torch.families.llama import Kernels, Llama
from engine_worker.engines.torch.transfer import upload


class PlainExecutor:
    def __init__(self, model: Llama, pool: Tensor) -> None:
        self._model = model
        self._pool = pool.unbind()

    def run(self, batch: Batch) -> Tensor:
        model = self._model
        tokens, outputs = upload(batch.tokens, model.device), upload(batch.outputs, model.device)
        return model.forward(tokens, outputs, self.kernels(batch))

    def kernels(self, batch: Batch) -> Kernels:
        return _PlainKernels(self._model, self._pool, batch)


class RowOperators:
    """The part of `Kernels` that treats each row by itself."""

    def __init__(self, model: Llama, batch: Batch) -> None:
        self._config = model.config
        cos, sin = model.rope.turns(upload(batch.positions, model.device))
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
        keys_from = config.num_attention_heads
        turning = torch.unflatten(qkv, 1, (-1, config.head_dim))[
            :, : keys_from + config.num_key_value_heads
        ]
        if head_norms:
            for part, weight in zip(turning.tensor_split([keys_from], 1), head_norms, strict=True):
                part.copy_(self.add_norm(part, None, weight))
        partners = turning.roll(config.head_dim // 2, 2)
        turning.mul_(self._cos).addcmul_(partners, self._sin)


class Prefill:
    """One chunk of several rows."""

    def __init__(self, model: Llama, rows: slice, context: int, window: int | None) -> None:
        self.rows = rows
        count = rows.stop - rows.start
        earlier = context - count
        self._mask = None  # plainly causal
        if earlier or (window and count > window):
            hidden = torch.full(
                (count, context), -torch.inf, dtype=model.dtype, device=model.device
            )
            self._mask = hidden.triu(earlier + 1)
            if window:
                self._mask += hidden.tril(earlier - window)

    def attend_to(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """`queries` are the whole batch's; the others are [key heads, context, head_dim]."""
        mine = queries[None, self.rows].transpose(1, 2)
        attended = F.scaled_dot_product_attention(
            mine,
            keys[None],
            values[None],
            self._mask,
            is_causal=self._mask is None,
            enable_gqa=True,
        )
        return attended[0].transpose(0, 1)


class _GatheredPrefill(Prefill):
    def __init__(self, model: Llama, rows: slice, slots: Indices, window: int | None) -> None:
        super().__init__(model, rows, len(slots), window)
        self._slots = upload(slots, model.device)

    def attend(self, queries: Tensor, cache: Tensor) -> Tensor:
        return self.attend_to(queries, *cache.index_select(0, self._slots).transpose(0, 1).chunk(2))


class _GatheredDecodes:
    """Chunks of one row each, with contexts of similar length."""

    def __init__(self, model: Llama, contexts: dict[int, Indices]) -> None:
        shape = len(contexts), max(map(len, contexts.values()))
        padded, mask = np.empty(shape, np.int64), np.zeros(shape, np.float32)
        for index, slots in enumerate(contexts.values()):
            padded[index, : len(slots)] = slots
            # Padding repeats a slot of the sequence's own: no mask hides a NaN left in a foreign one.
            padded[index, len(slots) :] = slots[-1]
            mask[index, len(slots) :] = -np.inf
        self.rows = upload(np.array(list(contexts)), model.device)
        self._slots = upload(padded.ravel(), model.device)
        self._mask = upload(mask, model.device).to(model.dtype)[:, None, None]

    def attend(self, queries: Tensor, cache: Tensor) -> Tensor:
        count, (_, heads, head_dim) = len(self.rows), cache.shape
        context = cache.index_select(0, self._slots).view(count, -1, heads, head_dim)
        keys, values = context.transpose(1, 2).chunk(2, 1)
        # The queries that share a key head pose as a sequence, so that its keys are read once.
        mine = queries.index_select(0, self.rows).view(count, heads // 2, -1, head_dim)
        return F.scaled_dot_product_attention(mine, keys, values, self._mask).reshape(
            count, -1, head_dim
        )


class _PlainKernels(RowOperators):
    def __init__(self, model: Llama, pool: tuple[Tensor, ...], batch: Batch) -> None:
        super().__init__(model, batch)
        self._pool = pool
        self._slots = upload(batch.slots, model.device)
        self._groups = {
            window: _group(model, batch, window) for window in set(model.config.sliding_windows)
        }

    def attend(self, layer: int, qkv: Tensor, head_norms: tuple[Tensor, Tensor] | None) -> Tensor:
        config, cache = self._config, self._pool[layer]
        self.rotate(qkv, head_norms)
        queries, stored = torch.unflatten(qkv, 1, (-1, config.head_dim)).tensor_split(
            [config.num_attention_heads], 1
        )
        cache.index_copy_(0, self._slots, stored)
        attended = queries.new_empty(queries.shape)
        for group in self._groups[config.sliding_windows[layer]]:
            attended[group.rows] = group.attend(queries, cache)
        return attended.flatten(1)


def _group(
    model: Llama, batch: Batch, window: int | None
) -> list[_GatheredPrefill | _GatheredDecodes]:
    prefills = []
    # Contexts are padded only to the longest within a factor of two, so a long one costs only itself.
    by_length: dict[int, dict[int, Indices]] = {}
    for chunk, rows in batch.spans():
        slots = context_slots(chunk, window)
        if chunk.end - chunk.start == 1:
            by_length.setdefault(len(slots).bit_length(), {})[rows.start] = slots
        else:
            prefills.append(_GatheredPrefill(model, rows, slots, window))
    return [*prefills, *(_GatheredDecodes(model, contexts) for contexts in by_length.values())]
