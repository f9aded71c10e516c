"""The native model for `--deterministic` on CUDA, whose executor is in kernels/fixed_order."""

import torch
from torch import Tensor

from engine_worker.checkpoints.config import LM_HEAD
from engine_worker.torch_engine.families.llama import Llama


class DeterministicCudaLlama(Llama):
    """Its other products are the executor's."""

    def logits(self, hidden: Tensor) -> Tensor:
        # Torch's builds for the CPU come without Triton.
        from engine_worker.torch_engine.kernels.fixed_order import product

        return product.multiply(hidden, self._live[LM_HEAD], bias=None, dtype=torch.float32)
