"""The live weights, and the two ways in which staged ones replace them.

Projections that share an input are fused: their checkpoint tensors are runs of rows in one matrix.
On the CPU a commit swaps references to matrices built beforehand. On a GPU it copies into the live
ones, because there is no room for a second set and CUDA graphs hold their addresses.
"""

import contextlib
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from engine_worker.checkpoints.config import EMBEDDING, LM_HEAD, ModelConfig
from engine_worker.checkpoints.tensor import RawTensor, WeightsError
from engine_worker.engines.torch.parameters.packed import PackedMatrix, fits_float16
from tidegate.runtime.threads import return_freed_memory

Weight = Tensor | PackedMatrix
_FUSED = {
    "q_proj": "qkv_proj",
    "k_proj": "qkv_proj",
    "v_proj": "qkv_proj",
    "gate_proj": "gate_up_proj",
    "up_proj": "gate_up_proj",
}


@contextlib.contextmanager
def _one_core() -> Iterator[None]:
    """Staging shares the cores with the steps, and two teams of spinning threads stall each other.

    The setting is per thread, so the steps keep theirs.
    """
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


class Place(NamedTuple):
    fused: str
    rows: slice


class Parameters(ABC):
    def __init__(self, config: ModelConfig, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self.tied = config.tie_word_embeddings
        self.live: dict[str, Weight] = {}  # by fused name; has LM_HEAD even when that is tied
        self.places: dict[str, Place] = {}  # by checkpoint name
        self.shapes: dict[str, tuple[int, ...]] = {}  # by fused name
        for name, (rows, *columns) in config.tensor_shapes().items():
            fused = ".".join(_FUSED.get(word, word) for word in name.split("."))
            first = self.shapes.get(fused, (0,))[0]
            self.places[name] = Place(fused, slice(first, first + rows))
            self.shapes[fused] = (first + rows, *columns)

    @abstractmethod
    def stage(self) -> "StagedParameters": ...

    @abstractmethod
    def read(self, name: str) -> Tensor:
        """A host copy of the checkpoint tensor `name`."""

    def export(self, name: str) -> RawTensor:
        tensor = self.read(name)
        data = tensor.reshape(-1).view(torch.uint8).numpy()
        return RawTensor(name, dtype_name(tensor.dtype), tuple(tensor.shape), data)


class StagedParameters(ABC):
    def __init__(self, dtype: torch.dtype | None) -> None:
        """Added tensors are converted to `dtype`, or keep their own if that is None."""
        self._dtype = dtype
        self._added: dict[str, Tensor] = {}

    def add(self, tensor: RawTensor) -> None:
        given = torch.from_numpy(tensor.data).view(getattr(torch, tensor.dtype)).view(tensor.shape)
        # Always a copy: the source may reuse its buffer, or have mapped a file that then changes.
        kept = given.to(self._dtype or given.dtype, copy=True)
        narrowed = torch.finfo(kept.dtype).max < torch.finfo(given.dtype).max
        if narrowed and not all(extreme.isfinite() for extreme in kept.aminmax()):
            raise WeightsError(f"{tensor.name} has values too large for {dtype_name(kept.dtype)}")
        self._added[tensor.name] = kept

    @abstractmethod
    def prepare(self) -> None: ...

    @abstractmethod
    def commit(self) -> None: ...


class SwappedParameters(Parameters):
    """Host weights. A live tensor is never written to, so readers need no lock."""

    def __init__(self, config: ModelConfig, dtype: torch.dtype, pack: bool) -> None:
        super().__init__(config, dtype)
        self.pack = pack

    def stage(self) -> StagedParameters:
        return _StagedForSwap(self)

    def read(self, name: str) -> Tensor:
        fused, rows = self.places[name]
        with _one_core():
            return _dense(self.live[fused])[rows].clone()


class _StagedForSwap(StagedParameters):
    def __init__(self, weights: SwappedParameters) -> None:
        super().__init__(None if weights.pack else weights.dtype)
        self._weights = weights
        self._built: dict[str, Weight] = {}

    @_one_core()
    def add(self, tensor: RawTensor) -> None:
        super().add(tensor)

    @_one_core()
    def prepare(self) -> None:
        groups: dict[str, list[str]] = {}
        for name, place in self._weights.places.items():
            groups.setdefault(place.fused, []).append(name)
        for fused, names in groups.items():
            if any(name in self._added for name in names):
                self._build(fused, names)
        return_freed_memory()

    def commit(self) -> None:
        if self._added:
            self.prepare()
        self._weights.live.update(self._built)
        self._built.clear()

    def _build(self, fused: str, names: list[str]) -> None:
        weights = self._weights
        # Popped, so that only the matrix being built exists twice.
        parts = {name: self._added.pop(name) for name in names if name in self._added}
        if len(parts) < len(names):
            old = _dense(self._built.get(fused, weights.live.get(fused)))
            parts = {name: parts.get(name, old[weights.places[name].rows]) for name in names}
        whole = torch.cat(list(parts.values())) if len(parts) > 1 else parts[names[0]]
        if fused != EMBEDDING:
            self._built[fused] = self._for_arithmetic(whole)
            return
        # Rows are converted as they are looked up, so the table can stay as narrow as it came.
        self._built[EMBEDDING] = whole
        if weights.tied:
            self._built[LM_HEAD] = self._for_arithmetic(whole)

    def _for_arithmetic(self, tensor: Tensor) -> Weight:
        if self._weights.pack and tensor.dim() == 2 and fits_float16(tensor):
            return PackedMatrix(tensor)
        return tensor.to(self._weights.dtype)


class InPlaceParameters(Parameters):
    """Device weights, whose addresses never change."""

    def __init__(self, config: ModelConfig, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__(config, dtype)
        self._writing = threading.Lock()
        self._tensors = {
            fused: torch.empty(shape, dtype=dtype, device=device)
            for fused, shape in self.shapes.items()
        }
        self.live.update(self._tensors)
        self.live.setdefault(LM_HEAD, self.live[EMBEDDING])

    def stage(self) -> StagedParameters:
        return _StagedForCopy(self)

    def read(self, name: str) -> Tensor:
        fused, rows = self.places[name]
        with self._writing:
            return self._tensors[fused][rows].to("cpu", copy=True)

    def write(self, tensors: dict[str, Tensor]) -> None:
        with self._writing:
            for name, tensor in tensors.items():
                fused, rows = self.places[name]
                self._tensors[fused][rows].copy_(tensor)


class _StagedForCopy(StagedParameters):
    def __init__(self, weights: InPlaceParameters) -> None:
        super().__init__(weights.dtype)
        self._weights = weights

    def prepare(self) -> None:
        """`add` has left each tensor ready to copy."""

    def commit(self) -> None:
        self._weights.write(self._added)
        self._added.clear()


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _dense(weight: Weight | None) -> Tensor:
    if weight is None:
        raise WeightsError("the first weights must be complete")
    return weight.unpack() if isinstance(weight, PackedMatrix) else weight
