"""The plain path: torch's own operators, on any device. The fast paths are checked against it."""

import torch
from torch import Tensor

from engine_worker.torch_engine.batch import Batch
from engine_worker.torch_engine.families.model import Model, Rotation
from engine_worker.torch_engine.kernels.gathered import both_ways_groups, group_chunks
from engine_worker.torch_engine.kernels.latent import LatentAttention
from engine_worker.torch_engine.kernels.operators import (
    PLAIN_ROW_KERNELS,
    RowKernels,
    RowOperators,
)
from engine_worker.torch_engine.pool import Pool
from engine_worker.torch_engine.transfer import upload


class PlainExecutor:
    def __init__(
        self, model: Model, pool: Pool, row_kernels: RowKernels = PLAIN_ROW_KERNELS
    ) -> None:
        self._row_kernels = row_kernels
        self._model = model
        self._pool = pool

    def run(self, batch: Batch) -> Tensor:
        tokens = batch.upload_tokens(self._model.device)
        outputs = upload(batch.outputs, self._model.device)
        return self._model.forward(tokens, outputs, self.kernels(batch))

    def kernels(self, batch: Batch) -> "PlainKernels":
        return PlainKernels(self._model, self._pool, batch, self._row_kernels)


class PlainKernels(RowOperators):
    def __init__(self, model: Model, pool: Pool, batch: Batch, row_kernels: RowKernels) -> None:
        super().__init__(model, batch, row_kernels)
        self.states = pool.states
        self._model = model
        self._caches = pool.layers

        # Layers with the same sliding window read the same slots, so these are kept by window.
        windows = {layer.window for layer in model.attention if not layer.is_latent}
        latent_windows = {layer.window for layer in model.attention if layer.is_latent}
        self._slots = {
            window: upload(batch.slots(window), model.device) for window in windows | latent_windows
        }
        self._groups = {
            window: group_chunks(model, batch.chunk_rows(), window) for window in windows
        }
        self._latents = {window: LatentAttention(model, batch, window) for window in latent_windows}

    def attend(
        self, layer: int, qkv: Tensor, rotation: Rotation | None = None, sinks: Tensor | None = None
    ) -> Tensor:
        cache = self._caches[layer]
        attention = self._model.attention[layer]
        shape = attention.shape
        if rotation:
            self.rotate(qkv, rotation, shape)
        heads = torch.unflatten(qkv, 1, (-1, shape.head_dim))
        queries, keys_and_values = heads.tensor_split([shape.heads], 1)
        if attention.shares is None:
            cache.index_copy_(0, self._slots[attention.window], keys_and_values)

        attended = queries.new_empty(queries.shape)  # [rows, heads, head_dim]
        both_ways = both_ways_groups(self._model, self.batch, attention)
        for group in (*self._groups[attention.window], *both_ways):
            attended[group.rows] = group.attend(queries, cache, attention, sinks)
        return attended.flatten(1)

    def attend_to_latents(
        self, layer: int, queries: Tensor, latents: Tensor, matrices: Tensor, sinks: Tensor | None
    ) -> Tensor:
        cache = self._caches[layer]
        attention = self._model.attention[layer]
        assert not attention.both_ways  # no family has both
        cache.index_copy_(0, self._slots[attention.window], latents)
        return self._latents[attention.window].attend(queries, cache, matrices, attention, sinks)
