"""A checkpoint's tensors under the model's names, where transformers knows them by others too."""

from collections.abc import Iterable
from dataclasses import replace

from engine_worker.checkpoints.config import EMBEDDING, LM_HEAD
from engine_worker.checkpoints.experts import Shapes, arrange_experts
from engine_worker.checkpoints.stored import StoredTensor


def in_layout(stored: Iterable[StoredTensor], shapes: Shapes) -> list[StoredTensor]:
    """`shapes` has the model's tensors. Reads no file. Raises WeightsError."""
    tensors = list(arrange_experts(stored, shapes))
    missing = shapes.keys() - {tensor.name for tensor in tensors}
    if LM_HEAD in shapes or missing != {EMBEDDING}:
        return tensors
    # Of two tied tensors, safetensors' own `save_model` keeps the head and drops the embedding.
    return [replace(each, name=EMBEDDING) if each.name == LM_HEAD else each for each in tensors]
