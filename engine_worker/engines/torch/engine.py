"""The real engine: our own model and sampler on torch."""

import math
from collections.abc import Collection

import torch

from engine_worker.checkpoints.config import ModelConfig
from engine_worker.checkpoints.tensor import RawTensor
from engine_worker.engines.interface import EngineOptions, StagedWeights, StartupError
from engine_worker.engines.torch.batch import Batch
from engine_worker.engines.torch.cuda_startup import start_on_cuda
from engine_worker.engines.torch.device import GIB, choose_device, choose_dtype, default_threads
from engine_worker.engines.torch.families.llama import Executor, Llama
from engine_worker.engines.torch.kernels.cpu.executor import CpuExecutor
from engine_worker.engines.torch.kernels.plain import PlainExecutor
from engine_worker.engines.torch.parameters.live import (
    InPlaceParameters,
    Parameters,
    SwappedParameters,
    dtype_name,
)
from engine_worker.engines.torch.parameters.packed import packing_works
from engine_worker.engines.torch.pool import allocate_pool, host_budget
from engine_worker.engines.torch.sampling.sampler import Sampler
from engine_worker.scheduling.step import BLOCK_SIZE, Chunk, Result
from tidegate.protocol.sampling import Sampling
from tidegate.runtime.threads import return_freed_memory

# On the CPU a larger step is no more efficient, and running streams and aborts wait for it.
_BATCHED_TOKENS = {"cpu": 512, "cuda": 8192}


class TorchEngine:
    # Set by `start`: "graphs" or "kernels" (Triton without graphs) on CUDA, "paged" on the CPU, or "plain".
    path: str
    block_bytes: int
    block_layout: str
    _blocks: torch.Tensor  # the pool as [layers, blocks, bytes]
    _runner: Executor
    _sampler: Sampler

    def __init__(self, config: ModelConfig, options: EngineOptions) -> None:
        device = choose_device(options.device)
        dtype = choose_dtype(options.dtype, device)
        self.device = device.type
        self.dtype = dtype_name(dtype)
        self.max_num_batched_tokens = options.max_num_batched_tokens or _BATCHED_TOKENS[self.device]
        self.exported: Collection[str] = tuple(config.tensor_shapes())
        self._options = options
        self._weights = _empty_weights(config, device, dtype, pack=options.dtype == "auto")
        self._model = Llama(config, self._weights, device)

    def stage(self) -> StagedWeights:
        return self._weights.stage()

    def export(self, name: str) -> RawTensor:
        return self._weights.export(name)

    @torch.inference_mode()
    def start(self) -> int:
        model, options = self._model, self._options
        torch.set_num_threads(options.threads or default_threads())
        if self.device == "cuda":
            started = start_on_cuda(model, options, self.max_num_batched_tokens)
            self.path, self._runner, self._sampler, pool = started
        else:
            asked = options.kv_cache_memory
            pool = allocate_pool(model, host_budget(model, options) if asked is None else asked)
            if model.dtype == torch.float32:
                self.path, self._runner = "paged", CpuExecutor(model, pool)
            else:
                self.path, self._runner = "plain", PlainExecutor(model, pool)
            self._sampler = Sampler(model.logits, model.config.vocab_size, options.logprobs_mode)
        self.step([Chunk([0, 0], 2, 0, 2, [0], Sampling(max_tokens=1), 0, samples=True)])
        return_freed_memory()  # that of the first staging
        self._blocks = pool.view(torch.uint8).view(pool.shape[0], pool.shape[1] // BLOCK_SIZE, -1)
        self.block_layout = "kernels" if self.path == "graphs" else self.path
        self.block_bytes = self._blocks[:, 0].numel()
        return self._blocks.shape[1]

    @torch.inference_mode()
    def read_blocks(self, blocks: list[int]) -> bytes:
        if self.device == "cuda":
            return self._blocks.transpose(0, 1)[blocks].cpu().numpy().tobytes()
        # Through numpy, since torch would start a second team of threads beside the steps'.
        return self._blocks.numpy().transpose(1, 0, 2)[blocks].tobytes()

    @torch.inference_mode()
    def write_blocks(self, blocks: list[int], data: bytearray) -> None:
        received = torch.frombuffer(data, dtype=torch.uint8).view(
            len(blocks), self._blocks.shape[0], -1
        )
        self._blocks[:, blocks] = received.to(self._blocks.device).transpose(0, 1)

    @torch.inference_mode()
    def step(self, chunks: list[Chunk]) -> list[Result]:
        if not chunks:
            return []
        return self._sampler.results(self._runner.run(Batch.of(chunks)), chunks)


def _empty_weights(
    config: ModelConfig, device: torch.device, dtype: torch.dtype, pack: bool
) -> Parameters:
    if device.type == "cpu":
        return SwappedParameters(config, dtype, pack and packing_works())
    try:
        return InPlaceParameters(config, dtype, device)
    except RuntimeError as error:
        size = sum(map(math.prod, config.tensor_shapes().values())) * dtype.itemsize / GIB
        reason = str(error).partition(". ")[0].partition("\n")[0]
        raise StartupError(f"can't put {size:.1f} GiB of weights on {device}: {reason}") from error
