"""The model's live tensors, and staged ones that are waiting to replace them.

For our own model code, projections that share an input are fused: their checkpoint tensors are runs
of rows in one matrix.
How a commit replaces the live tensors depends on the device: see swapped.py and fixed.py.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from engine_worker.checkpoints.config import ModelConfig
from engine_worker.checkpoints.tensor import RawTensor
from engine_worker.engines.interface import StagedWeights
from tidegate.transfer.group import dtype_name

_FUSED_INTO = {
    "q_proj": "qkv_proj",
    "k_proj": "qkv_proj",
    "v_proj": "qkv_proj",
    "gate_proj": "gate_up_proj",
    "up_proj": "gate_up_proj",
}


@dataclass(frozen=True, slots=True)
class ParameterSpec:
    """Which tensors a model has, and in what form its code wants them."""

    shapes: Mapping[str, tuple[int, ...]]  # by checkpoint name
    dtype: torch.dtype
    for_native_code: bool = False  # which takes fused matrices
    head_is_embedding: bool = False  # whether `Parameters.live` has the embedding as LM_HEAD too
    in_float32: Collection[str] = ()  # whatever `dtype` is
    # By checkpoint name, those that `F.linear`, `F.embedding` or `F.grouped_mm` reads.
    matrices: Collection[str] = ()

    @classmethod
    def native(cls, config: ModelConfig, dtype: torch.dtype) -> "ParameterSpec":
        shapes = config.tensor_shapes()
        return cls(
            shapes,
            dtype,
            for_native_code=True,
            head_is_embedding=config.tie_word_embeddings,
            matrices={name for name, shape in shapes.items() if len(shape) == 2},
        )


class TensorLocation(NamedTuple):
    """Which values of which live tensor, flattened, hold a checkpoint tensor."""

    fused_name: str
    values: slice


class Parameters(ABC):
    def __init__(self, spec: ParameterSpec, in_panels: bool) -> None:
        """With `in_panels`, the live matrices are those of compiled/matrices.py."""
        self.spec = spec
        self.dtype = spec.dtype
        self.live: dict[str, Tensor] = {}  # by fused name
        self.commits = 0
        self.for_images: frozenset[str] = frozenset()  # the tensors that go into an encoded image
        self.image_commits = 0  # the commits that may have changed any of those
        self.shapes: dict[str, tuple[int, ...]] = {}  # by fused name
        self.locations: dict[str, TensorLocation] = {}  # by checkpoint name
        for name, shape in spec.shapes.items():
            fused_name = _fused_name(name) if spec.for_native_code else name
            earlier = self.shapes.get(fused_name)
            first_value = math.prod(earlier) if earlier else 0
            values = slice(first_value, first_value + math.prod(shape))
            self.locations[name] = TensorLocation(fused_name, values)
            self.shapes[fused_name] = (earlier[0] + shape[0], *shape[1:]) if earlier else shape
        names = spec.matrices if in_panels else ()
        self.in_panels = {self.locations[name].fused_name for name in names}

    @property
    def staging(self) -> str:
        """Where new tensors wait, by the names of `--staging`."""
        return "host"

    @abstractmethod
    def stage(self) -> StagedWeights: ...

    @abstractmethod
    def read(self, name: str) -> Tensor:
        """A host copy of the checkpoint tensor `name`."""

    @abstractmethod
    def release(self, *, keep_on_host: bool) -> None:
        """Give back the staging buffers, and the live tensors unless they are kept on the host."""

    @abstractmethod
    def restore(self) -> None:
        """Undo `release`, as far as the memory goes."""

    def bytes_on_gpu(self) -> int:
        return 0

    def dtype_of(self, name: str) -> torch.dtype:
        return torch.float32 if name in self.spec.in_float32 else self.dtype

    def bytes_of(self, fused_name: str) -> int:
        return math.prod(self.shapes[fused_name]) * self.dtype_of(fused_name).itemsize

    def span_of(self, name: str) -> slice:
        """Which of its live tensor's bytes hold the checkpoint tensor `name`."""
        values = self.locations[name].values
        width = self.dtype_of(name).itemsize
        return slice(values.start * width, values.stop * width)

    def export(self, name: str) -> RawTensor:
        tensor = self.read(name)
        return RawTensor(
            name=name,
            dtype=dtype_name(tensor.dtype),
            shape=tuple(tensor.shape),
            data=tensor.reshape(-1).view(torch.uint8).numpy(),
        )


def to_panels(matrix: Tensor) -> Tensor:
    """It is reordered where it lies."""
    from engine_worker.torch_engine.compiled.matrices import PanelMatrix  # which imports Numba

    return PanelMatrix.taking(matrix)


def _fused_name(name: str) -> str:
    """The name of the live tensor. A tensor that is fused with no other keeps its own."""
    return ".".join(_FUSED_INTO.get(word, word) for word in name.split("."))
