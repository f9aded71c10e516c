"""The executor of the usual kernels, with its products and its attention replaced."""

from typing import Any

from torch import Tensor

from engine_worker.torch_engine.families.model import Model
from engine_worker.torch_engine.kernels.cuda.fused import FusedExecutor, FusedKernels
from engine_worker.torch_engine.kernels.cuda.kernel_batch import (
    MERGE_FIELDS,
    TILE_FIELDS,
    KernelBatch,
)
from engine_worker.torch_engine.kernels.fixed_order import attention
from engine_worker.torch_engine.kernels.fixed_order.product import multiply


class FixedOrderExecutor(FusedExecutor):
    def __init__(self, model: Model, pool: Tensor) -> None:
        super().__init__(model, pool)
        # A tile's shape decides which threads share a sum, so prefills and decodes have the same.
        queries = max(min(self.prefill_queries, 64), self.decode_queries)
        self.prefill_queries = queries
        self.decode_queries = queries
        self.tile_rows = queries // (model.attention.heads // model.attention.kv_heads)
        # The usual pass over the widest heads would not fit a small GPU's shared memory.
        if self.padded_dim * model.dtype.itemsize > 512:
            self.keys_per_pass = 16

    def _kernels_for(self, batch: KernelBatch) -> FusedKernels:
        return FixedOrderKernels(self, batch)


class FixedOrderKernels(FusedKernels):
    def __init__(self, executor: FusedExecutor, batch: KernelBatch) -> None:
        super().__init__(executor, batch)
        # A decode may have a single tile, which then has a result for every lane.
        tile_count, heads, head_dim = self._partials.shape
        self._log_masses = self._log_masses.new_empty(tile_count, attention.LANES, heads)
        self._partials = self._partials.new_empty(tile_count, attention.LANES, heads, head_dim)
        self._shared_settings: dict[str, Any] = {
            "HEADS": heads,
            "DIM": head_dim,
            "PADDED_DIM": executor.padded_dim,
            "LANES": attention.LANES,
            "STRIPE": attention.STRIPE,
            "enable_fp_fusion": False,
        }

    def project(self, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return multiply(rows, weight, bias, rows.dtype)

    def _attend_tiles(
        self, layer: int, qkv: Tensor, sinks: Tensor | None, out: Tensor, *, partial: bool
    ) -> None:
        scale, window, softcap, _ = self._shape.layers[layer]
        assert sinks is None and not softcap  # no native family has either
        kv_heads = self._shape.kv_heads
        tiles = self.batch.decode_tiles if partial else self.batch.prefill_tiles
        attention.attend[(len(tiles) // TILE_FIELDS * kv_heads,)](
            qkv=qkv,
            cache=self._executor.pool[layer],
            tiles=tiles,
            blocks=self.batch.blocks,
            out=out,
            averages=self._partials,
            log_masses=self._log_masses,
            partial=int(partial),
            SCALE=scale,
            WINDOW=window or 0,
            KV_HEADS=kv_heads,
            QUERIES=self._executor.prefill_queries,
            KEYS=self._executor.keys_per_pass,
            **self._shared_settings,
            num_warps=4,
            num_stages=3,
        )

    def _merge_decodes(self, out: Tensor) -> None:
        merges = self.batch.merges
        attention.merge[(len(merges) // MERGE_FIELDS, self._shape.heads)](
            averages=self._partials,
            log_masses=self._log_masses,
            merges=merges,
            positions=self.positions,
            out=out,
            **self._shared_settings,
            num_warps=1,
        )
