"""Runs the model on the Triton kernels.

Each launch depends on the `Layout` of the batch and never on its contents. That is what lets a CUDA
graph replay the launches for another batch with the same layout.
"""

import functools
import math

import torch
import torch.nn.functional as F
import triton
from torch import Tensor

from engine_worker.torch_engine.batch import Batch
from engine_worker.torch_engine.families.model import Model, Rotation
from engine_worker.torch_engine.kernels.cuda import attention_kernels, row_kernels, tiling
from engine_worker.torch_engine.kernels.cuda.kernel_batch import (
    MERGE_FIELDS,
    TILE_FIELDS,
    KernelBatch,
    Layout,
    pack,
)
from engine_worker.torch_engine.kernels.operators import RowKernels, WithRowKernels
from engine_worker.torch_engine.transfer import upload


def _project(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if rows.shape[0] != 1:
        return F.linear(rows, weight, bias)
    outputs, width = weight.shape
    out = rows.new_empty((1, outputs))
    # A large matrix streams fastest with two outputs to a program, which keeps the most loads
    # in flight. A small one gains nothing from so many programs.
    per_program = 2 if width >= 512 else 64
    grid = (math.ceil(outputs / per_program),)
    row_kernels.project[grid](
        row=rows,
        weight=weight,
        bias=bias,
        out=out,
        OUTPUTS=outputs,
        WIDTH=width,
        PER_PROGRAM=per_program,
        SPAN=min(2048, triton.next_power_of_2(width)),
    )
    return out


def _add_norm(residual: Tensor, update: Tensor | None, weight: Tensor, eps: float) -> Tensor:
    rows, width = residual.shape
    out = torch.empty_like(residual)
    row_kernels.add_norm[(rows,)](
        residual=residual,
        update=update,
        weight=weight,
        out=out,
        EPS=eps,
        WIDTH=width,
        PADDED_WIDTH=triton.next_power_of_2(width),
        num_warps=8,
    )
    return out


def _activate(gate_up: Tensor) -> Tensor:
    rows = gate_up.shape[0]
    width = gate_up.shape[1] // 2
    out = gate_up.new_empty((rows, width))
    columns_per_program = 1024
    grid = (rows, math.ceil(width / columns_per_program))
    row_kernels.activate[grid](gate_up, out, WIDTH=width, SPAN=columns_per_program)
    return out


TRITON_ROW_KERNELS = RowKernels(_project, _add_norm, _activate)


class FusedExecutor:
    def __init__(
        self, model: Model, pool: Tensor, for_rows: RowKernels = TRITON_ROW_KERNELS
    ) -> None:
        self.model = model
        self.pool = pool.unbind()
        self.row_kernels = for_rows

        # Triton's tensors have sides that are powers of two.
        shape = model.attention
        heads_per_kv_head = shape.heads // shape.kv_heads
        self.padded_dim = max(tiling.SHORTEST_SIDE, triton.next_power_of_2(shape.head_dim))
        self.decode_queries = max(tiling.SHORTEST_SIDE, triton.next_power_of_2(heads_per_kv_head))

        self.prefill_queries, self.keys_per_pass = tiling.choose_tiling(
            tiling.gpu_of(model.device), self.padded_dim, model.dtype, self.decode_queries
        )
        self.tile_rows: int = self.prefill_queries // heads_per_kv_head

    def run(self, batch: Batch) -> Tensor:
        kernels = self.kernels(batch)
        batch.carry_into(kernels.batch.tokens)
        outputs = upload(batch.outputs, self.model.device)
        return self.model.forward(kernels.batch.tokens, outputs, kernels)

    def run_all_rows(self, layout: Layout, array: Tensor) -> Tensor:
        """Run a packed batch that is already on the device. This is what a graph captures."""
        batch = layout.view(array)
        return self.model.forward(batch.tokens, outputs=None, kernels=self._kernels_for(batch))

    def kernels(self, batch: Batch) -> "FusedKernels":
        layout, array = pack(batch, self.tile_rows)
        device_array = upload(array, self.model.device)
        return self._kernels_for(layout.view(device_array))

    def _kernels_for(self, batch: KernelBatch) -> "FusedKernels":
        return FusedKernels(self, batch)


class FusedKernels(WithRowKernels):
    def __init__(self, executor: FusedExecutor, batch: KernelBatch) -> None:
        super().__init__(executor.row_kernels)
        shape = executor.model.attention
        self.batch = batch
        self.positions = batch.positions
        self._executor = executor
        self._shape = shape

        # The float32 results of the decode tiles, which wait here to be merged.
        tile_count = len(batch.decode_tiles) // TILE_FIELDS
        empty = functools.partial(torch.empty, dtype=torch.float32, device=executor.model.device)
        self._log_masses = empty(tile_count, shape.heads)
        self._partials = empty(tile_count, shape.heads, shape.head_dim)

    def attend(
        self, layer: int, qkv: Tensor, rotation: Rotation | None = None, sinks: Tensor | None = None
    ) -> Tensor:
        batch = self.batch
        if rotation:
            self._rotate_and_store(layer, qkv, rotation)
        else:
            self._store(layer, qkv)

        out = qkv.new_empty((qkv.shape[0], self._shape.heads * self._shape.head_dim))
        if batch.prefill_tiles.numel():
            self._attend_tiles(layer, qkv, sinks, out, partial=False)
        if batch.merges.numel():
            self._attend_tiles(layer, qkv, sinks, out, partial=True)
            self._merge_decodes(out)
        return out

    def _store(self, layer: int, qkv: Tensor) -> None:
        shape = self._shape
        kv_width = 2 * shape.kv_heads * shape.head_dim
        columns_per_program = 1024
        grid = (qkv.shape[0], math.ceil(kv_width / columns_per_program))
        row_kernels.store[grid](
            qkv=qkv,
            cache=self._executor.pool[layer],
            slots=self.batch.slots,
            QUERY_WIDTH=shape.heads * shape.head_dim,
            KV_WIDTH=kv_width,
            SPAN=columns_per_program,
        )

    def _rotate_and_store(self, layer: int, qkv: Tensor, rotation: Rotation) -> None:
        shape = self._shape
        query_norm, key_norm = rotation.head_norms or (None, None)
        all_heads = shape.heads + 2 * shape.kv_heads
        heads_per_program = 16
        grid = (qkv.shape[0], math.ceil(all_heads / heads_per_program))
        row_kernels.rotate_and_store[grid](
            qkv=qkv,
            cache=self._executor.pool[layer],
            slots=self.batch.slots,
            cosines=rotation.angles.cos,
            sines=rotation.angles.sin,
            query_norm=query_norm,
            key_norm=key_norm,
            EPS=rotation.eps,
            HEADS=shape.heads,
            KV_HEADS=shape.kv_heads,
            DIM=shape.head_dim,
            PADDED_DIM=self._executor.padded_dim,
            SPAN=heads_per_program,
        )

    def _attend_tiles(
        self, layer: int, qkv: Tensor, sinks: Tensor | None, out: Tensor, *, partial: bool
    ) -> None:
        """The prefills, into `out`. With `partial`, the decodes' segments, yet to be merged."""
        executor = self._executor
        shape = self._shape
        attention = shape.layers[layer]
        tiles = self.batch.decode_tiles if partial else self.batch.prefill_tiles
        queries = executor.decode_queries if partial else executor.prefill_queries
        tile_count = tiles.numel() // TILE_FIELDS
        grid = (tile_count * shape.kv_heads,)
        attention_kernels.attend[grid](
            qkv=qkv,
            cache=executor.pool[layer],
            tiles=tiles,
            blocks=self.batch.blocks,
            out=self._partials if partial else out,
            log_masses=self._log_masses if partial else None,
            sinks=sinks,
            SCALE=attention.scale,
            SOFTCAP=attention.softcap or 0,
            WINDOW=attention.window or 0,
            HEADS=shape.heads,
            KV_HEADS=shape.kv_heads,
            DIM=shape.head_dim,
            PADDED_DIM=executor.padded_dim,
            QUERIES=queries,
            KEYS=executor.keys_per_pass,
            PARTIAL=partial,
            num_warps=8 if queries >= 128 else 4,
            num_stages=3,
        )

    def _merge_decodes(self, out: Tensor) -> None:
        shape = self._shape
        decode_count = self.batch.merges.numel() // MERGE_FIELDS
        grid = (decode_count, shape.heads)
        attention_kernels.merge[grid](
            partials=self._partials,
            log_masses=self._log_masses,
            merges=self.batch.merges,
            out=out,
            HEADS=shape.heads,
            DIM=shape.head_dim,
            PADDED_DIM=self._executor.padded_dim,
            num_warps=2,
        )
