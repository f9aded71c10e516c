"""The native model and the CPU's executor, with the operators that vary replaced.

The executor for CUDA is in kernels/fixed_order.
"""

import torch
from torch import Tensor

from engine_worker.checkpoints.config import LM_HEAD
from engine_worker.torch_engine.batch import Batch
from engine_worker.torch_engine.deterministic.attention import DeterministicPrefill
from engine_worker.torch_engine.deterministic.products import multiply
from engine_worker.torch_engine.families.llama import Llama
from engine_worker.torch_engine.families.model import Kernels
from engine_worker.torch_engine.kernels.cpu.executor import CpuExecutor, NumpyKernels


class DeterministicCudaLlama(Llama):
    """Its other products are the executor's."""

    def logits(self, hidden: Tensor) -> Tensor:
        # Torch's builds for the CPU come without Triton.
        from engine_worker.torch_engine.kernels.fixed_order import product

        return product.multiply(hidden, self._tensor(LM_HEAD), bias=None, dtype=torch.float32)


class DeterministicLlama(Llama):
    def logits(self, hidden: Tensor) -> Tensor:
        return multiply(hidden, self._live[LM_HEAD])

    def _project(self, kernels: Kernels, rows: Tensor, name: str) -> Tensor:
        product = multiply(rows, self._live[name + ".weight"])
        if name + ".bias" in self._live:
            product.add_(self._tensor(name + ".bias"))
        return product


class DeterministicExecutor(CpuExecutor):
    def kernels(self, batch: Batch) -> Kernels:
        # Torch's row operators treat the end of a tensor differently from the rest. Numpy's don't.
        return NumpyKernels(self, batch, DeterministicPrefill)
