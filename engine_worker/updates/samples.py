"""A few of the live weights' values, for a trainer to compare with its own."""

import numpy as np

from engine_worker.checkpoints.lora import weight_of
from engine_worker.checkpoints.spec import CheckpointSpec
from engine_worker.checkpoints.tensor import FLOAT_TYPES
from engine_worker.engines.interface import WeightHolder

_VALUES = 1024


def sample_of(name: str, holder: WeightHolder, spec: CheckpointSpec) -> dict[str, object]:
    """It blocks. The shape is None if the engine can't give a tensor of that name."""
    name = weight_of(name.removesuffix(".weight"), spec)
    if name not in holder.exported:
        return {"shape": None, "values": []}
    tensor = holder.export(name)
    first = tensor.data[: _VALUES * FLOAT_TYPES[tensor.dtype].width]
    if tensor.dtype == "bfloat16":
        values = (first.view("<u2").astype(np.uint32) << 16).view(np.float32)
    else:
        values = first.view(tensor.dtype)
    return {"shape": tensor.shape, "values": values.tolist()}
