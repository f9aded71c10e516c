"""How many queries and keys a program of attention takes at once, within a GPU's shared memory."""

import math
from typing import NamedTuple

import torch

SHORTEST_SIDE = 16  # that `tl.dot` takes


class Gpu(NamedTuple):
    shared_memory: float  # the bytes that one program may have
    is_before_ampere: bool


class Tiling(NamedTuple):
    queries: int
    keys: int


def gpu_of(device: torch.device) -> Gpu:
    if device.type != "cuda":
        return Gpu(math.inf, is_before_ampere=False)  # Triton's interpreter
    properties = torch.cuda.get_device_properties(device)
    shared_memory = properties.shared_memory_per_block_optin  # type: ignore[attr-defined]
    return Gpu(shared_memory, is_before_ampere=properties.major < 8)


def choose_tiling(gpu: Gpu, padded_dim: int, dtype: torch.dtype, fewest_queries: int) -> Tiling:
    """The fastest that fits. If none does, the smallest, which start-up will find to fail."""
    has_wide_heads = padded_dim * dtype.itemsize > 256
    queries, keys = (32, 32) if has_wide_heads else (128, 64)
    queries = max(queries, fewest_queries)
    while _shared_bytes(gpu, Tiling(queries, keys), padded_dim, dtype) > gpu.shared_memory:
        if queries > max(keys, fewest_queries):
            queries //= 2
        elif keys > SHORTEST_SIDE:
            keys //= 2
        else:
            break
    return Tiling(queries, keys)


def _shared_bytes(gpu: Gpu, tiling: Tiling, padded_dim: int, dtype: torch.dtype) -> int:
    """An upper bound, which the tests compare with what Triton compiles."""
    queries, keys = tiling
    weights = queries * keys * torch.float32.itemsize
    if gpu.is_before_ampere:
        # Triton uses no tensor cores there, and holds the operands of a product in float32.
        return (queries + keys) * padded_dim * torch.float32.itemsize + weights
    # The keys and the values of a pass are loaded together.
    return (queries + 2 * keys) * padded_dim * dtype.itemsize + weights
