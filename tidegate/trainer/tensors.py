"""Whatever `push` is given, as something that can be gone through more than once."""

import contextlib
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from functools import partial

import torch
from torch import Tensor, nn

from tidegate.trainer.modules import gathered, is_sharded, is_sharded_module, tensors_of
from tidegate.transfer.names import without_wrappers

Tensors = Mapping[str, Tensor] | Iterable[tuple[str, Tensor]]
Pushable = Tensors | nn.Module | Callable[[], Tensors]


class RepeatableTensors:
    def __init__(self, tensors: Pushable) -> None:
        self._make: Callable[[], Tensors]
        if isinstance(tensors, nn.Module):
            self._make = partial(tensors_of, tensors)
            self._sharded = is_sharded_module(tensors)
        elif callable(tensors):
            self._make = tensors
            owner = getattr(tensors, "__self__", None)  # as of `model.named_parameters`
            self._sharded = isinstance(owner, nn.Module) and is_sharded_module(owner)
        elif isinstance(tensors, str):
            raise TypeError("`push` takes tensors; for a path, call `update_from_disk`")
        else:
            named = dict(tensors)  # an iterator could not start over
            self._make = named.items
            self._sharded = any(is_sharded(tensor) for tensor in named.values())

    @contextlib.contextmanager
    def one_pass(self, *, on_every_rank: bool) -> Iterator["Pass"]:
        made = self._make()
        tensors = iter(made.items() if isinstance(made, Mapping) else made)
        try:
            yield Pass(tensors, on_every_rank=on_every_rank or self._sharded)
        finally:
            # A generator may change its model and undo that at its end. Left to the collector,
            # the undoing could come in the middle of the next pass.
            if isinstance(tensors, Generator):
                tensors.close()


class Pass:
    """One pass through the tensors. Each is whole, and has its name in a checkpoint."""

    def __init__(self, tensors: Iterator[tuple[str, Tensor]], *, on_every_rank: bool) -> None:
        self.has_raised = False
        self._rest = tensors
        first = next(tensors, None)
        if not first:
            raise ValueError("there are no tensors to push")
        self.on_every_rank = on_every_rank or is_sharded(first[1])
        self._first: tuple[str, Tensor] | None = self._prepare(*first)
        self.device: torch.device = self._first[1].device

    def __iter__(self) -> Iterator[tuple[str, Tensor]]:
        return self

    def __next__(self) -> tuple[str, Tensor]:
        first = self._first
        self._first = None
        try:
            return first or self._prepare(*next(self._rest))
        except Exception as error:
            self.has_raised |= not isinstance(error, StopIteration)
            raise

    def skip_the_rest(self) -> None:
        deque(self, maxlen=0)

    def _prepare(self, name: str, tensor: Tensor) -> tuple[str, Tensor]:
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} is a {type(tensor).__name__}, not a torch tensor")
        if is_sharded(tensor) and not self.on_every_rank:
            raise ValueError(
                f"{name} is sharded, but the first tensor was not; pass `ranks` to `push`, "
                "so that the ranks know from the start that they push together"
            )
        return without_wrappers(name), gathered(tensor)
