"""The executor of the usual kernels, with its products and its attention replaced."""

import functools
from typing import Any

from torch import Tensor

from engine_worker.torch_engine.families.model import Model
from engine_worker.torch_engine.kernels.cuda.fused import TRITON_ROW_KERNELS, FusedExecutor
from engine_worker.torch_engine.kernels.cuda.kernel_batch import (
    MERGE_FIELDS,
    TILE_FIELDS,
    KernelBatch,
)
from engine_worker.torch_engine.kernels.cuda.tiled_attention import TiledAttention, Tiles
from engine_worker.torch_engine.kernels.fixed_order import attention
from engine_worker.torch_engine.kernels.fixed_order.product import multiply
from engine_worker.torch_engine.layers import AttentionShape, LayerAttention
from engine_worker.torch_engine.pool import Pool

# With so few rows, large tiles would leave some of a GPU's processors without one.
_MOST_ROWS_IN_SMALL_TILES = 512


class FixedOrderAttention(TiledAttention):
    @classmethod
    def choose_tiles(cls, shape: AttentionShape, model: Model) -> Tiles:
        usual = super().choose_tiles(shape, model)
        # A tile's shape decides which threads share a sum, so prefills and decodes have the same.
        queries = max(min(usual.prefill_queries, 64), usual.decode_queries)
        # The usual pass over the widest heads would not fit a small GPU's shared memory.
        is_widest = usual.padded_dim * model.dtype.itemsize > 512
        keys = 16 if is_widest else usual.keys_per_pass
        return usual._replace(prefill_queries=queries, decode_queries=queries, keys_per_pass=keys)

    def __init__(self, shape: AttentionShape, tiles: Tiles, batch: KernelBatch) -> None:
        super().__init__(shape, tiles, batch)
        # A decode may have a single tile, which then has a result for every lane.
        tile_count, heads, head_dim = self._partials.shape
        self._log_masses = self._log_masses.new_empty(tile_count, attention.LANES, heads)
        self._partials = self._partials.new_empty(tile_count, attention.LANES, heads, head_dim)
        self._shared_settings: dict[str, Any] = {
            "HEADS": heads,
            "DIM": head_dim,
            "PADDED_DIM": tiles.padded_dim,
            "LANES": attention.LANES,
            "STRIPE": attention.STRIPE,
            "enable_fp_fusion": False,
        }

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
        assert sinks is None and not layer.softcap  # no native family has either
        kv_heads = self._shape.kv_heads
        tiles = self._batch.decode_tiles if partial else self._batch.prefill_tiles
        attention.attend[(len(tiles) // TILE_FIELDS * kv_heads,)](
            qkv=qkv,
            cache=cache,
            tiles=tiles,
            blocks=self._batch.blocks,
            out=out,
            averages=self._partials,
            log_masses=self._log_masses,
            partial=int(partial),
            SCALE=layer.scale,
            WINDOW=layer.window or 0,
            KV_HEADS=kv_heads,
            QUERIES=self._tiles.prefill_queries,
            KEYS=self._tiles.keys_per_pass,
            **self._shared_settings,
            num_warps=4,
            num_stages=3,
        )

    def _merge_decodes(self, out: Tensor) -> None:
        merges = self._batch.merges
        attention.merge[(len(merges) // MERGE_FIELDS, self._shape.heads)](
            averages=self._partials,
            log_masses=self._log_masses,
            merges=merges,
            positions=self._batch.positions,
            out=out,
            **self._shared_settings,
            num_warps=1,
        )


def _project(large_tiles: bool, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    large_tile = large_tiles and len(rows) > _MOST_ROWS_IN_SMALL_TILES
    return multiply(rows, weight, bias, rows.dtype, large_tile=large_tile)


class FixedOrderExecutor(FusedExecutor):
    attention_class = FixedOrderAttention

    def __init__(self, model: Model, pool: Pool, *, large_tiles: bool = False) -> None:
        """`large_tiles` only once `check_large_tiles` has passed."""
        project = functools.partial(_project, large_tiles)
        super().__init__(model, pool, TRITON_ROW_KERNELS._replace(project=project))
