"""How many bytes the pool may take, on the CPU and on a GPU."""

import math

import torch

from engine_worker.engines.interface import EngineOptions, StartupError
from engine_worker.scheduling.plan import MemoryPlan, largest_plan, least_plan, plan_memory
from engine_worker.scheduling.step import BLOCK_SIZE
from engine_worker.torch_engine.device import GIB
from engine_worker.torch_engine.families.model import Model
from engine_worker.torch_engine.host_memory import host_memory
from engine_worker.torch_engine.parameters.arena import SpareMemory
from engine_worker.torch_engine.pool import Pool, memory_needs

_HOST_LIMIT = 4 * GIB
# Torch's allocator doesn't count the CUDA context or the kernels' code.
_CONTEXT_BYTES = GIB
# The graphs and their working memory are allocated after the pool.
_GRAPH_BYTES = GIB // 2
# Running streams and aborts wait for the step to end, and on the CPU a larger step is no more
# efficient. So the CPU's steps are kept small.
_STEP_TOKENS = {"cpu": 512, "cuda": 8192}


def step_tokens(options: EngineOptions, device: torch.device) -> int:
    return options.max_num_batched_tokens or _STEP_TOKENS[device.type]


def host_budget(model: Model, options: EngineOptions) -> int:
    """The bytes for a pool on the CPU."""
    return min(_full_contexts_bytes(model, options), _HOST_LIMIT, host_memory() // 4)


def host_spare_memory(model: Model, options: EngineOptions) -> SpareMemory:
    """On the CPU, an arena takes nothing from the pool."""
    pool = host_budget(model, options)
    needs = memory_needs(model, options.max_model_len)
    return SpareMemory(host_memory(), pool, pool, needs.bytes_per_token)


def device_spare_memory(model: Model, options: EngineOptions) -> SpareMemory:
    """Call it after the largest step, while torch still holds the memory that the step needed."""
    free, total = torch.cuda.mem_get_info(model.device)
    share = int(total * options.gpu_memory_utilization)
    unused_share = share - torch.cuda.memory_reserved(model.device)
    spare = min(unused_share, free) - _CONTEXT_BYTES - _GRAPH_BYTES
    # Without a limit, a small model would get millions of blocks. Four times what the running
    # sequences can fill still leaves space for cached prefixes.
    largest_pool = 4 * _full_contexts_bytes(model, options)
    needs = memory_needs(model, options.max_model_len)
    one_context = least_plan(needs, options.max_model_len).size(needs)
    least_pool = min(max(spare // 3, one_context), largest_pool)
    asked = options.kv_cache_memory
    return SpareMemory(
        total=spare,
        least_pool=asked or least_pool,
        largest_pool=asked or largest_pool,
        bytes_per_token=needs.bytes_per_token,
    )


def device_budget(model: Model, options: EngineOptions) -> int:
    """The bytes for a pool on a GPU, once everything else has been allocated."""
    spare_memory = device_spare_memory(model, options)
    if spare_memory.total < _least_bytes(model, options):
        free, total = torch.cuda.mem_get_info(model.device)
        raise StartupError(
            "no memory is left for a KV pool: "
            f"{free / GIB:.1f} of the GPU's {total / GIB:.1f} GiB are free, "
            f"--gpu-memory-utilization is {options.gpu_memory_utilization} "
            f"and --staging is {options.staging}"
        )
    return min(spare_memory.total, spare_memory.largest_pool)


def less_gathered_copies(model: Model, options: EngineOptions, budget: int) -> int:
    """Plain attention copies one layer's contexts out of the pool, padded to at most double.

    To allow for such copies, the budget is shared as if there were four more of the largest layer.
    """
    plan = plan_pool(model, options, budget)
    largest_layer = 0
    for layer in model.attention:
        tokens = plan.window_blocks.get(layer.window or 0, plan.blocks) * BLOCK_SIZE
        size = tokens * math.prod(layer.token_shape) * model.dtype.itemsize
        largest_layer = max(largest_layer, size)
    return budget * budget // (budget + 4 * largest_layer)


def plan_pool(model: Model, options: EngineOptions, budget: int) -> MemoryPlan:
    """Raises StartupError."""
    plan = plan_memory(
        memory_needs(model, options.max_model_len),
        budget,
        options.max_model_len,
        options.max_num_seqs,
        step_tokens(options, model.device),
    )
    if not plan.longest_context:
        least = "one block and one sequence's recurrent states" if model.states else "one block"
        raise StartupError(
            f"a KV pool of {budget} bytes is less than {least}; "
            f"--kv-cache-memory must be at least {_least_bytes(model, options)}"
        )
    return plan


def allocate_pool(model: Model, options: EngineOptions, plan: MemoryPlan) -> Pool:
    """Raises StartupError."""
    try:
        return Pool(model, plan)
    except RuntimeError as error:
        size = plan.size(memory_needs(model, options.max_model_len))
        raise StartupError(
            f"no memory for a KV pool of {size / GIB:.1f} GiB; lower --kv-cache-memory"
        ) from error


def _least_bytes(model: Model, options: EngineOptions) -> int:
    needs = memory_needs(model, options.max_model_len)
    return least_plan(needs, context=1).size(needs)


def _full_contexts_bytes(model: Model, options: EngineOptions) -> int:
    """What the most sequences that may run would take, each at its greatest length."""
    needs = memory_needs(model, options.max_model_len)
    tokens = step_tokens(options, model.device)
    return largest_plan(needs, options.max_model_len, options.max_num_seqs, tokens).size(needs)
