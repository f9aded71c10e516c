"""A checkpoint's tensors under the model's names, where transformers knows them by others too."""

from collections.abc import Iterable
from dataclasses import replace

from engine_worker.checkpoints.experts import Shapes, arrange_experts
from engine_worker.checkpoints.naming import USUAL_NAMING, Naming
from engine_worker.checkpoints.stored import StoredTensor


def in_layout(
    stored: Iterable[StoredTensor], shapes: Shapes, naming: Naming = USUAL_NAMING
) -> list[StoredTensor]:
    """`shapes` has the model's tensors. Reads no file. Raises WeightsError."""
    renamed = (replace(tensor, name=naming.rename(tensor.name)) for tensor in stored)
    used = (each for each in renamed if each.name in shapes or not naming.is_unused(each.name))
    tensors = list(arrange_experts(used, shapes))
    missing = shapes.keys() - {tensor.name for tensor in tensors}
    if naming.head in shapes or missing != {naming.embedding}:
        return tensors
    # Of two tied tensors, safetensors' own `save_model` keeps the head and drops the embedding.
    return [
        replace(tensor, name=naming.embedding) if tensor.name == naming.head else tensor
        for tensor in tensors
    ]
