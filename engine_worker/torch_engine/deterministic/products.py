"""Matrix products that give a row the same bits, whichever rows come with it.

A library picks its kernel by the number of rows, and the kernels add in different orders. Which
numbers share an order depends on the processor, so that is found by trial. A product is then cut
and padded to those numbers.
"""

import functools
from bisect import bisect_left
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from engine_worker.torch_engine.parameters.base import Parameter
from engine_worker.torch_engine.parameters.packed import PackedMatrix

_ROW_COUNTS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 120)


def multiply(rows: Tensor, weight: Parameter) -> Tensor:
    """As `F.linear`, without a bias."""
    counts = _counts_for(weight.shape, packed=isinstance(weight, PackedMatrix))
    products = []
    for first_row in range(0, len(rows), counts[-1]):
        some_rows = rows[first_row : first_row + counts[-1]]
        padding = counts[bisect_left(counts, len(some_rows))] - len(some_rows)
        # Even without padding this is a copy, so its alignment in memory is always the same.
        padded = F.pad(some_rows, (0, 0, 0, padding))
        products.append(_product(weight, padded)[: len(some_rows)])
    return products[0] if len(products) == 1 else torch.cat(products)


def agreeing_counts(product: Callable[[Tensor], Tensor], rows: Tensor) -> list[int]:
    """The numbers of rows at which `product` gives a row the same bits in every place."""

    def ignores_place(count: int) -> bool:
        some = rows[:count]
        return product(some.roll(1, 0)).equal(product(some).roll(1, 0))

    # A single row has only one place, so there is always such a count.
    largest = next(filter(ignores_place, reversed(_ROW_COUNTS)))
    expected = product(rows[:largest])
    candidates = [count for count in _ROW_COUNTS if count <= largest]
    return [count for count in candidates if product(rows[:count]).equal(expected[:count])]


@functools.cache
def _counts_for(shape: torch.Size, *, packed: bool) -> list[int]:
    # A model's own matrix might be all zeros, whose products agree in any order.
    generator = torch.Generator().manual_seed(0)
    values = torch.rand(shape, generator=generator)
    rows = torch.randn(_ROW_COUNTS[-1], shape[1], generator=generator)
    weight = PackedMatrix(values) if packed else values
    return agreeing_counts(functools.partial(_product, weight), rows)


def _product(weight: Parameter, rows: Tensor) -> Tensor:
    if isinstance(weight, PackedMatrix):
        return weight.project(rows)
    return F.linear(rows, weight)
