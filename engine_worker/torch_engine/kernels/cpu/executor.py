"""Runs the model in float32 on the CPU.

Each matrix product flushes the processor's caches. After that, a small torch operator costs several
times what numpy's does, and it gives up the GIL too. So a step of few rows uses numpy for the small
work between the products.
"""

import numpy as np
import torch
from torch import Tensor

from engine_worker.scheduling.step import BLOCK_SIZE, Chunk
from engine_worker.torch_engine.batch import Batch, Indices
from engine_worker.torch_engine.families.model import Kernels, Model, Rotation
from engine_worker.torch_engine.kernels.cpu.pages import (
    Floats,
    PagedDecodes,
    PagedPrefill,
    Pages,
    PrefillOnPages,
)
from engine_worker.torch_engine.kernels.operators import RowOperators
from engine_worker.torch_engine.layers import AttentionShape, LayerKind
from engine_worker.torch_engine.pool import Pool

# With more rows than this, torch's threads save more time than its overhead costs.
_FEW_ROWS = 32


class CpuExecutor:
    def __init__(self, model: Model, pool: Pool) -> None:
        self.model = model
        self.pages = [Pages(cache) for cache in pool.layers]
        self.states = pool.states
        self.kinds = {layer.kind for layer in model.attention}

    def run(self, batch: Batch) -> Tensor:
        tokens = batch.upload_tokens(self.model.device)
        outputs = torch.from_numpy(batch.outputs)
        # Numpy would warn when SiLU overflows, which is harmless, and about NaNs, which the sampler
        # reports for the row that has them.
        with np.errstate(all="ignore"):
            return self.model.forward(tokens, outputs, self.kernels(batch))

    def kernels(self, batch: Batch) -> Kernels:
        kernels_class = NumpyKernels if len(batch.tokens) <= _FEW_ROWS else _PagedKernels
        return kernels_class(self, batch, PagedPrefill)


class _PagedKernels(RowOperators):
    def __init__(
        self, executor: CpuExecutor, batch: Batch, prefill_class: type[PrefillOnPages]
    ) -> None:
        model = executor.model
        super().__init__(model, batch)
        self.states = executor.states
        self._model = model
        self._pages = executor.pages

        decodes_by_row: dict[int, Chunk] = {}
        prefills: list[tuple[Chunk, slice]] = []
        for chunk, rows in batch.chunk_rows():
            if chunk.end - chunk.start == 1:
                decodes_by_row[rows.start] = chunk
            else:
                prefills.append((chunk, rows))

        # Each row's block, and its offset in that block.
        self._places: dict[LayerKind, tuple[Indices, Indices]] = {}
        self._decodes: dict[LayerKind, PagedDecodes] = {}
        self._prefills: dict[LayerKind, list[PrefillOnPages]] = {}
        for kind in executor.kinds:
            _, window = kind
            self._places[kind] = np.divmod(batch.slots(window), BLOCK_SIZE)
            if decodes_by_row:
                self._decodes[kind] = PagedDecodes(decodes_by_row, kind)
            self._prefills[kind] = [
                prefill_class(model, chunk, rows, kind) for chunk, rows in prefills
            ]

    def attend(
        self, layer: int, qkv: Tensor, rotation: Rotation | None = None, sinks: Tensor | None = None
    ) -> Tensor:
        pages = self._pages[layer]
        attention = self._model.attention[layer]
        shape = attention.shape
        kind = attention.kind

        if rotation:
            self.rotate(qkv, rotation, shape)
        heads = _split_heads(qkv, shape)
        first_key_head = shape.heads
        first_value_head = first_key_head + shape.kv_heads
        queries = heads[:, :first_key_head]
        if attention.shares is None:
            keys = heads[:, first_key_head:first_value_head]
            values = heads[:, first_value_head:]
            pages.store(*self._places[kind], keys, values)

        attended = np.empty(queries.shape, np.float32)
        decodes = self._decodes.get(kind)
        if decodes is not None:
            attended[decodes.rows] = decodes.attend(queries[decodes.rows], pages, attention, sinks)
        prefills = self._prefills[kind]
        if attention.both_ways:
            prefills = prefills + self._both_ways(kind)
        for prefill in prefills:
            rows = prefill.attend(torch.from_numpy(queries), pages, attention, sinks)
            attended[prefill.rows] = rows.numpy()
        return torch.from_numpy(attended.reshape(len(attended), -1))

    def _both_ways(self, kind: LayerKind) -> list[PrefillOnPages]:
        """The rows that causal attention gets wrong, to be computed again after it."""
        return [
            PagedPrefill(self._model, run, rows, kind, both_ways=True)
            for run, rows in self.batch.both_ways_rows()
        ]


class NumpyKernels(_PagedKernels):
    """The same kernels, with the row operators in numpy."""

    # The step's cosines and sines, each [rows, 1, 2, head_dim / 2], from its first layer on.
    _angles: tuple[Floats, Floats] | None = None

    def add_norm(
        self, residual: Tensor, update: Tensor | None, weight: Tensor, eps: float
    ) -> Tensor:
        rows = residual.numpy()
        if update is not None:
            rows += update.numpy()
        return torch.from_numpy(_norm(rows, weight, eps))

    def activate(self, gate_up: Tensor) -> Tensor:
        rows = gate_up.numpy()
        width = rows.shape[1] // 2
        gate = rows[:, :width]
        up = rows[:, width:]
        return torch.from_numpy(gate / (1 + np.exp(-gate)) * up)

    def rotate(self, qkv: Tensor, rotation: Rotation, shape: AttentionShape) -> None:
        queries_and_keys = _split_heads(qkv, shape)[:, : -shape.kv_heads]
        if rotation.head_norms:
            query_norm, key_norm = rotation.head_norms
            queries = queries_and_keys[:, : shape.heads]
            keys = queries_and_keys[:, shape.heads :]
            queries[:] = _norm(queries, query_norm, rotation.eps)
            keys[:] = _norm(keys, key_norm, rotation.eps)

        row_count, head_count, _ = queries_and_keys.shape
        if self._angles is None:
            cos, sin = rotation.angles.for_whole_heads
            in_halves = (row_count, 1, 2, -1)
            self._angles = cos.numpy().reshape(in_halves), sin.numpy().reshape(in_halves)
        cos_halves, sin_halves = self._angles
        halves = queries_and_keys.reshape(row_count, head_count, 2, -1)
        swapped_halves = halves[:, :, ::-1]
        np.add(halves * cos_halves, swapped_halves * sin_halves, out=halves)


def _split_heads(qkv: Tensor, shape: AttentionShape) -> Floats:
    """A view of `qkv` as [rows, heads + 2 * kv_heads, head_dim]."""
    return qkv.numpy().reshape(-1, shape.heads + 2 * shape.kv_heads, shape.head_dim)


def _norm(rows: Floats, weight: Tensor, eps: float) -> Floats:
    mean_square = np.vecdot(rows, rows)[..., None] / rows.shape[-1]
    normed: Floats = rows / np.sqrt(mean_square + eps) * weight.numpy()
    return normed
