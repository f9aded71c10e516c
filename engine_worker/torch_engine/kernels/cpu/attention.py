"""Compiled attention, with a model's other operators left to its own code."""

from array import array

import torch
from torch import Tensor

from engine_worker.scheduling.step import blocks_for
from engine_worker.torch_engine.batch import Batch
from engine_worker.torch_engine.compiled.attention import (
    PIECE_ROWS,
    Contexts,
    Layer,
    Piece,
    scratch_size,
)
from engine_worker.torch_engine.compiled.compiling import table
from engine_worker.torch_engine.compiled.kernels import ATTENTION, Attention
from engine_worker.torch_engine.compiled.tiles import Rows, rows_of
from engine_worker.torch_engine.families.model import Model, Rotation
from engine_worker.torch_engine.kernels.operators import RowOperators
from engine_worker.torch_engine.layers import LayerAttention, Layers
from engine_worker.torch_engine.pool import Pool

_NO_WINDOW = 1 << 30


class CompiledAttentionExecutor:
    def __init__(self, model: Model, pool: Pool) -> None:
        self._model = model
        self._pool = pool

    def run(self, batch: Batch) -> Tensor:
        tokens = batch.upload_tokens(self._model.device)
        return self._model.forward(tokens, torch.from_numpy(batch.outputs), self.kernels(batch))

    def kernels(self, batch: Batch) -> "_Kernels":
        return _Kernels(self._model, self._pool, batch)


class _Kernels(RowOperators):
    def __init__(self, model: Model, pool: Pool, batch: Batch) -> None:
        super().__init__(model, batch)
        self.states = pool.states
        self._layers = model.attention
        self._caches = pool.layers
        self._threads = torch.get_num_threads()
        self._scratch = new_scratch(model, self._threads)
        kinds = {(layer.window, layer.both_ways) for layer in model.attention}
        self._contexts = {kind: StepContexts(batch, pool, *kind) for kind in kinds}

    def attend(
        self, layer: int, qkv: Tensor, rotation: Rotation | None = None, sinks: Tensor | None = None
    ) -> Tensor:
        attention = self._layers[layer]
        heads, kv_heads, head_dim = attention.shape
        expected = (len(self.batch.tokens), (heads + 2 * kv_heads) * head_dim)
        if qkv.shape != expected or (sinks is not None and sinks.numel() != heads):
            raise ValueError(f"layer {layer}'s attention has other shapes than it had at start-up")
        qkv = qkv.float().contiguous()
        if rotation:
            self.rotate(qkv, rotation, attention.shape)
        attended = qkv.new_empty(len(qkv), heads * head_dim)
        task = Attention(
            layer=layer_fields(attention, self._caches[layer], sinks),
            stores=int(attention.shares is None),
            contexts=self._contexts[attention.window, attention.both_ways].fields,
            qkv=rows_of(qkv),
            out=rows_of(attended),
            scratch=self._scratch,
        )
        ATTENTION.run(task, stages=2, threads=self._threads)
        return attended


class StepContexts:
    """`fields` points to memory that lasts as long as this object."""

    def __init__(
        self, batch: Batch, pool: Pool, window: int | None, both_ways: bool = False
    ) -> None:
        self._blocks = [array("q", each.blocks_of(window)) for each in batch.chunks]
        pool_blocks = pool.plan.window_blocks.get(window or 0, pool.plan.blocks)
        ends = array("q")
        pieces = []
        for (chunk, rows), blocks in zip(batch.chunk_rows(), self._blocks, strict=True):
            if len(blocks) < blocks_for(chunk.end) or max(blocks) >= pool_blocks:
                raise IndexError("a chunk has too few blocks, or one that the pool lacks")
            ends.extend(range(chunk.start + 1, chunk.end + 1))
            for row in range(rows.start, rows.stop, PIECE_ROWS):
                size = min(PIECE_ROWS, rows.stop - row)
                pieces.append(Piece(row, size, chunk.start + row - rows.start, blocks))
        for run, rows in batch.both_ways_rows() if both_ways else ():
            ends[rows] = array("q", [run.end] * (run.end - run.start))
        self.fields = Contexts(table(pieces), len(pieces), ends)


def layer_fields(layer: LayerAttention, cache: Tensor, sinks: Tensor | None = None) -> Layer:
    return Layer(
        cache,
        *layer.shape,
        scale=layer.scale,
        window=min(layer.window or _NO_WINDOW, _NO_WINDOW),
        softcap=layer.softcap or 0,
        sinks=0 if sinks is None else sinks.float().contiguous(),
    )


def new_scratch(model: Layers, threads: int) -> Rows:
    shapes = {layer.shape for layer in model.attention}
    size = max((scratch_size(*shape) for shape in shapes), default=0)
    return rows_of(torch.empty(threads, size))
