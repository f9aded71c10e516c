"""The KV pool: how large it may be, and its allocation."""

import math

import torch
from torch import Tensor

from engine_worker.engines.interface import EngineOptions, StartupError
from engine_worker.engines.torch.batch import blocks_for
from engine_worker.engines.torch.device import GIB, host_memory
from engine_worker.engines.torch.families.llama import Llama
from engine_worker.scheduling.step import BLOCK_SIZE

_HOST_LIMIT = 4 * GIB
# What torch's allocator doesn't count: the CUDA context and the kernels' code.
_CONTEXT = GIB
# What is allocated after the pool: the graphs and their working memory.
_GRAPHS = GIB // 2


def host_budget(model: Llama, options: EngineOptions) -> int:
    return min(_all_sequences(model, options), _HOST_LIMIT, host_memory() // 4)


def device_budget(model: Llama, options: EngineOptions) -> int:
    """Call after the largest step, while torch still holds the memory which that needed."""
    free, total = torch.cuda.mem_get_info(model.device)
    share = (
        int(total * options.gpu_memory_utilization)
        - torch.cuda.memory_reserved(model.device)
        - _CONTEXT
    )
    budget = min(share, free - _CONTEXT) - _GRAPHS
    if budget < _block_bytes(model):
        raise StartupError(
            f"no memory is left for a KV pool: {free / GIB:.1f} of the GPU's {total / GIB:.1f} GiB are free "
            f"and --gpu-memory-utilization is {options.gpu_memory_utilization}"
        )
    # Room for cached prefixes too, short of the millions of blocks that a small model would get.
    return min(budget, 4 * _all_sequences(model, options))


def allocate_pool(model: Llama, budget: int) -> Tensor:
    blocks = budget // _block_bytes(model)
    if blocks < 1:
        raise StartupError(
            f"--kv-cache-memory {budget} is less than one block of {_block_bytes(model)} bytes"
        )
    try:
        # Not zeroed: no slot is read before it is written, and the host maps pages only as they are used.
        return torch.empty(
            model.pool_shape(blocks * BLOCK_SIZE), dtype=model.dtype, device=model.device
        )
    except RuntimeError as error:
        raise StartupError(
            f"no memory for a KV pool of {budget / GIB:.1f} GiB; lower --kv-cache-memory"
        ) from error


def _block_bytes(model: Llama) -> int:
    return math.prod(model.pool_shape(BLOCK_SIZE)) * model.dtype.itemsize


def _all_sequences(model: Llama, options: EngineOptions) -> int:
    return options.max_num_seqs * blocks_for(options.max_model_len) * _block_bytes(model)
