"""The KV pool: how large it may be, and its allocation."""

import math

import torch
from torch import Tensor

from engine_worker.engines.interface import EngineOptions, StartupError
from engine_worker.scheduling.step import BLOCK_SIZE
from engine_worker.torch_engine.batch import blocks_for
from engine_worker.torch_engine.device import GIB
from engine_worker.torch_engine.families.model import Model
from engine_worker.torch_engine.host_memory import host_memory
from engine_worker.torch_engine.parameters.arena import SpareMemory

_HOST_LIMIT = 4 * GIB
# Torch's allocator doesn't count the CUDA context or the kernels' code.
_CONTEXT_BYTES = GIB
# The graphs and their working memory are allocated after the pool.
_GRAPH_BYTES = GIB // 2


def host_budget(model: Model, options: EngineOptions) -> int:
    """The bytes for a pool on the CPU."""
    return min(_full_contexts_bytes(model, options), _HOST_LIMIT, host_memory() // 4)


def host_spare_memory(model: Model, options: EngineOptions) -> SpareMemory:
    """On the CPU, an arena takes nothing from the pool."""
    pool = host_budget(model, options)
    return SpareMemory(host_memory(), pool, pool, _block_bytes(model) // BLOCK_SIZE)


def device_spare_memory(model: Model, options: EngineOptions) -> SpareMemory:
    """Call it after the largest step, while torch still holds the memory that the step needed."""
    free, total = torch.cuda.mem_get_info(model.device)
    share = int(total * options.gpu_memory_utilization)
    unused_share = share - torch.cuda.memory_reserved(model.device)
    spare = min(unused_share, free) - _CONTEXT_BYTES - _GRAPH_BYTES
    # Without a limit, a small model would get millions of blocks. Four times what the running
    # sequences can fill still leaves space for cached prefixes.
    largest_pool = 4 * _full_contexts_bytes(model, options)
    one_context = blocks_for(options.max_model_len) * _block_bytes(model)
    least_pool = min(max(spare // 3, one_context), largest_pool)
    asked = options.kv_cache_memory
    return SpareMemory(
        total=spare,
        least_pool=asked or least_pool,
        largest_pool=asked or largest_pool,
        bytes_per_token=_block_bytes(model) // BLOCK_SIZE,
    )


def device_budget(model: Model, options: EngineOptions) -> int:
    """The bytes for a pool on a GPU, once everything else has been allocated."""
    spare_memory = device_spare_memory(model, options)
    if spare_memory.total < _block_bytes(model):
        free, total = torch.cuda.mem_get_info(model.device)
        raise StartupError(
            "no memory is left for a KV pool: "
            f"{free / GIB:.1f} of the GPU's {total / GIB:.1f} GiB are free, "
            f"--gpu-memory-utilization is {options.gpu_memory_utilization} "
            f"and --staging is {options.staging}"
        )
    return min(spare_memory.total, spare_memory.largest_pool)


def allocate_pool(model: Model, budget: int) -> Tensor:
    block_bytes = _block_bytes(model)
    blocks = budget // block_bytes
    if blocks < 1:
        raise StartupError(
            f"--kv-cache-memory {budget} is less than one block of {block_bytes} bytes"
        )
    shape = model.attention.pool_shape(blocks * BLOCK_SIZE)
    try:
        # Zeroing would make the host map every page now, and not as each is first used. It isn't
        # needed either, since no slot is read before it is written.
        return torch.empty(shape, dtype=model.dtype, device=model.device)
    except RuntimeError as error:
        raise StartupError(
            f"no memory for a KV pool of {budget / GIB:.1f} GiB; lower --kv-cache-memory"
        ) from error


def _block_bytes(model: Model) -> int:
    return math.prod(model.attention.pool_shape(BLOCK_SIZE)) * model.dtype.itemsize


def _full_contexts_bytes(model: Model, options: EngineOptions) -> int:
    """What the most sequences that may run would take, each at its greatest length."""
    return options.max_num_seqs * blocks_for(options.max_model_len) * _block_bytes(model)
