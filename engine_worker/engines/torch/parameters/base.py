"""The model's live tensors, and staged ones that are waiting to replace them.

Projections that share an input are fused: their checkpoint tensors are runs of rows in one matrix.
How a commit replaces the live tensors depends on the device: see swapped.py and in_place.py.
"""

from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor

from engine_worker.checkpoints.config import ModelConfig
from engine_worker.checkpoints.tensor import RawTensor, WeightsError
from engine_worker.engines.torch.parameters.packed import PackedMatrix

Parameter = Tensor | PackedMatrix
_FUSED_INTO = {
    "q_proj": "qkv_proj",
    "k_proj": "qkv_proj",
    "v_proj": "qkv_proj",
    "gate_proj": "gate_up_proj",
    "up_proj": "gate_up_proj",
}


class TensorLocation(NamedTuple):
    """Which rows of which live tensor hold a checkpoint tensor."""

    fused_name: str
    rows: slice


class Parameters(ABC):
    def __init__(self, config: ModelConfig, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self.live: dict[str, Parameter] = {}  # by fused name; has LM_HEAD even when that is tied
        self.shapes: dict[str, tuple[int, ...]] = {}  # by fused name
        self.locations: dict[str, TensorLocation] = {}  # by checkpoint name
        for name, shape in config.tensor_shapes().items():
            fused_name = _fused_name(name)
            first_row = self.shapes[fused_name][0] if fused_name in self.shapes else 0
            end_row = first_row + shape[0]
            self.locations[name] = TensorLocation(fused_name, slice(first_row, end_row))
            self.shapes[fused_name] = (end_row, *shape[1:])

    @abstractmethod
    def stage(self) -> "StagedParameters": ...

    @abstractmethod
    def read(self, name: str) -> Tensor:
        """A host copy of the checkpoint tensor `name`."""

    def export(self, name: str) -> RawTensor:
        tensor = self.read(name)
        return RawTensor(
            name=name,
            dtype=dtype_name(tensor.dtype),
            shape=tuple(tensor.shape),
            data=tensor.reshape(-1).view(torch.uint8).numpy(),
        )


class StagedParameters(ABC):
    """The torch engine's `StagedWeights`."""

    def __init__(self, dtype: torch.dtype | None) -> None:
        """Added tensors are converted to `dtype`, or keep their own if that is None."""
        self._dtype = dtype
        self._added: dict[str, Tensor] = {}  # by checkpoint name

    def add(self, tensor: RawTensor) -> None:
        given_dtype = getattr(torch, tensor.dtype)
        given = torch.from_numpy(tensor.data).view(given_dtype).view(tensor.shape)
        # The source may reuse its buffer, or have mapped a file that then changes. So the tensor
        # is copied even when its type stays the same.
        kept = given.to(self._dtype or given_dtype, copy=True)

        narrowed = torch.finfo(kept.dtype).max < torch.finfo(given_dtype).max
        if narrowed and not all(extreme.isfinite() for extreme in kept.aminmax()):
            raise WeightsError(f"{tensor.name} has values too large for {dtype_name(kept.dtype)}")
        self._added[tensor.name] = kept

    @abstractmethod
    def prepare(self) -> None: ...

    @abstractmethod
    def commit(self) -> None: ...


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _fused_name(name: str) -> str:
    """The name of the live tensor. A tensor that is fused with no other keeps its own."""
    return ".".join(_FUSED_INTO.get(word, word) for word in name.split("."))
