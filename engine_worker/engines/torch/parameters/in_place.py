"""Parameters on a GPU, where a commit copies the staged tensors into the live ones.

The device has no room for a second set of tensors, and CUDA graphs hold the addresses of the first.
So the live tensors are allocated once and never move.
"""

import threading

import torch
from torch import Tensor

from engine_worker.checkpoints.config import EMBEDDING, LM_HEAD, ModelConfig
from engine_worker.engines.torch.parameters.base import Parameters, StagedParameters


class InPlaceParameters(Parameters):
    def __init__(self, config: ModelConfig, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__(config, dtype)
        # Without it, a read for a peer could see a tensor that a commit has half written.
        self._lock = threading.Lock()
        self._tensors = {
            fused_name: torch.empty(shape, dtype=dtype, device=device)
            for fused_name, shape in self.shapes.items()
        }
        self.live.update(self._tensors)
        if config.tie_word_embeddings:
            self.live[LM_HEAD] = self.live[EMBEDDING]

    def stage(self) -> StagedParameters:
        return _StagedForCopy(self)

    def read(self, name: str) -> Tensor:
        fused_name, rows = self.locations[name]
        with self._lock:
            return self._tensors[fused_name][rows].to("cpu", copy=True)

    def write(self, tensors: dict[str, Tensor]) -> None:
        with self._lock:
            for name, tensor in tensors.items():
                fused_name, rows = self.locations[name]
                self._tensors[fused_name][rows].copy_(tensor)


class _StagedForCopy(StagedParameters):
    def __init__(self, parameters: InPlaceParameters) -> None:
        super().__init__(parameters.dtype)
        self._parameters = parameters

    def prepare(self) -> None:
        """`add` has left each tensor ready to copy."""

    def commit(self) -> None:
        self._parameters.write(self._added)
        self._added.clear()
