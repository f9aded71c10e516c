"""Runs the model in float32 on the CPU.

Each matrix product flushes the processor's caches, after which a small torch operator costs several
times what numpy's does, and gives up the GIL too. So a step of few rows does its small work in numpy.
"""

import numpy as np
import torch
from torch import Tensor

from engine_worker.engines.torch.batch import Batch
from engine_worker.engines.torch.families.llama import Llama
from engine_worker.engines.torch.kernels.cpu.pages import Floats, PagedDecodes, PagedPrefill, Pages
from engine_worker.engines.torch.kernels.plain import RowOperators
from engine_worker.scheduling.step import BLOCK_SIZE

# Past this, torch's threads gain more than its overhead loses.
_FEW_ROWS = 32


class CpuExecutor:
    def __init__(self, model: Llama, pool: Tensor) -> None:
        self._model = model
        self._pool = [Pages(cache) for cache in pool]

    def run(self, batch: Batch) -> Tensor:
        kind = _FewRowKernels if len(batch.tokens) <= _FEW_ROWS else _PagedKernels
        tokens, outputs = torch.from_numpy(batch.tokens), torch.from_numpy(batch.outputs)
        # SiLU overflows harmlessly, and the sampler reports NaNs for the row that has them.
        with np.errstate(all="ignore"):
            return self._model.forward(tokens, outputs, kind(self._model, self._pool, batch))


class _PagedKernels(RowOperators):
    def __init__(self, model: Llama, pool: list[Pages], batch: Batch) -> None:
        super().__init__(model, batch)
        self._pool = pool
        self._blocks, self._places = np.divmod(batch.slots, BLOCK_SIZE)
        windows = set(model.config.sliding_windows)
        single = {
            rows.start: chunk for chunk, rows in batch.spans() if chunk.end - chunk.start == 1
        }
        several = [(chunk, rows) for chunk, rows in batch.spans() if rows.start not in single]
        self._decodes = {
            window: PagedDecodes(model.config, single, window) for window in windows if single
        }
        self._prefills = {
            window: [PagedPrefill(model, *span, window) for span in several] for window in windows
        }

    def attend(self, layer: int, qkv: Tensor, head_norms: tuple[Tensor, Tensor] | None) -> Tensor:
        config, pages = self._config, self._pool[layer]
        self.rotate(qkv, head_norms)
        heads = self._heads(qkv)
        keys_from, values_from = config.num_attention_heads, -config.num_key_value_heads
        pages.store(
            self._blocks, self._places, heads[:, keys_from:values_from], heads[:, values_from:]
        )
        queries, window = heads[:, :keys_from], config.sliding_windows[layer]
        attended = np.empty(queries.shape, np.float32)
        if decodes := self._decodes.get(window):
            attended[decodes.rows] = decodes.attend(queries[decodes.rows], pages)
        for prefill in self._prefills[window]:
            attended[prefill.rows] = prefill.attend(torch.from_numpy(queries), pages).numpy()
        return torch.from_numpy(attended.reshape(len(attended), -1))

    def _heads(self, qkv: Tensor) -> Floats:
        return qkv.numpy().reshape(len(self._blocks), -1, self._config.head_dim)


class _FewRowKernels(_PagedKernels):
    def __init__(self, model: Llama, pool: list[Pages], batch: Batch) -> None:
        super().__init__(model, pool, batch)
        halves = len(batch.tokens), 1, 2, -1
        self._turns = self._cos.numpy().reshape(halves), self._sin.numpy().reshape(halves)

    def add_norm(self, residual: Tensor, update: Tensor | None, weight: Tensor) -> Tensor:
        rows = residual.numpy()
        if update is not None:
            rows += update.numpy()
        return torch.from_numpy(self._norm(rows, weight))

    def activate(self, gate_up: Tensor) -> Tensor:
        both, width = gate_up.numpy(), self._config.intermediate_size
        gate = both[:, :width]
        return torch.from_numpy(gate / (1 + np.exp(-gate)) * both[:, width:])

    def rotate(self, qkv: Tensor, head_norms: tuple[Tensor, Tensor] | None) -> None:
        keys_from, (cos, sin) = self._config.num_attention_heads, self._turns
        turning = self._heads(qkv)[:, : -self._config.num_key_value_heads]
        if head_norms:
            for part, weight in zip(
                (turning[:, :keys_from], turning[:, keys_from:]), head_norms, strict=True
            ):
                part[:] = self._norm(part, weight)
        halves = turning.reshape(*turning.shape[:2], 2, -1)
        np.add(halves * cos, halves[:, :, ::-1] * sin, out=halves)

    def _norm(self, rows: Floats, weight: Tensor) -> Floats:
        squares = np.vecdot(rows, rows)[..., None] / rows.shape[-1]
        normed: Floats = rows / np.sqrt(squares + self._config.rms_norm_eps) * weight.numpy()
        return normed
