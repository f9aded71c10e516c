"""Whether a checkpoint's output head is its embedding. As in transformers, the tensors decide."""

import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path

from safetensors import SafetensorError, safe_open

from engine_worker.checkpoints.config import EMBEDDING, LM_HEAD
from engine_worker.checkpoints.files import read_header, tensor_files
from engine_worker.checkpoints.stored import StoredTensor, tensors_in
from engine_worker.checkpoints.tensor import WeightsError

log = logging.getLogger("tidegate.worker")

_CHUNK_BYTES = 1 << 24


def has_distinct_head(folder: Path) -> bool:
    """For a config that says "tied": whether a head is stored that differs from the embedding.

    Raises WeightsError.
    """
    stored: dict[str, StoredTensor] = {}
    for path in tensor_files(folder):
        with _naming(path), path.open("rb") as file, safe_open(path, framework="numpy"):
            stored |= {tensor.name: tensor for tensor in tensors_in(path, *read_header(file))}
    if LM_HEAD not in stored or EMBEDDING not in stored:
        return False
    head = _contents(stored[LM_HEAD])
    embedding = _contents(stored[EMBEDDING])
    if all(ours == theirs for ours, theirs in zip(head, embedding, strict=True)):
        return False
    log.warning(f"ignoring tie_word_embeddings, since {LM_HEAD} differs from {EMBEDDING}")
    return True


def _contents(tensor: StoredTensor) -> Iterator[object]:
    """A tensor's type and shape, and then its bytes, a chunk at a time."""
    yield tensor.dtype, tensor.shape
    ((path, begin, end),) = tensor.extents
    with _naming(path), path.open("rb") as file:
        file.seek(begin)
        for offset in range(begin, end, _CHUNK_BYTES):
            yield file.read(min(_CHUNK_BYTES, end - offset))


@contextlib.contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError, ValueError, KeyError) as error:
        raise WeightsError(f"{path} is not a readable safetensors file: {error}") from error
