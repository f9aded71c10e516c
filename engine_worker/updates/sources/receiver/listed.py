"""Receiving tensors that the trainer has listed beforehand: one broadcast for each."""

from typing import Any

import torch
import xxhash
from torch import Tensor

from engine_worker.checkpoints.tensor import FLOAT_TYPES, TensorInfo, WeightsError
from engine_worker.updates.sources.receiver.messages import Filled, ListedTensor, News, Order
from engine_worker.updates.sources.receiver.parent import Parent
from engine_worker.updates.sources.receiver.targets import wait_for_copies
from tidegate.transfer import group


class ListedReceiver:
    def __init__(self, parent: Parent, store: Any) -> None:
        place = parent.place
        self._parent = parent
        self._device = parent.device if place.backend == "nccl" else torch.device("cpu")
        address = group.address_towards(place.host, place.port)
        self._group = group.join(store, place.rank, place.world_size, place.backend, address)

    def receive(self, order: Order) -> None:
        tensors = [TensorInfo(each.name, each.dtype, each.shape) for each in order.tensors]
        for listed, target in zip(order.tensors, self._parent.borrow(tensors), strict=True):
            data = self._receive_tensor(listed)
            target.check(*target.measure(data).tolist())
            target.append(data)
            wait_for_copies(self._parent.device)
            digest = xxhash.xxh3_128_hexdigest(data.cpu().numpy().data)
            self._parent.tell(News(filled=(Filled(target.tensor, digest),)))

    def _receive_tensor(self, tensor: ListedTensor) -> Tensor:
        data = torch.empty(tensor.size, dtype=torch.uint8, device=self._device)
        # A sender with too few bytes leaves the end unfilled. All bits set is NaN in every type, so
        # that end can't pass for weights.
        data[-FLOAT_TYPES[tensor.dtype].width :] = 255
        group.broadcast(self._group, data)
        if tensor.checksum is not None and tensor.checksum != group.checksum(data):
            raise WeightsError(f"the checksum of tensor {tensor.name} is not the announced one")
        return data
