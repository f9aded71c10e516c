"""How a step's adapters reach the projections in transformers' code."""

import contextlib
import functools
from collections.abc import Iterator
from contextvars import ContextVar

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from engine_worker.torch_engine.adapters.step import StepAdapters

_adapters: ContextVar[StepAdapters | None] = ContextVar("adapters", default=None)


@contextlib.contextmanager
def adapting(adapters: StepAdapters | None) -> Iterator[None]:
    """For one forward pass."""
    token = _adapters.set(adapters)
    try:
        yield
    finally:
        _adapters.reset(token)


def adapting_rows(index: slice | Tensor) -> contextlib.AbstractContextManager[None]:
    """Within a forward pass, for a module that gets only these of its rows, in this order."""
    adapters = _adapters.get()
    return adapting(adapters.of_rows(index)) if adapters else contextlib.nullcontext()


def adapt(name: str, projection: nn.Module) -> RemovableHandle:
    return projection.register_forward_hook(functools.partial(_add_terms, name))


def _add_terms(
    name: str, projection: nn.Module, arguments: tuple[Tensor, ...], output: Tensor
) -> Tensor:
    adapters = _adapters.get()
    if not adapters:
        return output
    product = output.flatten(0, -2)
    adapters.add(name, arguments[0].flatten(0, -2), product)
    return product.view(output.shape)
