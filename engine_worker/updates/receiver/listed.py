"""Receiving tensors that the trainer has listed beforehand, in the broadcasts of some layout."""

from torch import Tensor

from engine_worker.checkpoints.tensor import WeightsError
from engine_worker.updates.receiver.collectives import Collective, receive_values
from engine_worker.updates.receiver.filling import Filling
from engine_worker.updates.receiver.messages import ListedTensor, Order
from engine_worker.updates.receiver.parent import Parent
from tidegate.transfer import group, layouts


class ListedReceiver:
    def __init__(self, parent: Parent, collective: Collective) -> None:
        self._parent = parent
        self._collective = collective
        self._protocol = parent.place.protocol
        self._last_lists: dict[int, tuple[ListedTensor, ...]] = {}  # by sender

    def receive(self, order: Order) -> str | None:
        tensors = order.tensors or self._last_lists.get(order.sender)
        if not tensors:
            return "update_info.names is empty, and this group has had no list to repeat"
        self._last_lists[order.sender] = tensors
        filling = Filling(self._parent)
        filling.expect(tensors, order.compared)
        buffer_size = self._protocol.buffer_size if self._protocol else 0
        for chunk in layouts.chunks(order.layout, [each.size for each in tensors], buffer_size):
            data = receive_values(self._collective, chunk[-1].end, order.sender)
            for index, start, end in chunk:
                _compare_checksum(tensors[index], data[start:end])
            filling.fill(tensors, chunk, data)
            del data  # before the next chunk is allocated
            if filling.refusal and not self._protocol:
                raise WeightsError(filling.refusal)  # such a trainer forms a new group
        return filling.refusal

    def end_update(self) -> None:
        """Nothing is kept but the lists."""


def _compare_checksum(tensor: ListedTensor, data: Tensor) -> None:
    if tensor.checksum is not None and tensor.checksum != group.checksum(data):
        raise WeightsError(f"the checksum of tensor {tensor.name} is not the announced one")
