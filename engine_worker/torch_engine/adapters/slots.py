"""Adapters in fixed memory on a GPU, where a CUDA graph can apply any mix of them.

For each projection, the slots' matrices are stacked into one A and one B. Every row is multiplied
by all of A, the results of the other slots are replaced by zeros, and the rest goes through B. So
the operators are the same whichever row has which adapter.

The stacks hold the first row of every slot, then the second, and so on. A step whose adapters have
a low rank therefore reads only their beginning.
"""

import math
import weakref
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from engine_worker.checkpoints.tensor import WeightsError
from engine_worker.torch_engine.adapters.loaded import LoadedAdapter, Target
from engine_worker.torch_engine.adapters.step import BASE, Numbers
from engine_worker.torch_engine.transfer import upload
from tidegate.transfer.group import dtype_name

# Each rank that a step may read has graphs of its own, so there are only this one and the highest.
_COMMON_RANK = 16


class Matrices(NamedTuple):
    """Of one projection, whose parts are the targets that are fused in it. B includes the scale."""

    a: Tensor  # [parts, rank, slots, inputs]
    b: Tensor  # [rank, slots, outputs]


class Slots:
    def __init__(
        self,
        targets: Iterable[Target],
        count: int,
        max_rank: int,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        """Takes no memory before `allocate`."""
        self.count = count
        self.ranks = sorted({min(_COMMON_RANK, max_rank), max_rank})
        self.dtype = dtype
        self.device = device
        self.parts: dict[str, list[Target]] = {}  # by projection
        for target in targets:
            self.parts.setdefault(target.projection, []).append(target)
        self.stacks: dict[str, Matrices] = {}
        # Nothing here keeps an adapter alive.
        self._copies = weakref.WeakKeyDictionary[LoadedAdapter, dict[str, Matrices]]()
        self._held = weakref.WeakKeyDictionary[LoadedAdapter, int]()  # the last used comes last

    @property
    def size(self) -> int:
        """In bytes."""
        shapes = (self._shapes(each, self.ranks[-1], self.count) for each in self.parts)
        return sum(math.prod(a) + math.prod(b) for a, b in shapes) * self.dtype.itemsize

    def allocate(self) -> None:
        self.stacks = self.stacks or {
            projection: self._zeros(projection, self.ranks[-1], self.count, self.device)
            for projection in self.parts
        }

    def release(self) -> None:
        self.stacks = {}
        self._held.clear()

    def prepare(self, adapter: LoadedAdapter) -> None:
        """Make the host's copy from which a slot is filled. Raises WeightsError."""
        self._copies[adapter] = {each: self._copy(adapter, each) for each in adapter.terms}

    def for_step(self, adapters: list[LoadedAdapter], numbers: Numbers) -> "InSlots":
        """Slots are filled on the steps' stream, so a step in flight still reads the old values."""
        if len(adapters) > self.count:
            raise ValueError(
                f"a step has {len(adapters)} adapters, and there are {self.count} slots"
            )
        slots = np.array(self._place(adapters), np.int64)
        row_slots = np.where(numbers == BASE, BASE, slots[numbers])
        highest = max(adapter.rank for adapter in adapters)
        rank = next(each for each in self.ranks if each >= highest)
        return InSlots(self, upload(row_slots, self.device), rank)

    def for_trial(self, rows: int) -> "InSlots":
        """Takes as much memory as any adapters of so many rows, and changes none."""
        return InSlots(self, torch.full([rows], BASE, device=self.device), self.ranks[-1])

    def _place(self, adapters: list[LoadedAdapter]) -> list[int]:
        """One that is in no slot takes a free one, or else the one that was used longest ago."""
        held = dict(self._held)  # another thread may drop an adapter at any time
        idle = [adapter for adapter in held if adapter not in adapters]
        free = sorted(set(range(self.count)).difference(held.values()))
        for adapter in adapters:
            slot = self._held.pop(adapter, None)
            if slot is None:
                slot = free.pop(0) if free else self._held.pop(idle.pop(0))
                self._fill(slot, adapter)
            self._held[adapter] = slot
        return [self._held[adapter] for adapter in adapters]

    def _fill(self, slot: int, adapter: LoadedAdapter) -> None:
        copies = self._copies[adapter]
        for projection, stack in self.stacks.items():
            stack.a[:, :, slot] = 0
            stack.b[:, slot] = 0
            if copy := copies.get(projection):
                stack.a[:, : adapter.rank, slot].copy_(copy.a[:, :, 0], non_blocking=True)
                stack.b[: adapter.rank, slot].copy_(copy.b[:, 0], non_blocking=True)

    def _copy(self, adapter: LoadedAdapter, projection: str) -> Matrices:
        copy = self._zeros(projection, adapter.rank, 1, torch.device("cpu"))
        columns = [part.columns for part in self.parts[projection]]
        for term in adapter.terms[projection]:
            rank = len(term.a)
            copy.a[columns.index(term.columns), :rank, 0] = term.a
            copy.b[:rank, 0, term.columns] = term.b.T * term.scale
        # Other adapters' rows multiply these values by zero, which makes a NaN of an infinity.
        if not (copy.a.isfinite().all() and copy.b.isfinite().all()):
            raise WeightsError(f"the adapter's {projection} overflows {dtype_name(self.dtype)}")
        if self.device.type == "cpu":
            return copy
        with torch.cuda.device(self.device):
            return Matrices(copy.a.pin_memory(), copy.b.pin_memory())

    def _zeros(self, projection: str, rank: int, slots: int, device: torch.device) -> Matrices:
        shapes = self._shapes(projection, rank, slots)
        return Matrices(*(torch.zeros(each, dtype=self.dtype, device=device) for each in shapes))

    def _shapes(self, projection: str, rank: int, slots: int) -> list[tuple[int, ...]]:
        parts = self.parts[projection]
        outputs = max(part.columns.stop for part in parts)
        return [(len(parts), rank, slots, parts[0].inputs), (rank, slots, outputs)]


class InSlots:
    """A step's adapters, once they are in their slots. Nothing here waits for the device."""

    def __init__(self, slots: Slots, row_slots: Tensor, rank: int) -> None:
        self.row_slots = row_slots  # each row's slot, or BASE
        self.rank = rank  # one of `Slots.ranks`
        self._slots = slots
        stacked_slots = torch.arange(slots.count, device=slots.device).repeat(rank)
        self._is_foreign = row_slots[:, None] != stacked_slots  # [rows, rank * slots]

    def add(self, projection: str, rows: Tensor, product: Tensor) -> None:
        assert len(rows) == len(self.row_slots), projection
        stack = self._slots.stacks[projection]
        a = stack.a[:, : self.rank].flatten(1, 2)
        b = stack.b[: self.rank].flatten(0, 1)
        inputs = rows.to(a.dtype).expand(len(a), -1, -1)
        # A product with zero would let another adapter's overflow through, as a NaN.
        shrunk = torch.bmm(inputs, a.mT).masked_fill_(self._is_foreign, 0)
        for own, (_, _, columns) in zip(shrunk, self._slots.parts[projection], strict=True):
            if product.dtype == b.dtype:
                product[:, columns].addmm_(own, b[:, columns])
            else:  # transformers keeps a few projections in float32
                product[:, columns].add_(own @ b[:, columns])

    def of_rows(self, index: slice | Tensor) -> "InSlots":
        return InSlots(self._slots, self.row_slots[index], self.rank)
