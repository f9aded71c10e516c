"""Launches the kernels of attention, for one step and one kind of layer."""

import functools
import math
from typing import NamedTuple

import torch
import triton
from torch import Tensor

from engine_worker.torch_engine.families.model import Model, Rotation
from engine_worker.torch_engine.kernels.cuda import attention_kernels, row_kernels, tiling
from engine_worker.torch_engine.kernels.cuda.kernel_batch import (
    MERGE_FIELDS,
    TILE_FIELDS,
    KernelBatch,
)
from engine_worker.torch_engine.layers import AttentionShape, LayerAttention


class Tiles(NamedTuple):
    """The sides of a program's tensors, which in Triton are powers of two."""

    padded_dim: int
    decode_queries: int
    prefill_queries: int
    keys_per_pass: int
    heads_per_kv_head: int

    @property
    def rows(self) -> int:
        """Of a prefill's tile."""
        return self.prefill_queries // self.heads_per_kv_head


class TiledAttention:
    @classmethod
    def choose_tiles(cls, shape: AttentionShape, model: Model) -> Tiles:
        heads_per_kv_head = shape.heads // shape.kv_heads
        padded_dim = max(tiling.SHORTEST_SIDE, triton.next_power_of_2(shape.head_dim))
        decode_queries = max(tiling.SHORTEST_SIDE, triton.next_power_of_2(heads_per_kv_head))
        prefill_queries, keys_per_pass = tiling.choose_tiling(
            tiling.gpu_of(model.device), padded_dim, model.dtype, decode_queries
        )
        return Tiles(padded_dim, decode_queries, prefill_queries, keys_per_pass, heads_per_kv_head)

    def __init__(self, shape: AttentionShape, tiles: Tiles, batch: KernelBatch) -> None:
        self._shape = shape
        self._tiles = tiles
        self._batch = batch

        # The float32 results of the decode tiles, which wait here to be merged.
        tile_count = len(batch.decode_tiles) // TILE_FIELDS
        empty = functools.partial(torch.empty, dtype=torch.float32, device=batch.tokens.device)
        self._log_masses = empty(tile_count, shape.heads)
        self._partials = empty(tile_count, shape.heads, shape.head_dim)

    def attend(
        self, qkv: Tensor, cache: Tensor, layer: LayerAttention, sinks: Tensor | None
    ) -> Tensor:
        """Once the step's keys and values are stored. The result is [rows, heads * head_dim]."""
        out = qkv.new_empty((qkv.shape[0], self._shape.heads * self._shape.head_dim))
        if self._batch.prefill_tiles.numel():
            self._attend_tiles(qkv, cache, layer, sinks, out, partial=False)
        if self._batch.merges.numel():
            self._attend_tiles(qkv, cache, layer, sinks, out, partial=True)
            self._merge_decodes(out)
        return out

    def store(self, qkv: Tensor, cache: Tensor) -> None:
        shape = self._shape
        kv_width = 2 * shape.kv_heads * shape.head_dim
        columns_per_program = 1024
        grid = (qkv.shape[0], math.ceil(kv_width / columns_per_program))
        row_kernels.store[grid](
            qkv=qkv,
            cache=cache,
            slots=self._batch.slots,
            QUERY_WIDTH=shape.heads * shape.head_dim,
            KV_WIDTH=kv_width,
            SPAN=columns_per_program,
        )

    def rotate_and_store(self, qkv: Tensor, cache: Tensor, rotation: Rotation) -> None:
        shape = self._shape
        query_norm, key_norm = rotation.head_norms or (None, None)
        all_heads = shape.heads + 2 * shape.kv_heads
        heads_per_program = 16
        grid = (qkv.shape[0], math.ceil(all_heads / heads_per_program))
        row_kernels.rotate_and_store[grid](
            qkv=qkv,
            cache=cache,
            slots=self._batch.slots,
            cosines=rotation.angles.cos,
            sines=rotation.angles.sin,
            query_norm=query_norm,
            key_norm=key_norm,
            EPS=rotation.eps,
            HEADS=shape.heads,
            KV_HEADS=shape.kv_heads,
            DIM=shape.head_dim,
            PADDED_DIM=self._tiles.padded_dim,
            SPAN=heads_per_program,
        )

    def _attend_tiles(
        self,
        qkv: Tensor,
        cache: Tensor,
        layer: LayerAttention,
        sinks: Tensor | None,
        out: Tensor,
        *,
        partial: bool,
    ) -> None:
        """The prefills, into `out`. With `partial`, the decodes' segments, yet to be merged."""
        shape = self._shape
        tiles = self._batch.decode_tiles if partial else self._batch.prefill_tiles
        queries = self._tiles.decode_queries if partial else self._tiles.prefill_queries
        tile_count = tiles.numel() // TILE_FIELDS
        grid = (tile_count * shape.kv_heads,)
        attention_kernels.attend[grid](
            qkv=qkv,
            cache=cache,
            tiles=tiles,
            blocks=self._batch.blocks,
            out=self._partials if partial else out,
            log_masses=self._log_masses if partial else None,
            sinks=sinks,
            SCALE=layer.scale,
            SOFTCAP=layer.softcap or 0,
            WINDOW=layer.window or 0,
            HEADS=shape.heads,
            KV_HEADS=shape.kv_heads,
            DIM=shape.head_dim,
            PADDED_DIM=self._tiles.padded_dim,
            QUERIES=queries,
            KEYS=self._tiles.keys_per_pass,
            PARTIAL=partial,
            num_warps=8 if queries >= 128 else 4,
            num_stages=3,
        )

    def _merge_decodes(self, out: Tensor) -> None:
        shape = self._shape
        decode_count = self._batch.merges.numel() // MERGE_FIELDS
        grid = (decode_count, shape.heads)
        attention_kernels.merge[grid](
            partials=self._partials,
            log_masses=self._log_masses,
            merges=self._batch.merges,
            out=out,
            HEADS=shape.heads,
            DIM=shape.head_dim,
            PADDED_DIM=self._tiles.padded_dim,
            num_warps=2,
        )
