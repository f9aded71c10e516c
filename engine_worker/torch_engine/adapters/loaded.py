"""An adapter in host memory, arranged by the matrices that the model's code multiplies by."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from engine_worker.checkpoints.lora import Matrix, Pair


class Target(NamedTuple):
    """Where the model computes one of a checkpoint's projections. Native code fuses some."""

    projection: str  # such as "model.layers.0.self_attn.qkv_proj"
    inputs: int
    columns: slice  # of that projection's output


class Term(NamedTuple):
    """Adds `scale * (row @ a.T) @ b.T` to some columns of a projection's output."""

    a: Tensor  # float32 [rank, inputs]
    b: Tensor  # float32 [columns, rank]
    scale: float
    columns: slice


@dataclass(frozen=True, eq=False)
class LoadedAdapter:
    terms: Mapping[str, tuple[Term, ...]]  # by projection; no two share a column
    rank: int  # the highest of its terms'

    @classmethod
    def of(cls, pairs: Mapping[str, Pair], targets: Mapping[str, Target]) -> "LoadedAdapter":
        """Both are by the checkpoint's name for a projection."""
        terms: dict[str, tuple[Term, ...]] = {}
        for name, (a, b, scale) in pairs.items():
            projection, _, columns = targets[name]
            term = Term(_as_tensor(a), _as_tensor(b), scale, columns)
            terms[projection] = (*terms.get(projection, ()), term)
        return cls(terms, rank=max(len(pair.a) for pair in pairs.values()))


def _as_tensor(matrix: Matrix) -> Tensor:
    """A view of the adapter's file, which is kept for peers anyway, if torch can use that."""
    return torch.from_numpy(np.require(matrix, requirements=["C", "ALIGNED", "WRITEABLE"]))
