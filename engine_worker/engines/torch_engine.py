"""The real engine: our own model and sampler on torch."""

import math
from collections.abc import Collection

import torch
from torch import Tensor

from engine_worker.engines.interface import EngineOptions, Staged, StartupError
from engine_worker.engines.torch_device import choose_device, choose_dtype, default_threads, host_memory
from engine_worker.model.batch import Batch, blocks_for
from engine_worker.model.config import ModelConfig
from engine_worker.model.llama import Llama, Runner
from engine_worker.model.packed import packing_works
from engine_worker.model.plain import PlainRunner
from engine_worker.model.sampler import Sampler
from engine_worker.model.weights import InPlaceWeights, SwappedWeights, Weights, dtype_name
from engine_worker.protocol import Sampling
from engine_worker.scheduling.step import BLOCK_SIZE, Chunk, Result
from engine_worker.weights.tensor import RawTensor

GIB = 1 << 30
_CPU_POOL_LIMIT = 4 * GIB


class TorchEngine:
    _runner: Runner

    def __init__(self, config: ModelConfig, options: EngineOptions) -> None:
        device = choose_device(options.device)
        dtype = choose_dtype(options.dtype, device)
        self.device = device.type
        self.dtype = dtype_name(dtype)
        self.max_num_batched_tokens = options.max_num_batched_tokens or (
            8192 if self.device == "cuda" else 512
        )
        self.exported: Collection[str] = tuple(config.tensor_shapes())
        self._options = options
        self._weights = _empty_weights(config, device, dtype, pack=options.dtype == "auto")
        self._model = Llama(config, self._weights, device)
        self._sampler = Sampler(self._model.logits, config.vocab_size, options.logprobs_mode)

    def stage(self) -> Staged:
        return self._weights.stage()

    def export(self, name: str) -> RawTensor:
        return self._weights.export(name)

    def start(self) -> int:
        torch.set_num_threads(self._options.threads or default_threads())
        block_bytes = math.prod(self._model.pool_shape(BLOCK_SIZE)) * self._model.dtype.itemsize
        budget = self._options.kv_cache_memory
        if budget is None:
            most = self._options.max_num_seqs * blocks_for(self._options.max_model_len) * block_bytes
            budget = min(most, _CPU_POOL_LIMIT, host_memory() // 4)
        blocks = budget // block_bytes
        if blocks < 1:
            raise StartupError(f"--kv-cache-memory {budget} is less than one block of {block_bytes} bytes")
        self._runner = PlainRunner(self._model, self._allocate_pool(blocks, block_bytes))
        self.step([Chunk([0, 0], 2, 0, 2, [0], Sampling(max_tokens=1), 0, samples=True)])
        return blocks

    @torch.inference_mode()
    def step(self, chunks: list[Chunk]) -> list[Result]:
        if not chunks:
            return []
        return self._sampler.results(self._runner.run(Batch.of(chunks)), chunks)

    def _allocate_pool(self, blocks: int, block_bytes: int) -> Tensor:
        model = self._model
        try:
            # Not zeroed: no slot is read before it is written, and the host maps pages only as they are used.
            return torch.empty(model.pool_shape(blocks * BLOCK_SIZE), dtype=model.dtype, device=model.device)
        except RuntimeError as error:
            size = blocks * block_bytes / GIB
            raise StartupError(
                f"no memory for a KV pool of {size:.1f} GiB; lower --kv-cache-memory"
            ) from error


def _empty_weights(config: ModelConfig, device: torch.device, dtype: torch.dtype, pack: bool) -> Weights:
    if device.type == "cpu":
        return SwappedWeights(config, dtype, pack and packing_works())
    return InPlaceWeights(config, dtype, device)
