"""What a model asks of a step's adapters, and the plain way to do it."""

import functools
from typing import Protocol, cast

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from engine_worker.scheduling.step import Chunk
from engine_worker.torch_engine.adapters.loaded import LoadedAdapter

BASE = -1  # in place of an adapter's number, for a row that has none
Numbers = npt.NDArray[np.int64]


class StepAdapters(Protocol):
    """The adapter of each of some rows."""

    def add(self, projection: str, rows: Tensor, product: Tensor) -> None:
        """Add each row's terms to its `product` with the projection's own matrix, in place."""

    def of_rows(self, index: slice | Tensor) -> "StepAdapters":
        """For a part of the model that gets only these rows, in this order."""


def number_rows(chunks: list[Chunk]) -> tuple[list[LoadedAdapter], Numbers]:
    """The chunks' adapters, and for each row the place of its own among them, or BASE."""
    places: dict[object, int] = {}
    numbers = [
        places.setdefault(chunk.adapter.weights, len(places)) if chunk.adapter else BASE
        for chunk in chunks
    ]
    lengths = [chunk.end - chunk.start for chunk in chunks]
    return cast("list[LoadedAdapter]", list(places)), np.array(numbers, np.int64).repeat(lengths)


class OneByOne:
    """Multiplies each adapter's rows by its own matrices, in float32, as PEFT does."""

    def __init__(self, adapters: list[LoadedAdapter], numbers: Numbers) -> None:
        self._adapters = adapters
        self._numbers = numbers

    def add(self, projection: str, rows: Tensor, product: Tensor) -> None:
        assert len(rows) == len(self._numbers), projection
        for adapter, index in self._groups:
            terms = adapter.terms.get(projection)
            if not terms:
                continue
            inputs = rows[index].float()
            outputs = product[index]
            sums = outputs.float()
            for a, b, scale, columns in terms:
                shrunk = inputs @ a.to(rows.device).T
                sums[:, columns].addmm_(shrunk, b.to(rows.device).T, alpha=scale)
            # Those were views, unless the rows lie apart or have another type.
            if sums is not outputs or isinstance(index, Tensor):
                product[index] = sums.to(product.dtype)

    def of_rows(self, index: slice | Tensor) -> "OneByOne":
        on_host = index if isinstance(index, slice) else index.cpu().numpy()
        return OneByOne(self._adapters, self._numbers[on_host])

    @functools.cached_property
    def _groups(self) -> list[tuple[LoadedAdapter, slice | Tensor]]:
        groups = []
        for number, adapter in enumerate(self._adapters):
            rows = np.flatnonzero(self._numbers == number)
            if len(rows):
                groups.append((adapter, _index(rows)))
        return groups


def _index(rows: Numbers) -> slice | Tensor:
    first, last = int(rows[0]), int(rows[-1])
    return slice(first, last + 1) if last - first < len(rows) else torch.from_numpy(rows)
