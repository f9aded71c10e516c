"""Checking the chunks of a part, and copying them into the engine's buffers."""

from collections.abc import Sequence

import torch
from torch import Tensor

from engine_worker.checkpoints.tensor import FLOAT_TYPES, TensorInfo, WeightsError
from engine_worker.updates.receiver.digest import Digest
from engine_worker.updates.receiver.messages import Filled, News
from engine_worker.updates.receiver.parent import Parent
from engine_worker.updates.receiver.targets import Target, wait_for_copies
from tidegate.transfer import group
from tidegate.transfer.layouts import Chunk


class Filling:
    """Once a part is refused, by the worker or here, its remaining chunks are passed over."""

    def __init__(self, parent: Parent) -> None:
        self.is_refused = False
        self.refusal: str | None = None  # unless it is the worker's
        self._parent = parent
        self._unfinished: dict[str, tuple[Target, Digest]] = {}

    @property
    def unfinished(self) -> list[Target]:
        return [target for target, _ in self._unfinished.values()]

    def expect(self, tensors: Sequence[TensorInfo], compared: Sequence[str]) -> None:
        if self.is_refused:
            return
        targets = self._parent.borrow(tensors)
        self.is_refused = len(targets) < len(tensors)
        # Workers of 0.1.0 hash every tensor, and may be in any group but another server's.
        hashes_all = self._parent.place.protocol is None
        for target in targets:
            name = target.tensor.name
            self._unfinished[name] = (target, Digest(exact=hashes_all or name in compared))

    def fill(self, tensors: Sequence[TensorInfo], chunk: Chunk, data: Tensor) -> None:
        """`tensors` is the list that the chunk's slices refer to."""
        if self.is_refused:
            return
        pieces = {}
        for index, start, end in chunk:
            # In a layout without padding, a value may start at an address that torch can't view.
            is_aligned = start % FLOAT_TYPES[tensors[index].dtype].width == 0
            pieces[tensors[index].name] = data[start:end] if is_aligned else data[start:end].clone()
        try:
            self._check(pieces)
        except WeightsError as error:
            self.refuse(str(error))
            return
        self._copy(pieces)

    def refuse(self, cause: str) -> None:
        if not self.is_refused:
            self.is_refused = True
            self.refusal = cause

    def _check(self, pieces: dict[str, Tensor]) -> None:
        targets = [self._unfinished[name][0] for name in pieces]
        extremes = list(map(Target.measure, targets, pieces.values()))
        for target, (low, high) in zip(targets, torch.stack(extremes).tolist(), strict=True):
            target.check(low, high)

    def _copy(self, pieces: dict[str, Tensor]) -> None:
        filled = []
        for name, piece in pieces.items():
            target, digest = self._unfinished[name]
            target.append(piece)
            digest.add(piece, group.checksum(piece))
            if target.written == target.tensor.size:
                del self._unfinished[name]
                filled.append(Filled(target.tensor, digest.hex()))
        wait_for_copies(self._parent.device)
        self._parent.tell(News(filled=tuple(filled)))
