"""Whatever `push` is given, as something that can be gone through more than once."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial

import torch
from torch import Tensor, nn

from tidegate.trainer.modules import is_sharded_module, tensors_of
from tidegate.trainer.sharding import is_sharded, whole
from tidegate.transfer.names import without_wrappers

NamedTensors = Iterable[tuple[str, Tensor]]
Tensors = Mapping[str, Tensor] | NamedTensors
Pushable = Tensors | nn.Module | Callable[[], Tensors]


class Source:
    def __init__(self, tensors: Pushable) -> None:
        self._make: Callable[[], Tensors]
        self._sharded = False
        if isinstance(tensors, nn.Module):
            self._make = partial(tensors_of, tensors)
            self._sharded = is_sharded_module(tensors)
        elif callable(tensors):
            self._make = tensors
        else:
            named = dict(tensors)  # an iterator could not start over
            self._make = named.items
            self._sharded = any(is_sharded(tensor) for tensor in named.values())

    def start(self, *, on_every_rank: bool) -> "Pass":
        return Pass(self._make(), on_every_rank=on_every_rank or self._sharded)


class Pass:
    """One pass through the tensors. Each is whole, and has its name in a checkpoint."""

    def __init__(self, tensors: Tensors, *, on_every_rank: bool) -> None:
        self._rest = iter(tensors.items() if isinstance(tensors, Mapping) else tensors)
        self.has_raised = False
        self._first = next(self._rest, None)
        if not self._first:
            raise ValueError("there are no tensors to push")
        name, tensor = self._first
        self.on_every_rank = on_every_rank or is_sharded(tensor)
        self._first = (name, whole(tensor))
        self.device: torch.device = self._first[1].device

    def __iter__(self) -> Iterator[tuple[str, Tensor]]:
        return self

    def __next__(self) -> tuple[str, Tensor]:
        try:
            return self._next_whole()
        except Exception as error:
            self.has_raised |= not isinstance(error, StopIteration)
            raise

    def skip_the_rest(self) -> None:
        deque(self, maxlen=0)

    def _next_whole(self) -> tuple[str, Tensor]:
        name, tensor = self._first or next(self._rest)
        self._first = None
        if is_sharded(tensor) and not self.on_every_rank:
            raise ValueError(
                f"{name} is sharded, but the first tensor was not; pass `ranks` to `push`, "
                "so that the ranks know from the start that they push together"
            )
        return without_wrappers(name), whole(tensor)
