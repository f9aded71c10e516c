"""Parameters on the CPU, where a commit swaps references to tensors that were built beforehand.

Each update is staged in fresh shared memory. Unless it is packed, a tensor goes live there.
"""

import mmap
import weakref
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from engine_worker.checkpoints.config import EMBEDDING, LM_HEAD
from engine_worker.checkpoints.tensor import TensorInfo, WeightsError
from engine_worker.engines.buffers import Address, Buffer
from engine_worker.engines.interface import StagedWeights
from engine_worker.torch_engine.host_memory import HostLimit, tightest_limit
from engine_worker.torch_engine.parameters.base import Parameter, Parameters, ParameterSpec
from engine_worker.torch_engine.parameters.packed import PackedMatrix, fits_float16
from engine_worker.torch_engine.parameters.tensor_buffer import TensorBuffer, beside_the_steps
from tidegate.runtime.threads import return_freed_memory, start_thread
from tidegate.transfer.group import dtype_name
from tidegate.transfer.handles import MemoryFile

_CPU = torch.device("cpu")


class SwappedParameters(Parameters):
    """A live tensor is never written to, so readers need no lock."""

    def __init__(self, spec: ParameterSpec, pack: bool) -> None:
        super().__init__(spec)
        self.pack = pack
        self.names_in: dict[str, list[str]] = {}  # the checkpoint tensors, by fused name
        for name, location in self.locations.items():
            self.names_in.setdefault(location.fused_name, []).append(name)

    def stage(self) -> StagedWeights:
        return _StagedForSwap(self)

    def read(self, name: str) -> Tensor:
        fused_name = self.locations[name].fused_name
        with beside_the_steps(_CPU):
            return self.view_of(_unpacked(self.live[fused_name]), name).clone()

    def view_of(self, fused: Tensor, name: str) -> Tensor:
        """A view of the checkpoint tensor `name`."""
        return fused.view(-1)[self.locations[name].values].view(self.spec.shapes[name])

    def release(self, *, keep_on_host: bool) -> None:
        if not keep_on_host:
            self.live.clear()

    def restore(self) -> None:
        """Each update brings its own memory."""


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
        total_size = sum(map(parameters.bytes_of, parameters.shapes))
        self._regions = Regions(total_size, count=len(parameters.locations))
        self._fused: dict[str, Region] = {}  # by fused name; only without packing
        self._lent: dict[str, Tensor] = {}  # by checkpoint name
        self._built: dict[str, Parameter] = {}  # by fused name
        self._host_limit: HostLimit | None = None  # as the first tensor found it
        self._taken_bytes = 0
        # The `image_commits` at which its tensors for images were found equal to the live ones.
        self._sees_alike_at: int | None = None

    def lend(self, tensor: TensorInfo) -> Buffer:
        if self._parameters.pack:
            # Whether a matrix can be packed depends on the values that it came with. So a tensor
            # keeps its own type until it is built.
            dtype = getattr(torch, tensor.dtype)
            offset, data = self._allocate(tensor.size)
        else:
            dtype = self._parameters.dtype_of(tensor.name)
            offset, data = self._rows_of_fused(tensor.name)
        target = data.view(dtype)
        self._lent[tensor.name] = target.view(tensor.shape)
        address = Address(self._regions.handle, offset, dtype_name(dtype))
        return TensorBuffer(tensor, target, address)

    def prepare(self) -> None:
        with beside_the_steps(_CPU):
            for fused_name, names in self._parameters.names_in.items():
                if any(name in self._lent for name in names):
                    self._build(fused_name, names)
            # A trainer that has frozen the vision tower may still send it with each update.
            image_commits = self._parameters.image_commits
            if all(map(self._is_as_live, self._parameters.for_images & self._built.keys())):
                self._sees_alike_at = image_commits
        if self._parameters.pack:
            return_freed_memory()

    def commit(self) -> None:
        live = self._parameters.live
        replaced = dict(live)
        live.update(self._built)
        self._parameters.commits += 1
        if self._sees_alike_at != self._parameters.image_commits:
            self._parameters.image_commits += 1
        self._built.clear()
        start_thread(lambda: _free(replaced))  # freeing a model takes longer than a step

    def _is_as_live(self, fused_name: str) -> bool:
        live = self._parameters.live.get(fused_name)
        return live is not None and _unpacked(live).equal(_unpacked(self._built[fused_name]))

    def _allocate(self, size: int) -> Region:
        """Raises MemoryError, if that saves weights that are live."""
        self._taken_bytes += size
        if self._parameters.live:
            self._host_limit = self._host_limit or tightest_limit()
            self._host_limit.check(self._taken_bytes, "staging this much of an update")
        return self._regions.allocate(size)

    def _rows_of_fused(self, name: str) -> Region:
        fused_name = self._parameters.locations[name].fused_name
        if fused_name not in self._fused:
            self._fused[fused_name] = self._allocate(self._parameters.bytes_of(fused_name))
        offset, data = self._fused[fused_name]
        span = self._parameters.span_of(name)
        return Region(offset + span.start, data[span])

    def _build(self, fused_name: str, names: list[str]) -> None:
        fused = self._fuse(fused_name, names)
        if fused_name != EMBEDDING:
            self._built[fused_name] = self._for_arithmetic(fused)
            return
        # An embedding's rows are converted as they are looked up, so the table can stay in the
        # type that it came in.
        self._built[EMBEDDING] = fused
        if self._parameters.spec.head_is_embedding:
            self._built[LM_HEAD] = self._for_arithmetic(fused)

    def _fuse(self, fused_name: str, names: list[str]) -> Tensor:
        """Join the checkpoint tensors `names`. Those that weren't given keep their live values."""
        parameters = self._parameters
        # If the given tensors stayed until the commit, a packed update would be in memory twice.
        # They are popped, so only the matrix that is being built is.
        given = {name: self._lent.pop(name) for name in names if name in self._lent}
        kept = self._live_values(fused_name, [name for name in names if name not in given])

        if fused_name in self._fused:
            data = self._fused.pop(fused_name).data
            fused = data.view(parameters.dtype_of(fused_name)).view(parameters.shapes[fused_name])
            for name, values in kept.items():
                parameters.view_of(fused, name).copy_(values)
            return fused
        every = given | kept
        return every[names[0]] if len(names) == 1 else torch.cat([every[name] for name in names])

    def _live_values(self, fused_name: str, names: list[str]) -> dict[str, Tensor]:
        if not names:
            return {}
        if fused_name not in self._parameters.live:
            raise WeightsError("the first weights must be complete")
        live = _unpacked(self._parameters.live[fused_name])
        return {name: self._parameters.view_of(live, name) for name in names}

    def _for_arithmetic(self, tensor: Tensor) -> Parameter:
        if not self._parameters.pack:
            return tensor
        if tensor.dim() == 2 and fits_float16(tensor):
            return PackedMatrix(tensor)
        return tensor.to(self._parameters.dtype)


def _free(parameters: dict[str, Parameter]) -> None:
    parameters.clear()
    return_freed_memory()


def _unpacked(parameter: Parameter) -> Tensor:
    return parameter.unpack().contiguous() if isinstance(parameter, PackedMatrix) else parameter
