"""Runs the model on the Triton kernels.

Each launch depends on the `Layout` of the batch and never on its contents. That is what lets a CUDA
graph replay the launches for another batch with the same layout.
"""

import math

import torch
import torch.nn.functional as F
import triton
from torch import Tensor

from engine_worker.torch_engine.adapters.step import StepAdapters
from engine_worker.torch_engine.batch import Batch, Indices
from engine_worker.torch_engine.families.model import Model, Rotation
from engine_worker.torch_engine.kernels.cuda import row_kernels
from engine_worker.torch_engine.kernels.cuda.kernel_batch import KernelBatch, Layout, pack
from engine_worker.torch_engine.kernels.cuda.tiled_attention import TiledAttention
from engine_worker.torch_engine.kernels.gathered import both_ways_groups
from engine_worker.torch_engine.kernels.operators import RowKernels, WithRowKernels
from engine_worker.torch_engine.layers import LayerKind
from engine_worker.torch_engine.pool import Pool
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
    """Each kind of layer has its own blocks and tiles, so a batch is packed once for each."""

    attention_class = TiledAttention

    def __init__(self, model: Model, pool: Pool, for_rows: RowKernels = TRITON_ROW_KERNELS) -> None:
        self.model = model
        self.pool = pool
        self.row_kernels = for_rows
        self.tiles = {
            layer.kind: self.attention_class.choose_tiles(layer.shape, model)
            for layer in model.attention
        }

    def run(self, batch: Batch) -> Tensor:
        kernels = self.kernels(batch)
        batch.carry_into(kernels.tokens)
        outputs = upload(batch.outputs, self.model.device)
        return self.model.forward(kernels.tokens, outputs, kernels)

    def run_all_rows(
        self, packed: dict[LayerKind, KernelBatch], adapters: StepAdapters | None = None
    ) -> Tensor:
        """Run a packed batch that is already on the device. This is what a graph captures."""
        kernels = FusedKernels(self, Batch.of([], adapters=adapters), packed)
        return self.model.forward(kernels.tokens, outputs=None, kernels=kernels)

    def pack(self, batch: Batch, pad_to: int = 0) -> dict[LayerKind, tuple[Layout, Indices]]:
        return {
            (shape, window): pack(batch, tiles.rows, window, pad_to)
            for (shape, window), tiles in self.tiles.items()
        }

    def upload(self, batch: Batch, pad_to: int = 0) -> dict[LayerKind, KernelBatch]:
        return {
            kind: layout.view(upload(array, self.model.device))
            for kind, (layout, array) in self.pack(batch, pad_to).items()
        }

    def kernels(self, batch: Batch) -> "FusedKernels":
        return FusedKernels(self, batch, self.upload(batch))


def tokens_in(packed: dict[LayerKind, KernelBatch]) -> Tensor:
    """Each kind has a copy of the tokens, and the model reads the first."""
    return next(iter(packed.values())).tokens


class FusedKernels(WithRowKernels):
    def __init__(
        self, executor: FusedExecutor, batch: Batch, packed: dict[LayerKind, KernelBatch]
    ) -> None:
        super().__init__(executor.row_kernels)
        self.batch = batch
        self.tokens = tokens_in(packed)
        self.positions = next(iter(packed.values())).positions
        self.states = executor.pool.states
        self._model = executor.model
        self._caches = executor.pool.layers
        self._attention = {
            (shape, window): executor.attention_class(shape, tiles, packed[shape, window])
            for (shape, window), tiles in executor.tiles.items()
        }

    def attend(
        self, layer: int, qkv: Tensor, rotation: Rotation | None = None, sinks: Tensor | None = None
    ) -> Tensor:
        cache = self._caches[layer]
        attention = self._model.attention[layer]
        tiled = self._attention[attention.kind]
        if rotation:
            tiled.rotate_and_store(qkv, cache, rotation)
        elif attention.shares is None:
            tiled.store(qkv, cache)
        out = tiled.attend(qkv, cache, attention, sinks)

        heads, _, head_dim = attention.shape
        for group in both_ways_groups(self._model, self.batch, attention):
            queries = torch.unflatten(qkv, 1, (-1, head_dim))[:, :heads]
            out[group.rows] = group.attend(queries, cache, attention, sinks).flatten(1)
        return out
