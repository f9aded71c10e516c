"""Parameters on the CPU, where a commit swaps references to tensors that were built beforehand."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor

from engine_worker.checkpoints.config import EMBEDDING, LM_HEAD, ModelConfig
from engine_worker.checkpoints.tensor import RawTensor, WeightsError
from engine_worker.engines.torch.parameters.base import Parameter, Parameters, StagedParameters
from engine_worker.engines.torch.parameters.packed import PackedMatrix, fits_float16
from tidegate.runtime.threads import return_freed_memory


@contextlib.contextmanager
def _one_core() -> Iterator[None]:
    """Keep the calling thread's torch operators on one core.

    Staging runs beside the steps, and two teams of spinning threads would stall each other. The
    setting is per thread, so the steps keep theirs.
    """
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


class SwappedParameters(Parameters):
    """A live tensor is never written to, so readers need no lock."""

    def __init__(self, config: ModelConfig, dtype: torch.dtype, pack: bool) -> None:
        super().__init__(config, dtype)
        self.pack = pack
        self.tied_embeddings = config.tie_word_embeddings

    def stage(self) -> StagedParameters:
        return _StagedForSwap(self)

    def read(self, name: str) -> Tensor:
        fused_name, rows = self.locations[name]
        with _one_core():
            return _unpacked(self.live[fused_name])[rows].clone()


class _StagedForSwap(StagedParameters):
    def __init__(self, parameters: SwappedParameters) -> None:
        # Whether a matrix can be packed depends on the values that it came with. So with packing,
        # a tensor keeps its own type until it is built.
        super().__init__(dtype=None if parameters.pack else parameters.dtype)
        self._parameters = parameters
        self._built: dict[str, Parameter] = {}  # by fused name

    @_one_core()
    def add(self, tensor: RawTensor) -> None:
        super().add(tensor)

    @_one_core()
    def prepare(self) -> None:
        part_names: dict[str, list[str]] = {}  # by fused name
        for name, location in self._parameters.locations.items():
            part_names.setdefault(location.fused_name, []).append(name)
        for fused_name, names in part_names.items():
            if any(name in self._added for name in names):
                self._build(fused_name, names)
        return_freed_memory()

    def commit(self) -> None:
        if self._added:
            self.prepare()
        self._parameters.live.update(self._built)
        self._built.clear()

    def _build(self, fused_name: str, names: list[str]) -> None:
        fused = self._fuse(fused_name, names)
        if fused_name != EMBEDDING:
            self._built[fused_name] = self._for_arithmetic(fused)
            return
        # An embedding's rows are converted as they are looked up, so the table can stay in the
        # type that it came in.
        self._built[EMBEDDING] = fused
        if self._parameters.tied_embeddings:
            self._built[LM_HEAD] = self._for_arithmetic(fused)

    def _fuse(self, fused_name: str, names: list[str]) -> Tensor:
        """Join the checkpoint tensors `names`. Those that weren't added keep their last values."""
        # If the added tensors stayed until the commit, the whole update would be in memory twice.
        # They are popped, so only the matrix that is being built is.
        parts = {name: self._added.pop(name) for name in names if name in self._added}
        missing = [name for name in names if name not in parts]
        if missing:
            previous = self._latest(fused_name)
            for name in missing:
                parts[name] = previous[self._parameters.locations[name].rows]

        if len(names) == 1:
            return parts[names[0]]
        return torch.cat([parts[name] for name in names])

    def _latest(self, fused_name: str) -> Tensor:
        """What an earlier `prepare` built, or else the live tensor."""
        if fused_name in self._built:
            return _unpacked(self._built[fused_name])
        if fused_name in self._parameters.live:
            return _unpacked(self._parameters.live[fused_name])
        raise WeightsError("the first weights must be complete")

    def _for_arithmetic(self, tensor: Tensor) -> Parameter:
        if self._parameters.pack and tensor.dim() == 2 and fits_float16(tensor):
            return PackedMatrix(tensor)
        return tensor.to(self._parameters.dtype)


def _unpacked(parameter: Parameter) -> Tensor:
    return parameter.unpack() if isinstance(parameter, PackedMatrix) else parameter
