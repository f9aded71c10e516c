"""Where a tensor's bytes lie in safetensors files, and reading them. Raises WeightsError."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import orjson
from pydantic import BaseModel, NonNegativeInt, TypeAdapter, ValidationError
from safetensors import SafetensorError, safe_open

from engine_worker.checkpoints.tensor import PIECE_BYTES, Bytes, IncomingTensor, WeightsError

DTYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
# A safetensors file holds the size of its JSON header, then the header, then the tensors' data.
SIZE_FIELD_BYTES = 8
_LFS_POINTER = b"version https://git-lfs"
_MOST_HEADER_BYTES = 16 << 20


class Extent(NamedTuple):
    path: Path
    begin: int
    end: int


@dataclass(frozen=True, slots=True)
class StoredTensor:
    name: str
    dtype: str  # as safetensors spells it, such as "BF16"
    shape: tuple[int, ...]
    extents: tuple[Extent, ...]  # one, unless the tensor is put together from several

    @property
    def is_float(self) -> bool:
        return self.dtype in DTYPES

    def incoming(self) -> IncomingTensor:
        if not self.is_float:
            expected = ", ".join(DTYPES)
            raise WeightsError(f"tensor {self.name} has type {self.dtype}; expected {expected}")
        return IncomingTensor(self.name, DTYPES[self.dtype], self.shape, self.pieces())

    def pieces(self) -> Iterator[Bytes]:
        for extent in self.extents:
            try:
                yield from self._read(extent)
            except OSError as error:
                raise WeightsError(f"can't read {extent.path}: {error}") from error

    def _read(self, extent: Extent) -> Iterator[Bytes]:
        with extent.path.open("rb") as file:
            file.seek(extent.begin)
            for position in range(extent.begin, extent.end, PIECE_BYTES):
                piece = np.empty(min(PIECE_BYTES, extent.end - position), np.uint8)
                if file.readinto(piece.data) != len(piece):
                    raise WeightsError(f"{extent.path} ends inside tensor {self.name}")
                yield piece


def tensors_in(path: Path) -> list[StoredTensor]:
    """In the order of their data. Only the header is read."""
    # The safetensors library can't give bfloat16 without torch. It also maps the file, so a trainer
    # that rewrote the file during a read would kill the worker with SIGBUS. So `safe_open` only
    # checks the header against the file, and the data comes from ordinary reads.
    try:
        with path.open("rb") as file, safe_open(path, framework="numpy"):
            header_size = int.from_bytes(file.read(SIZE_FIELD_BYTES), "little")
            header = orjson.loads(file.read(header_size))
        header.pop("__metadata__", None)
        start = SIZE_FIELD_BYTES + header_size
        tensors = []
        for name, entry in header.items():
            begin, end = entry["data_offsets"]
            extent = Extent(path, start + begin, start + end)
            tensors.append(StoredTensor(name, entry["dtype"], tuple(entry["shape"]), (extent,)))
    except (OSError, SafetensorError, ValueError, KeyError) as error:
        raise WeightsError(f"{path} is not a readable safetensors file: {error}") from error
    return sorted(tensors, key=lambda tensor: tensor.extents)


class TensorInMemory(NamedTuple):
    name: str
    dtype: str
    shape: list[int]
    data: memoryview


class _Entry(BaseModel):
    dtype: str
    shape: list[NonNegativeInt]
    data_offsets: tuple[NonNegativeInt, NonNegativeInt]


_ENTRIES = TypeAdapter(dict[str, _Entry])


def tensors_in_memory(file_name: str, contents: bytes | memoryview) -> list[TensorInMemory]:
    """Views of a file's `contents`, of which the safetensors library would make copies."""
    unreadable = f"{file_name} is not a readable safetensors file"
    view = memoryview(contents)
    if view[: len(_LFS_POINTER)] == _LFS_POINTER:
        raise WeightsError(f"{file_name} is only a Git LFS pointer; run `git lfs pull`")
    start = SIZE_FIELD_BYTES + int.from_bytes(view[:SIZE_FIELD_BYTES], "little")
    if start > min(len(view), _MOST_HEADER_BYTES):
        raise WeightsError(f"{unreadable}: its header is cut short or too large")
    try:
        header = orjson.loads(view[SIZE_FIELD_BYTES:start])
        header.pop("__metadata__", None)
        entries = _ENTRIES.validate_python(header)
    except (orjson.JSONDecodeError, ValidationError, AttributeError, TypeError) as error:
        raise WeightsError(f"{unreadable}: its header is damaged") from error

    tensors = []
    data = view[start:]
    position = 0
    for name, entry in sorted(entries.items(), key=lambda item: item[1].data_offsets):
        begin, end = entry.data_offsets
        if not position == begin <= end:
            raise WeightsError(f"{unreadable}: its tensors overlap or leave gaps")
        tensors.append(TensorInMemory(name, entry.dtype, entry.shape, data[begin:end]))
        position = end
    if position != len(data):
        raise WeightsError(f"{unreadable}: it has {len(data)} bytes of data, not {position}")
    return tensors
