"""The attention that a model calls during a step, in place of transformers' own."""

import contextlib
import itertools
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface

from engine_worker.torch_engine.families.model import AttentionShape, Kernels

# transformers has no mask under this name, so it builds none.
PAGED = "tidegate"
# Families have two names for their sinks.
SINK_ARGUMENTS = ("s_aux", "sinks")


class _Step(NamedTuple):
    kernels: Kernels
    shape: AttentionShape
    # Each call has a layer of the pool to itself, whatever number the model gives its layer.
    layers: Iterator[int]


# Not every family passes its extra arguments on to attention.
_step: ContextVar[_Step] = ContextVar("step")


@contextlib.contextmanager
def attending_with(kernels: Kernels, shape: AttentionShape) -> Iterator[None]:
    """For one forward pass."""
    token = _step.set(_Step(kernels, shape, itertools.count()))
    try:
        yield
    finally:
        _step.reset(token)


def sinks_in(arguments: dict[str, Any]) -> Tensor | None:
    given = (arguments.get(name) for name in SINK_ARGUMENTS)
    return next((sinks for sinks in given if sinks is not None), None)


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None = None,
    **arguments: Any,
) -> tuple[Tensor, None]:
    """The inputs are [1, heads, rows, head_dim], and the result is [1, rows, heads, head_dim].

    attention_probe.py has read the other arguments at start-up.
    """
    kernels, shape, layers = _step.get()
    heads = [
        _fitted(query, shape.heads, shape.head_dim),
        _fitted(key, shape.kv_heads, shape.head_dim),
        _fitted(value, shape.kv_heads, shape.head_dim),
    ]
    qkv = torch.cat(heads, 1).flatten(1).to(value.dtype)
    attended = kernels.attend(next(layers), qkv, sinks=sinks_in(arguments))
    by_head = attended.view(1, len(qkv), shape.heads, shape.head_dim)
    return by_head[..., : value.shape[3]].contiguous(), None


def _fitted(given: Tensor, heads: int, head_dim: int) -> Tensor:
    """As [rows, heads, head_dim].

    Every layer of the pool has one shape. For a smaller layer, repeating its key heads and padding
    them with zeros changes no result.
    """
    fitted = given[0].transpose(0, 1)
    _, given_heads, given_dim = fitted.shape
    if given_heads < heads:
        fitted = fitted.repeat_interleave(heads // given_heads, 1)
    if given_dim < head_dim:
        fitted = F.pad(fitted, (0, head_dim - given_dim))
    return fitted


AttentionInterface.register(PAGED, _attend)
