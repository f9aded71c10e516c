"""Parameters on the CPU, where a commit swaps references to tensors that were built beforehand.

Each update is staged in fresh shared memory. A tensor goes live there, reordered if need be.
"""

import functools
import math
import mmap
import threading
import time
import weakref
from typing import TYPE_CHECKING, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from engine_worker.checkpoints.config import EMBEDDING, LM_HEAD
from engine_worker.checkpoints.tensor import TensorInfo, WeightsError
from engine_worker.engines.buffers import Address, Buffer
from engine_worker.engines.interface import StagedWeights
from engine_worker.torch_engine.host_memory import HostLimit, tightest_limit
from engine_worker.torch_engine.parameters.base import Parameters, ParameterSpec, to_panels
from engine_worker.torch_engine.parameters.tensor_buffer import TensorBuffer, beside_the_steps
from tidegate.runtime.threads import start_thread
from tidegate.transfer.group import dtype_name
from tidegate.transfer.handles import MemoryFile

if TYPE_CHECKING:
    from engine_worker.torch_engine.compiled.matrices import PanelMatrix

_CPU = torch.device("cpu")
_PAUSE_OVER_WORK = 4


class SwappedParameters(Parameters):
    """A live tensor is never written to, so readers need no lock."""

    def __init__(self, spec: ParameterSpec, *, in_panels: bool, keeps_types: bool) -> None:
        """With `keeps_types`, a matrix in panels stays in the type that it came in."""
        super().__init__(spec, in_panels)
        self.keeps_types = keeps_types
        self.replaced = _Replaced([])
        self.names_in: dict[str, list[str]] = {}  # the checkpoint tensors, by fused name
        for name, location in self.locations.items():
            self.names_in.setdefault(location.fused_name, []).append(name)

    def stage(self) -> StagedWeights:
        return _StagedForSwap(self)

    def read(self, name: str) -> Tensor:
        fused_name = self.locations[name].fused_name
        with beside_the_steps(_CPU):
            return self.view_of(self.as_given(fused_name), name).clone()

    def as_given(self, fused_name: str) -> Tensor:
        live = self.live[fused_name]
        return cast("PanelMatrix", live).as_given() if fused_name in self.in_panels else live

    def view_of(self, fused: Tensor, name: str) -> Tensor:
        """A view of the checkpoint tensor `name`."""
        return fused.view(-1)[self.locations[name].values].view(self.spec.shapes[name])

    def release(self, *, keep_on_host: bool) -> None:
        self.replaced.free_now()
        if not keep_on_host:
            self.live.clear()

    def restore(self) -> None:
        """Each update brings its own memory."""


class _Replaced:
    """Frees the tensors that a commit has replaced, with pauses.

    At full speed that would take a core from the very step that computes the streams' KV again.
    """

    def __init__(self, tensors: list[Tensor]) -> None:
        self._is_urgent = threading.Event()
        self._freeing = start_thread(lambda: self._free(tensors))

    def free_now(self) -> None:
        self._is_urgent.set()
        self._freeing.result()

    def _free(self, tensors: list[Tensor]) -> None:
        while tensors:
            began = time.thread_time()
            tensors.pop()
            self._is_urgent.wait(_PAUSE_OVER_WORK * (time.thread_time() - began))


class Region(NamedTuple):
    offset: int  # in the file
    data: Tensor


class Regions:
    """Shared host memory for one update, handed out in regions that are freed one by one.

    A region lives as long as any tensor that is a view of it, and may outlive this object. Without
    that, one small tensor that a partial update leaves alone would keep a whole model in memory.
    """

    def __init__(self, total_size: int, count: int) -> None:
        """The file holds `count` regions, of `total_size` bytes together."""
        size = total_size + count * mmap.PAGESIZE
        self._file = MemoryFile(size)
        self.handle = self._file.handle
        self._mapping = mmap.mmap(self._file.descriptor, size)
        self._used = 0

    def allocate(self, size: int) -> Region:
        offset = self._used
        whole_pages = size + -size % mmap.PAGESIZE
        self._used += whole_pages
        array = np.frombuffer(self._mapping, np.uint8, size, offset)
        weakref.finalize(array, self._file.free, offset, whole_pages).atexit = False
        return Region(offset, torch.from_numpy(array))


class _StagedForSwap:
    def __init__(self, parameters: SwappedParameters) -> None:
        self._parameters = parameters
        # The parts of a fused matrix may come in three types, which take twice float32's bytes.
        total_size = 2 * sum(map(parameters.bytes_of, parameters.shapes))
        self._regions = Regions(total_size, count=len(parameters.locations))
        self._fused: dict[tuple[str, torch.dtype], Region] = {}  # by fused name and type
        self._lent: dict[str, torch.dtype] = {}  # by checkpoint name
        self._built: dict[str, Tensor] = {}  # by fused name
        self._host_limit: HostLimit | None = None  # as the first tensor found it
        self._taken_bytes = 0
        self._sees_alike = True  # whether its tensors for images equal the live ones
        self._compared_at: int | None = None  # the `image_commits` of those

    def lend(self, tensor: TensorInfo) -> Buffer:
        parameters = self._parameters
        fused_name, values = parameters.locations[tensor.name]
        keeps_type = parameters.keeps_types and fused_name in parameters.in_panels
        dtype = getattr(torch, tensor.dtype) if keeps_type else parameters.dtype_of(tensor.name)
        if (fused_name, dtype) not in self._fused:
            size = math.prod(parameters.shapes[fused_name]) * dtype.itemsize
            self._fused[fused_name, dtype] = self._allocate(size)
        offset, data = self._fused[fused_name, dtype]
        self._lent[tensor.name] = dtype
        start = offset + values.start * dtype.itemsize
        address = Address(self._regions.handle, start, dtype_name(dtype))
        return TensorBuffer(tensor, data.view(dtype)[values], address)

    def prepare(self) -> None:
        parameters = self._parameters
        self._compared_at = parameters.image_commits
        with beside_the_steps(_CPU):
            for fused_name, names in parameters.names_in.items():
                if any(name in self._lent for name in names):
                    self._build(fused_name, names)

    def commit(self) -> None:
        live = self._parameters.live
        replaced = [live[name] for name in self._built if name in live]
        live.update(self._built)
        self._parameters.commits += 1
        if not self._sees_alike or self._compared_at != self._parameters.image_commits:
            self._parameters.image_commits += 1
        self._built.clear()
        self._parameters.replaced = _Replaced(replaced)

    def _allocate(self, size: int) -> Region:
        """Raises MemoryError, if that saves weights that are live."""
        self._taken_bytes += size
        if self._parameters.live:
            self._parameters.replaced.free_now()
            self._host_limit = self._host_limit or tightest_limit()
            self._host_limit.check(self._taken_bytes, "staging this much of an update")
        return self._regions.allocate(size)

    def _build(self, fused_name: str, names: list[str]) -> None:
        parameters = self._parameters
        fused = self._fuse(fused_name, names)
        # A trainer that has frozen the vision tower may still send it with each update.
        if self._sees_alike and fused_name in parameters.for_images:
            is_live = fused_name in parameters.live
            self._sees_alike = is_live and parameters.as_given(fused_name).equal(fused)
        self._built[fused_name] = to_panels(fused) if fused_name in parameters.in_panels else fused
        if fused_name == EMBEDDING and parameters.spec.head_is_embedding:
            self._built[LM_HEAD] = self._built[EMBEDDING]

    def _fuse(self, fused_name: str, names: list[str]) -> Tensor:
        """Join the checkpoint tensors `names`. Those that weren't given keep their live values."""
        parameters = self._parameters
        shape = parameters.shapes[fused_name]
        given = {name: self._lent.pop(name) for name in names if name in self._lent}
        by_type = {
            dtype: self._fused.pop((fused_name, dtype)).data.view(dtype).view(shape)
            for dtype in set(given.values())
        }
        sources = {name: by_type[dtype] for name, dtype in given.items()}
        if kept := [name for name in names if name not in given]:
            if fused_name not in parameters.live:
                raise WeightsError("the first weights must be complete")
            sources |= dict.fromkeys(kept, parameters.as_given(fused_name))

        # Parts of different types meet in float32, which holds each of them exactly.
        dtype = functools.reduce(torch.promote_types, (each.dtype for each in sources.values()))
        fused = by_type[dtype] if dtype in by_type else torch.empty(shape, dtype=dtype)
        for name, source in sources.items():
            if source is not fused:
                parameters.view_of(fused, name).copy_(parameters.view_of(source, name))
        return fused
