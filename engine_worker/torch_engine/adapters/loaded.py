"""An adapter in host memory, arranged by the matrices that the model's code multiplies by."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from engine_worker.checkpoints.lora import Lora
from engine_worker.torch_engine.parameters.base import Parameters


class Term(NamedTuple):
    """Adds `scale * (row @ a.T) @ b.T` to some columns of a projection's output."""

    a: Tensor  # float32 [rank, inputs]
    b: Tensor  # float32 [columns, rank]
    scale: float
    columns: slice


@dataclass(frozen=True, eq=False)
class LoadedAdapter:
    # By projection, such as "model.layers.0.self_attn.qkv_proj". No two terms share a column.
    terms: Mapping[str, tuple[Term, ...]]

    @classmethod
    def of(cls, lora: Lora, parameters: Parameters) -> "LoadedAdapter":
        """Copies nothing."""
        terms: dict[str, tuple[Term, ...]] = {}
        for name, (a, b, scale) in lora.pairs.items():
            fused_name, values = parameters.locations[f"{name}.weight"]
            first = values.start // a.shape[1]
            columns = slice(first, first + len(b))
            term = Term(torch.from_numpy(a), torch.from_numpy(b), scale, columns)
            projection = fused_name.removesuffix(".weight")
            terms[projection] = (*terms.get(projection, ()), term)
        return cls(terms)
