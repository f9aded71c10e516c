"""Receiving tensors that the trainer has listed beforehand: one broadcast for each."""

from typing import Any

import torch
import xxhash
from torch import Tensor

from engine_worker.checkpoints.tensor import TensorInfo, WeightsError
from engine_worker.engines.torch.parameters.filling import check_range, copy_values
from engine_worker.updates.sources.receiver.messages import Filled, ListedTensor, News, Order
from engine_worker.updates.sources.receiver.parent import Parent
from tidegate.transfer import group


class ListedReceiver:
    def __init__(self, parent: Parent, store: Any) -> None:
        place = parent.place
        self._parent = parent
        self._device = parent.device if place.backend == "nccl" else torch.device("cpu")
        address = group.address_towards(place.host, place.port)
        self._group = group.join(store, place.rank, place.world_size, place.backend, address)

    def receive(self, order: Order) -> None:
        for listed in order.tensors:
            tensor = TensorInfo(listed.name, listed.dtype, listed.shape)
            (target,) = self._parent.borrow([tensor])
            digest = self._receive_tensor(listed, target)
            self._parent.tell(News(filled=(Filled(tensor, digest),)))

    def _receive_tensor(self, tensor: ListedTensor, target: Tensor | None) -> str:
        dtype: torch.dtype = getattr(torch, tensor.dtype)
        stored_dtype = dtype if target is None else target.dtype
        if target is not None and (target.dtype, target.device) == (dtype, self._device):
            data = target.view(torch.uint8)
            target = None  # so there is nothing to copy
        else:
            data = torch.empty(tensor.size, dtype=torch.uint8, device=self._device)
        # A sender with too few bytes leaves the end unfilled. All bits set is NaN in every type, so
        # that end can't pass for weights.
        data[-dtype.itemsize :] = 255
        group.broadcast(self._group, data)

        if tensor.checksum is not None and tensor.checksum != group.checksum(data):
            raise WeightsError(f"the checksum of tensor {tensor.name} is not the announced one")
        low, high = copy_values(data.view(dtype), target, start=0).tolist()
        check_range(tensor.name, low, high, stored_dtype)
        return xxhash.xxh3_128_hexdigest(data.cpu().numpy().data)
