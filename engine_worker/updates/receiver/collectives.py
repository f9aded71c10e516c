"""The one thing that a receiver asks of a trainer's group: the bytes of its next broadcast."""

import base64
from typing import Any, Protocol

import torch
from torch import Tensor

from engine_worker.checkpoints.tensor import WeightsError
from engine_worker.updates.receiver import nccl
from engine_worker.updates.receiver.messages import GroupSetup
from tidegate.transfer import group

# As the last two bytes of a value, this makes a NaN in each of our types, and one that no
# arithmetic gives.
_UNFILLED = 0x7FA5


class Collective(Protocol):
    device: torch.device

    def receive(self, data: Tensor, sender: int) -> None:
        """Blocks until the bytes are in `data`."""


def join(setup: GroupSetup, store: Any, device: torch.device) -> Collective:
    protocol = setup.protocol
    if protocol and protocol.kind == "sglang":
        return _TorchGroup(setup, _as_torch_names_it(store, setup), device)
    if not protocol or setup.backend == "gloo":
        return _TorchGroup(setup, store, device)
    unique_id = base64.b64decode(protocol.unique_id) if protocol.unique_id else nccl.read_id(store)
    return nccl.Communicator(unique_id, setup.rank, setup.world_size, device)


def receive_values(collective: Collective, size: int, sender: int) -> Tensor:
    """A broadcast of floating-point values, as bytes. Raises WeightsError if it was too short."""
    data = torch.empty(size, dtype=torch.uint8, device=collective.device)
    end = data[-2:].view(torch.int16).fill_(_UNFILLED)
    collective.receive(data, sender)
    if end.tolist() == [_UNFILLED]:
        raise WeightsError(
            f"a broadcast had fewer than the expected {size} bytes; "
            "if the trainer packs its tensors, see --packed-layout"
        )
    return data


class _TorchGroup:
    def __init__(self, setup: GroupSetup, store: Any, device: torch.device) -> None:
        self.device = device if setup.backend == "nccl" else torch.device("cpu")
        address = group.address_towards(setup.host, setup.port)
        self._group = group.join(store, setup.rank, setup.world_size, setup.backend, address)

    def receive(self, data: Tensor, sender: int) -> None:
        group.broadcast(self._group, data, sender)


def _as_torch_names_it(store: Any, setup: GroupSetup) -> Any:
    """SGLang's trainers prefix their keys with the group's name, and torch adds two more."""
    assert setup.protocol
    name = setup.protocol.name
    for prefix in (name, f"{name}/", "cuda/" if setup.backend == "nccl" else "cpu/"):
        store = group.dist.PrefixStore(prefix, store)
    return store
