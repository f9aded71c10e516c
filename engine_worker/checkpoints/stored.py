"""Where a tensor's bytes lie in a checkpoint's files."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple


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


def tensors_in(path: Path, start: int, header: dict[str, Any]) -> list[StoredTensor]:
    """`start` and `header` come from `read_header`."""
    tensors = []
    for name, entry in header.items():
        begin, end = entry["data_offsets"]
        extent = Extent(path, start + begin, start + end)
        tensors.append(StoredTensor(name, entry["dtype"], tuple(entry["shape"]), (extent,)))
    return tensors
