"""Runs the model on the Triton kernels. No launch depends on more than a plan's layout."""

import math

import torch
import torch.nn.functional as F
import triton
from torch import Tensor

from engine_worker.engines.torch.batch import Batch
from engine_worker.engines.torch.families.llama import Llama
from engine_worker.engines.torch.kernels.cuda import attention_kernels, row_kernels
from engine_worker.engines.torch.kernels.cuda.kernel_batch import (
    MERGE_FIELDS,
    TILE_FIELDS,
    KernelBatch,
    Layout,
    pack,
)
from engine_worker.engines.torch.transfer import upload


class FusedExecutor:
    def __init__(self, model: Llama, pool: Tensor) -> None:
        self.model = model
        self.pool = pool.unbind()
        config = model.config
        self.padded_dim = max(16, triton.next_power_of_2(config.head_dim))
        group = config.num_attention_heads // config.num_key_value_heads
        # Wide rows get small tiles, to fit in shared memory.
        wide = self.padded_dim * model.dtype.itemsize > 256
        self.keys_per_pass = 32 if wide else 64
        self.decode_queries = max(16, triton.next_power_of_2(group))
        self.prefill_queries = max(32 if wide else 128, self.decode_queries)
        self.tile_rows: int = self.prefill_queries // group

    def run(self, batch: Batch) -> Tensor:
        kernels = self.kernels(batch)
        return self.model.forward(
            kernels.plan.tokens, upload(batch.outputs, self.model.device), kernels
        )

    def run_all_rows(self, layout: Layout, array: Tensor) -> Tensor:
        plan = layout.view(array)
        return self.model.forward(plan.tokens, None, FusedKernels(self, plan))

    def kernels(self, batch: Batch) -> "FusedKernels":
        layout, array = pack(batch, self.tile_rows)
        return FusedKernels(self, layout.view(upload(array, self.model.device)))


class FusedKernels:
    def __init__(self, runner: FusedExecutor, plan: KernelBatch) -> None:
        self.plan = plan
        self._runner = runner
        self._config = config = runner.model.config
        self._cos, self._sin = runner.model.rope.turns(plan.positions)
        self._heads = (
            config.num_attention_heads,
            config.num_key_value_heads,
            config.head_dim,
            runner.padded_dim,
        )
        shape = len(plan.decode_tiles) // TILE_FIELDS, config.num_attention_heads
        self._masses = self._cos.new_empty(shape)
        self._partials = self._cos.new_empty((*shape, config.head_dim))

    def project(self, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if rows.shape[0] != 1:
            return F.linear(rows, weight, bias)
        outputs, width = weight.shape
        out, span = rows.new_empty((1, outputs)), min(2048, triton.next_power_of_2(width))
        # Two outputs a program keep the most loads in flight. A small matrix gains nothing from that.
        per_program = 2 if width >= 512 else 64
        row_kernels.project[(math.ceil(outputs / per_program),)](
            rows, weight, bias, out, outputs, width, per_program, span
        )
        return out

    def add_norm(self, residual: Tensor, update: Tensor | None, weight: Tensor) -> Tensor:
        rows, width = residual.shape
        out, padded = torch.empty_like(residual), triton.next_power_of_2(width)
        row_kernels.add_norm[(rows,)](
            residual, update, weight, out, self._config.rms_norm_eps, width, padded, num_warps=8
        )
        return out

    def activate(self, gate_up: Tensor) -> Tensor:
        rows, width, span = gate_up.shape[0], self._config.intermediate_size, 1024
        out = gate_up.new_empty((rows, width))
        row_kernels.activate[(rows, math.ceil(width / span))](gate_up, out, width, span)
        return out

    def attend(self, layer: int, qkv: Tensor, head_norms: tuple[Tensor, Tensor] | None) -> Tensor:
        plan, cache, rows, span = self.plan, self._runner.pool[layer], qkv.shape[0], 16
        heads, kv_heads, head_dim, padded_dim = self._heads
        norms = *(head_norms or (None, None)), self._config.rms_norm_eps
        row_kernels.rotate_and_store[(rows, math.ceil((heads + 2 * kv_heads) / span))](
            qkv, cache, plan.slots, self._cos, self._sin, *norms, *self._heads, span
        )
        out = qkv.new_empty((rows, heads * head_dim))
        if plan.prefill_tiles.numel():
            self._attend_tiles(layer, qkv, plan.prefill_tiles, out, None)
        if decodes := plan.merges.numel() // MERGE_FIELDS:
            self._attend_tiles(layer, qkv, plan.decode_tiles, self._partials, self._masses)
            attention_kernels.merge[(decodes, heads)](
                self._partials,
                self._masses,
                plan.merges,
                out,
                heads,
                head_dim,
                padded_dim,
                num_warps=2,
            )
        return out

    def _attend_tiles(
        self, layer: int, qkv: Tensor, tiles: Tensor, out: Tensor, masses: Tensor | None
    ) -> None:
        runner, config = self._runner, self._config
        queries = runner.prefill_queries if masses is None else runner.decode_queries
        attention_kernels.attend[(tiles.numel() // TILE_FIELDS * config.num_key_value_heads,)](
            *(qkv, runner.pool[layer], tiles, self.plan.blocks, out, masses),
            math.log2(math.e) / math.sqrt(config.head_dim),
            config.sliding_windows[layer] or 0,
            *self._heads,
            QUERIES=queries,
            KEYS=runner.keys_per_pass,
            PARTIAL=masses is not None,
            num_warps=8 if queries >= 128 else 4,
            num_stages=3,
        )
