"""Tensors that are sharded over a trainer's ranks, as FSDP2's are."""

import sys
from typing import Any

from torch import Tensor


def is_sharded(tensor: Tensor) -> bool:
    # It is slow to import, and a trainer that has such tensors has done so.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def whole(tensor: Tensor) -> Tensor:
    """If the tensor is sharded, every rank must call this."""
    if not is_sharded(tensor):
        return tensor.detach()
    sharded: Any = tensor.detach()
    # A shard that is offloaded to the host can be gathered only on its mesh's devices.
    gathered: Tensor = sharded.to(sharded.device_mesh.device_type).full_tensor()
    return gathered
