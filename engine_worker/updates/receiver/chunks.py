"""Receiving a part in chunks, which tidegate/transfer/layouts.py describes."""

from collections.abc import Sequence

import torch
from torch import Tensor

from engine_worker.checkpoints.tensor import FLOAT_TYPES, TensorInfo, WeightsError
from engine_worker.updates.receiver.collectives import Collective, receive_values
from engine_worker.updates.receiver.destination import Destination, wait_for_copies
from engine_worker.updates.receiver.messages import ListedTensor, ReceivePart, Reply
from engine_worker.updates.receiver.parent import Parent
from tidegate.transfer import group, layouts
from tidegate.transfer.layouts import Chunk


class ChunkWriter:
    """Checks chunks, and copies them into the engine's buffers.

    Once a part is refused, by the worker or here, its remaining chunks are passed over.
    """

    def __init__(self, parent: Parent) -> None:
        self.is_refused = False
        self.refusal: str | None = None  # unless it is the worker's
        self.unfinished: dict[str, Destination] = {}
        self._parent = parent

    def expect(self, tensors: Sequence[TensorInfo], compared: Sequence[str]) -> None:
        if self.is_refused:
            return
        # In a group of our own protocol, workers of the last release hash every tensor, and the
        # members' fingerprints must agree.
        hashed = compared if self._parent.setup.protocol else {each.name for each in tensors}
        lent = self._parent.borrow(tensors, hashed)
        self.is_refused = len(lent) < len(tensors)
        self.unfinished |= {each.tensor.name: each for each in lent}

    def write(self, tensors: Sequence[TensorInfo], chunk: Chunk, data: Tensor) -> None:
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
        destinations = [self.unfinished[name] for name in pieces]
        extremes = list(map(Destination.measure, destinations, pieces.values()))
        ranges = torch.stack(extremes).tolist()
        for destination, (low, high) in zip(destinations, ranges, strict=True):
            destination.check(low, high)

    def _copy(self, pieces: dict[str, Tensor]) -> None:
        filled = []
        for name, piece in pieces.items():
            destination = self.unfinished[name]
            destination.append(piece)
            destination.add_to_digest(piece, group.checksum(piece))
            if destination.is_full:
                filled.append(self.unfinished.pop(name).filled())
        wait_for_copies(self._parent.device)
        self._parent.tell(Reply(filled=tuple(filled)))


class ListedReceiver:
    """For tensors that the trainer has listed beforehand, and broadcasts in some layout."""

    def __init__(self, parent: Parent, collective: Collective) -> None:
        self._parent = parent
        self._collective = collective
        self._protocol = parent.setup.protocol
        self._last_lists: dict[int, tuple[ListedTensor, ...]] = {}  # by sender

    def receive(self, part: ReceivePart) -> str | None:
        tensors = part.tensors or self._last_lists.get(part.sender)
        if not tensors:
            return "update_info.names is empty, and this group has had no list to repeat"
        self._last_lists[part.sender] = tensors
        writer = ChunkWriter(self._parent)
        writer.expect(tensors, part.compared)
        buffer_size = self._protocol.buffer_size if self._protocol else 0
        for chunk in layouts.chunks(part.layout, [each.size for each in tensors], buffer_size):
            data = receive_values(self._collective, chunk[-1].end, part.sender)
            for index, start, end in chunk:
                _compare_checksum(tensors[index], data[start:end])
            writer.write(tensors, chunk, data)
            del data  # before the next chunk is allocated
            if writer.refusal and not self._protocol:
                raise WeightsError(writer.refusal)  # such a trainer forms a new group
        return writer.refusal


def _compare_checksum(tensor: ListedTensor, data: Tensor) -> None:
    if tensor.checksum is not None and tensor.checksum != group.checksum(data):
        raise WeightsError(f"the checksum of tensor {tensor.name} is not the announced one")
