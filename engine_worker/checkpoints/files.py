"""Finding and reading safetensors checkpoints. Nothing here can unpickle."""

import re
from collections.abc import Iterator
from io import BufferedReader
from pathlib import Path
from typing import IO, Any

import numpy as np
import orjson
from safetensors import SafetensorError, safe_open

from engine_worker.checkpoints.spec import CheckpointSpec
from engine_worker.checkpoints.tensor import RawTensor, WeightsError, byte_count

CONFIG_FILES = ["config.json"]
TENSOR_FILES = ["model*.safetensors", "model.safetensors.index.json"]
DTYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def locate(source: str, files: list[str], revision: str | None = None) -> Path:
    """The folder that `source` names. For a hub id, `files` are downloaded first."""
    try:
        if (folder := Path(source).expanduser()).is_dir():
            return folder
    except (OSError, RuntimeError) as error:
        raise WeightsError(f"can't open {source!r}: {error}") from error
    if not _HUB_ID.fullmatch(source) or folder.exists():
        raise WeightsError(f"{source!r} is not a folder")
    from huggingface_hub import snapshot_download  # slow to import, and a folder doesn't need it

    try:
        return Path(snapshot_download(source, revision=revision, allow_patterns=files))
    except Exception as error:  # the hub client's errors share no base class
        cause = str(error).strip().partition("\n")[0][:200]
        raise WeightsError(
            f"{source!r} is neither a folder nor a model that the hub gives: {cause}"
        ) from error


def read_update(source: str, spec: CheckpointSpec, root: Path | None) -> Iterator[RawTensor]:
    """The tensors of a checkpoint that is to replace those of the model."""
    if root:
        folder = _confined(root / source, root)
        if not folder.is_dir():
            raise WeightsError(f"{source!r} is not a folder under --weights-root")
    else:
        folder = locate(source, CONFIG_FILES + TENSOR_FILES)
    try:
        if (folder / "config.json").exists():
            _confined(folder / "config.json", root)
            spec.check_config(folder)
        yield from read_tensors(folder, root)
    except OSError as error:
        raise WeightsError(f"can't read {folder}: {error}") from error


def read_tensors(folder: Path, root: Path | None = None) -> Iterator[RawTensor]:
    for path in tensor_files(folder, root):
        try:
            yield from _read_file(_confined(path, root))
        except (OSError, SafetensorError, ValueError, KeyError) as error:
            raise WeightsError(f"{path} is not a readable safetensors file: {error}") from error


def _confined(path: Path, root: Path | None) -> Path:
    if root and not path.resolve().is_relative_to(root.resolve()):
        raise WeightsError(f"{path} is outside --weights-root")
    return path


def tensor_files(folder: Path, root: Path | None = None) -> list[Path]:
    # transformers prefers the single file too, and leaves an old index behind when it saves one.
    if (single := folder / "model.safetensors").exists():
        return [single]
    if (index := folder / "model.safetensors.index.json").exists():
        try:
            shards = orjson.loads(_confined(index, root).read_bytes())["weight_map"].values()
            return [folder / name for name in sorted(set(shards))]
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise WeightsError(f"{index} is not a readable index of shards: {error!r}") from error
    if files := sorted(folder.glob("*.safetensors")):
        return files
    raise WeightsError(f"{folder} has no .safetensors file; pickled checkpoints are never loaded")


def read_header(file: IO[bytes]) -> tuple[int, dict[str, Any]]:
    """Where a file's data begins, and its tensors' entries in the order of their data."""
    size = int.from_bytes(file.read(8), "little")
    header = orjson.loads(file.read(size))
    header.pop("__metadata__", None)
    return 8 + size, dict(sorted(header.items(), key=lambda item: item[1]["data_offsets"]))


def read_entry(file: BufferedReader, start: int, name: str, entry: dict[str, Any]) -> RawTensor:
    if entry["dtype"] not in DTYPES:
        raise WeightsError(f"tensor {name} has type {entry['dtype']}; expected {', '.join(DTYPES)}")
    dtype, shape = DTYPES[entry["dtype"]], tuple(entry["shape"])
    data = np.empty(byte_count(dtype, shape), np.uint8)
    file.seek(start + entry["data_offsets"][0])
    if file.readinto(data.data) != len(data):
        raise WeightsError(f"{file.name} ends inside tensor {name}")
    return RawTensor(name, dtype, shape, data)


def _read_file(path: Path) -> Iterator[RawTensor]:
    # The library checks the header against the file, but can't give bfloat16 without torch. And it
    # maps the file, so a trainer that rewrites it meanwhile would kill the worker with SIGBUS.
    with path.open("rb") as file, safe_open(path, framework="numpy"):
        start, header = read_header(file)
        for name, entry in header.items():
            yield read_entry(file, start, name, entry)
