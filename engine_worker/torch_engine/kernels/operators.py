"""The operators that take each row by itself, in torch. None touches the KV pool."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from engine_worker.torch_engine.batch import Batch
from engine_worker.torch_engine.families.model import Model, Rotation
from engine_worker.torch_engine.layers import AttentionShape
from engine_worker.torch_engine.transfer import upload


class RowKernels(NamedTuple):
    """The methods of `Kernels` that need nothing of the batch. Each can be replaced by itself."""

    project: Callable[[Tensor, Tensor, Tensor | None], Tensor]
    add_norm: Callable[[Tensor, Tensor | None, Tensor, float], Tensor]
    activate: Callable[[Tensor], Tensor]


def _add_norm(residual: Tensor, update: Tensor | None, weight: Tensor, eps: float) -> Tensor:
    if update is not None:
        residual.add_(update)
    return torch.rms_norm(residual, weight.shape, weight, eps)


def _activate(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, 1)
    return F.silu(gate).mul_(up)


PLAIN_ROW_KERNELS = RowKernels(F.linear, _add_norm, _activate)


class WithRowKernels:
    def __init__(self, row_kernels: RowKernels) -> None:
        self._row_kernels = row_kernels

    def project(self, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return self._row_kernels.project(rows, weight, bias)

    def add_norm(
        self, residual: Tensor, update: Tensor | None, weight: Tensor, eps: float
    ) -> Tensor:
        return self._row_kernels.add_norm(residual, update, weight, eps)

    def activate(self, gate_up: Tensor) -> Tensor:
        return self._row_kernels.activate(gate_up)


class RowOperators(WithRowKernels):
    """The methods of `Kernels` that treat each row by itself."""

    def __init__(
        self, model: Model, batch: Batch, row_kernels: RowKernels = PLAIN_ROW_KERNELS
    ) -> None:
        super().__init__(row_kernels)
        self.batch = batch
        self.positions = upload(batch.positions, model.device)

    def rotate(self, qkv: Tensor, rotation: Rotation, shape: AttentionShape) -> None:
        """Norm and rotate the queries and keys, in place."""
        heads = torch.unflatten(qkv, 1, (-1, shape.head_dim))
        queries_and_keys = heads[:, : shape.heads + shape.kv_heads]
        if rotation.head_norms:
            query_norm, key_norm = rotation.head_norms
            queries, keys = queries_and_keys.tensor_split([shape.heads], 1)
            queries.copy_(_add_norm(queries, None, query_norm, rotation.eps))
            keys.copy_(_add_norm(keys, None, key_norm, rotation.eps))
        cos, sin = rotation.angles.for_whole_heads
        swapped_halves = queries_and_keys.roll(shape.head_dim // 2, 2)
        queries_and_keys.mul_(cos).addcmul_(swapped_halves, sin)
