"""The attention that a model calls during a step, in place of transformers' own."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from transformers import AttentionInterface

from engine_worker.torch_engine.families.model import Kernels, LatentKernels
from engine_worker.torch_engine.layers import LayerAttention, widened

# transformers has no mask under this name, so it builds none.
PAGED = "tidegate"
# Families have two names for their sinks.
SINK_ARGUMENTS = ("s_aux", "sinks")


class _Step(NamedTuple):
    kernels: Kernels
    # Calls are numbered in order, whatever number the model gives their layer.
    layers: Iterator[tuple[int, LayerAttention]]


# Not every family passes its extra arguments on to attention.
_step: ContextVar[_Step] = ContextVar("step")


@contextlib.contextmanager
def attending_with(kernels: Kernels, layers: tuple[LayerAttention, ...]) -> Iterator[None]:
    """For one forward pass."""
    token = _step.set(_Step(kernels, enumerate(layers)))
    try:
        yield
    finally:
        _step.reset(token)


def keep_latents(module: Any) -> None:
    """In a step, have a latent layer pass attention its latents, and not the keys made of them."""
    expand = type(module).expand_kv

    def expand_outside_steps(latents: Tensor, turned: Tensor) -> Any:
        return (latents, turned) if _step.get(None) else expand(module, latents, turned)

    module.expand_kv = expand_outside_steps


def sinks_in(arguments: dict[str, Any]) -> Tensor | None:
    given = (arguments.get(name) for name in SINK_ARGUMENTS)
    return next((sinks for sinks in given if sinks is not None), None)


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None = None,
    **arguments: Any,
) -> tuple[Tensor, None]:
    """The inputs are [1, heads, rows, head_dim], and the result is [1, rows, heads, head_dim].

    attention_probe.py has read the other arguments at start-up.
    """
    kernels, layers = _step.get()
    index, layer = next(layers)
    heads, _, head_dim = layer.shape
    sinks = sinks_in(arguments)
    queries, keys, values = (each[0].transpose(0, 1) for each in (query, key, value))

    if layer.is_latent:
        attend = cast("LatentKernels", kernels).attend_to_latents
        matrices = torch.unflatten(module.kv_b_proj.weight, 0, (heads, -1))
        latents = torch.cat([keys, values], 2).to(matrices.dtype)  # from `keep_latents`
        return attend(index, queries.to(matrices.dtype), latents, matrices, sinks)[None], None

    # A layer's keys and values have one width in the pool. Zeros change no result.
    qkv = torch.cat([widened(each, head_dim) for each in (queries, keys, values)], 1)
    attended = kernels.attend(index, qkv.flatten(1).to(value.dtype), sinks=sinks)
    by_head = attended.view(1, len(qkv), heads, head_dim)
    return by_head[..., : value.shape[3]].contiguous(), None


AttentionInterface.register(PAGED, _attend)
