"""Parameters that move only in a sleep, because CUDA graphs hold their addresses.

The live tensors lie in one block of memory. New ones are staged in an arena with the same layout,
so the commit of a whole model is one copy. The first weights have nothing to replace, and go
straight into the live block.
"""

import contextlib
import itertools
import threading
from collections.abc import Collection

import torch
from torch import Tensor

from engine_worker.checkpoints.config import EMBEDDING, LM_HEAD
from engine_worker.checkpoints.tensor import TensorInfo
from engine_worker.engines.buffers import Address, Buffer
from engine_worker.engines.interface import StagedWeights
from engine_worker.torch_engine.host_memory import tightest_limit
from engine_worker.torch_engine.parameters.arena import Arena
from engine_worker.torch_engine.parameters.base import Parameters, ParameterSpec, to_panels
from engine_worker.torch_engine.parameters.pinning import copy_to_pinned
from engine_worker.torch_engine.parameters.tensor_buffer import TensorBuffer, beside_the_steps
from engine_worker.torch_engine.transfer import read_now
from tidegate.transfer.group import dtype_name
from tidegate.transfer.memory import SharedMemory

_ALIGNMENT = 512  # as that of a tensor which torch allocates by itself
_EXPORTED_PIECE_BYTES = 16 << 20


class FixedParameters(Parameters):
    def __init__(
        self, spec: ParameterSpec, device: torch.device, *, in_panels: bool = False
    ) -> None:
        """With `in_panels`, which is for the CPU, each commit ends by copying the matrices."""
        super().__init__(spec, in_panels)
        self.arena: Arena | None = None  # set when the engine starts
        self.size = 0
        self._offsets: dict[str, int] = {}  # by fused name
        for fused_name in self.shapes:
            self._offsets[fused_name] = self.size
            self.size += self.bytes_of(fused_name)
            self.size += -self.size % _ALIGNMENT
        # Without it, a read for a peer could see a tensor that a commit has half written.
        self._lock = threading.Lock()
        self._device = device
        self._pinning = contextlib.ExitStack()  # of `memory`, in a level 1 sleep
        self._live_in(torch.empty(self.size, dtype=torch.uint8, device=device))

    def _live_in(self, memory: Tensor) -> None:
        self.memory = memory
        self.make_live_tensors()

    def make_live_tensors(self) -> None:
        for fused_name, offset in self._offsets.items():
            data = self.memory[offset : offset + self.bytes_of(fused_name)]
            tensor = data.view(self.dtype_of(fused_name)).view(self.shapes[fused_name])
            is_in_panels = fused_name in self.in_panels
            self.live[fused_name] = to_panels(tensor.clone()) if is_in_panels else tensor
        if self.spec.head_is_embedding:
            self.live[LM_HEAD] = self.live[EMBEDDING]

    @property
    def staging(self) -> str:
        assert self.arena
        return self.arena.where

    def stage(self) -> StagedWeights:
        return _StagedForCopy(self)

    def read(self, name: str) -> Tensor:
        with self._lock, beside_the_steps(self._device, "exports"):
            source = self.memory[self.slice_of(name)]
            data = torch.empty(len(source), dtype=torch.uint8)
            for start in range(0, len(source), _EXPORTED_PIECE_BYTES):
                piece = slice(start, start + _EXPORTED_PIECE_BYTES)
                data[piece] = read_now(source[piece])
        return data.view(self.dtype_of(name)).view(self.spec.shapes[name])

    def release(self, *, keep_on_host: bool) -> None:
        if self.arena:
            self.arena.release()
        if keep_on_host and not self.memory.is_cpu:
            tightest_limit().check(self.size, "keeping the weights through a level 1 sleep")
        with self._lock:
            if not keep_on_host:
                self._pinning.close()
                self.memory = torch.empty(0, dtype=torch.uint8)
            elif self.memory.is_cuda:
                assert self.arena
                self.memory = copy_to_pinned(self.memory, self.arena.fallbacks, self._pinning)
            self.live.clear()

    def restore(self) -> None:
        with self._lock:
            if not self.live and len(self.memory):
                self._live_in(self.memory.to(self._device))
                self._pinning.close()
            elif not self.live:
                self._live_in(torch.empty(self.size, dtype=torch.uint8, device=self._device))
                if not self.in_panels:
                    # Graphs may be checked before any commit, and zeros would pass any check.
                    for tensor in self.live.values():
                        tensor.normal_(std=0.02)
        if self.arena and self.arena.is_released:
            self.arena = self.arena.renewed()

    def bytes_on_gpu(self) -> int:
        live_bytes = self.memory.nbytes if self.memory.is_cuda else 0
        return live_bytes + (self.arena.bytes_on_gpu if self.arena else 0)

    def slice_of(self, name: str) -> slice:
        """The bytes of a checkpoint tensor, in the live block and in the arena alike."""
        offset = self._offsets[self.locations[name].fused_name]
        span = self.span_of(name)
        return slice(offset + span.start, offset + span.stop)

    def runs_of(self, names: Collection[str]) -> list[slice]:
        """The fewest slices that cover these tensors and no other."""
        in_order = sorted(self.locations, key=lambda name: self.slice_of(name).start)
        runs = []
        for is_wanted, neighbours in itertools.groupby(in_order, names.__contains__):
            if is_wanted:
                slices = [self.slice_of(name) for name in neighbours]
                runs.append(slice(slices[0].start, slices[-1].stop))
        return runs

    def copy_from(self, arena: Tensor, runs: list[slice]) -> None:
        with self._lock:
            for run in runs:
                self.memory[run].copy_(arena[run])
            # Once the commit is reported, the next update may write to the arena.
            if self.memory.is_cuda:
                torch.cuda.current_stream(self.memory.device).synchronize()


class _StagedForCopy:
    def __init__(self, parameters: FixedParameters) -> None:
        self._parameters = parameters
        self._arena = parameters.arena
        self._memory: SharedMemory | None = None  # the arena's, once a tensor is lent from it
        self._lent: set[str] = set()
        self._runs: list[slice] = []

    def lend(self, tensor: TensorInfo) -> Buffer:
        self._lent.add(tensor.name)
        dtype = self._parameters.dtype_of(tensor.name)
        where = self._parameters.slice_of(tensor.name)
        if not self._arena:
            return TensorBuffer(tensor, self._parameters.memory[where].view(dtype), address=None)
        self._memory = self._arena.memory()
        address = Address(self._memory.handle, where.start, dtype_name(dtype))
        return TensorBuffer(tensor, self._memory.data[where].view(dtype), address)

    def prepare(self) -> None:
        self._runs = self._parameters.runs_of(self._lent)

    def commit(self) -> None:
        self._parameters.commits += 1
        if not self._lent.isdisjoint(self._parameters.for_images):
            self._parameters.image_commits += 1
        if self._memory:
            self._parameters.copy_from(self._memory.data, self._runs)
        if self._parameters.in_panels:
            self._parameters.make_live_tensors()
