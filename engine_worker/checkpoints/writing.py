"""Writing tensors as a safetensors checkpoint, laid out as transformers does."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import orjson

from engine_worker.checkpoints.stored import DTYPES, SIZE_FIELD_BYTES
from engine_worker.checkpoints.tensor import RawTensor, TensorInfo

# A file's header lists its tensors' types, so a whole shard is in memory before it is written.
SHARD_BYTES = 1 << 30
DTYPE_CODES = {name: code for code, name in DTYPES.items()}


def write_tensors(
    folder: Path, tensors: Iterable[RawTensor], shard_bytes: int = SHARD_BYTES
) -> None:
    """Into a folder that holds none yet."""
    names_in: dict[Path, list[str]] = {}
    total_size = 0
    for number, shard in enumerate(_shards(tensors, shard_bytes)):
        path = folder / f"{number}.part"
        _write_shard(path, shard)
        names_in[path] = [tensor.name for tensor in shard]
        total_size += sum(len(tensor.data) for tensor in shard)
        shard.clear()

    if len(names_in) == 1:
        path.rename(folder / "model.safetensors")
        return
    weight_map: dict[str, str] = {}
    for number, (path, names) in enumerate(names_in.items(), start=1):
        file_name = f"model-{number:05}-of-{len(names_in):05}.safetensors"
        path.rename(folder / file_name)
        weight_map |= dict.fromkeys(names, file_name)
    index = {"metadata": {"total_size": total_size}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_bytes(orjson.dumps(index))


def file_header(tensors: Iterable[TensorInfo]) -> bytes:
    """All that precedes these tensors' bytes in a safetensors file."""
    entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for tensor in tensors:
        begin, end = end, end + tensor.size
        entries[tensor.name] = {
            "dtype": DTYPE_CODES[tensor.dtype],
            "shape": tensor.shape,
            "data_offsets": [begin, end],
        }
    header = orjson.dumps(entries)
    header += b" " * (-len(header) % 8)
    return len(header).to_bytes(SIZE_FIELD_BYTES, "little") + header


def flush_to_disk(folder: Path) -> None:
    for path in [*folder.rglob("*"), folder, folder.parent]:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _shards(tensors: Iterable[RawTensor], shard_bytes: int) -> Iterator[list[RawTensor]]:
    shard: list[RawTensor] = []
    size = 0
    for tensor in tensors:
        if shard and size + len(tensor.data) > shard_bytes:
            yield shard
            shard, size = [], 0
        shard.append(tensor)
        size += len(tensor.data)
    yield shard


def _write_shard(path: Path, tensors: list[RawTensor]) -> None:
    """The safetensors library can't write bfloat16 without torch."""
    # With the widest type first, every tensor's bytes are aligned.
    ordered = sorted(tensors, key=lambda tensor: tensor.dtype != "float32")
    with path.open("wb") as file:
        file.write(file_header(ordered))
        for tensor in ordered:
            file.write(tensor.data.data)
