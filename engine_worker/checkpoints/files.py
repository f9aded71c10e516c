"""Finding and reading safetensors checkpoints. Nothing here can unpickle."""

import re
from collections.abc import Iterator
from io import BufferedReader
from pathlib import Path
from typing import IO, Any

import numpy as np
import orjson
from safetensors import SafetensorError, safe_open

from engine_worker.checkpoints.access import explaining_denials
from engine_worker.checkpoints.identity import unchanged
from engine_worker.checkpoints.json_files import parse_json
from engine_worker.checkpoints.spec import CheckpointSpec
from engine_worker.checkpoints.tensor import RawTensor, WeightsError, byte_count
from engine_worker.checkpoints.tokenizer import TEXT_FILES

CONFIG_FILES = ["config.json"]
TENSOR_FILES = ["model*.safetensors", "model.safetensors.index.json"]
DTYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
# A safetensors file holds the size of its JSON header, then the header, then the tensors' data.
_SIZE_FIELD_BYTES = 8


def locate(source: str, files: list[str], revision: str | None = None) -> Path:
    """The folder that `source` names. For a hub id, `files` are downloaded first."""
    try:
        folder = Path(source).expanduser()
        with explaining_denials():
            if folder.is_dir():
                return folder
    except (OSError, RuntimeError) as error:
        raise WeightsError(f"can't open {source!r}: {error}") from error
    if not _HUB_ID.fullmatch(source) or folder.exists():
        raise WeightsError(f"{source!r} is not a folder")
    # The hub's client is slow to import, and a folder doesn't need it.
    from engine_worker.checkpoints.hub import download

    return download(source, files, revision)


def read_update(
    source: str, spec: CheckpointSpec, root: Path | None, *, committed: bool
) -> Iterator[RawTensor]:
    """The tensors of a checkpoint that is to replace those of the model.

    One that the fleet has `committed` already is needed whatever it says of text.
    """
    if root:
        folder = _confined(root / source, root)
        if not folder.is_dir():
            raise WeightsError(f"{source!r} is not a folder under --weights-root")
    else:
        folder = locate(source, CONFIG_FILES + TEXT_FILES + TENSOR_FILES)
    try:
        with unchanged(folder):
            if (folder / "config.json").exists():
                _confined(folder / "config.json", root)
                spec.check_config(folder)
            if not committed and _may_read_text(folder, root):
                spec.check_text(folder)
            yield from read_tensors(folder, root)
    except OSError as error:
        raise WeightsError(f"can't read {folder}: {error}") from error


def read_tensors(folder: Path, root: Path | None = None) -> Iterator[RawTensor]:
    for path in tensor_files(folder, root):
        try:
            yield from _read_file(_confined(path, root))
        except (OSError, SafetensorError, ValueError, KeyError) as error:
            raise WeightsError(f"{path} is not a readable safetensors file: {error}") from error


def tensor_files(folder: Path, root: Path | None = None) -> list[Path]:
    single_file = folder / "model.safetensors"
    index = folder / "model.safetensors.index.json"
    if single_file.exists():
        _check_no_shards_beside(single_file, index, root)
        return [single_file]

    if index.exists():
        return _read_shard_index(index, root)

    files = sorted(path for path in folder.iterdir() if path.suffix == ".safetensors")
    if not files:
        raise WeightsError(
            f"{folder} has no .safetensors file; pickled checkpoints are never loaded"
        )
    return files


def read_header(file: IO[bytes]) -> tuple[int, dict[str, Any]]:
    """Where a file's data begins, and its tensors' entries in the order of their data."""
    header_size = int.from_bytes(file.read(_SIZE_FIELD_BYTES), "little")
    header = orjson.loads(file.read(header_size))
    header.pop("__metadata__", None)
    entries = sorted(header.items(), key=lambda item: item[1]["data_offsets"])
    return _SIZE_FIELD_BYTES + header_size, dict(entries)


def read_entry(file: BufferedReader, start: int, name: str, entry: dict[str, Any]) -> RawTensor:
    """One tensor. `start` and `entry` come from `read_header`."""
    if entry["dtype"] not in DTYPES:
        raise WeightsError(f"tensor {name} has type {entry['dtype']}; expected {', '.join(DTYPES)}")
    dtype = DTYPES[entry["dtype"]]
    shape = tuple(entry["shape"])
    data = np.empty(byte_count(dtype, shape), np.uint8)
    file.seek(start + entry["data_offsets"][0])
    if file.readinto(data.data) != len(data):
        raise WeightsError(f"{file.name} ends inside tensor {name}")
    return RawTensor(name, dtype, shape, data)


def _check_no_shards_beside(single_file: Path, index: Path, root: Path | None) -> None:
    """Shards that are saved over a single file leave it behind, and nothing says which is newer.

    A single file that is saved over shards leaves only their index, which is harmless.
    """
    shards = sorted(single_file.parent.glob("model-*-of-*.safetensors"))
    if index.exists():
        shards += _read_shard_index(index, root)
    for shard in shards:
        if shard != single_file and shard.exists():
            listed = f" with {index.name}" if index.exists() else ""
            raise WeightsError(
                f"{single_file.parent} holds two checkpoints: {single_file.name}, and shards "
                f"such as {shard.name}{listed}; remove the older one"
            )


def _read_shard_index(index: Path, root: Path | None) -> list[Path]:
    try:
        contents = parse_json(_confined(index, root).read_bytes())
        shard_names = set(contents["weight_map"].values())
        return [index.parent / name for name in sorted(shard_names)]
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise WeightsError(f"{index} is not a readable index of shards: {error!r}") from error


def _read_file(path: Path) -> Iterator[RawTensor]:
    # The safetensors library can't give bfloat16 without torch. It also maps the file, so a trainer
    # that rewrote the file during a read would kill the worker with SIGBUS. So `safe_open` only
    # checks the header against the file, and the data comes from ordinary reads.
    with path.open("rb") as file, safe_open(path, framework="numpy"):
        start, header = read_header(file)
        for name, entry in header.items():
            yield read_entry(file, start, name, entry)


def _may_read_text(folder: Path, root: Path | None) -> bool:
    """Trainers often link to the base model's tokenizer, which may lie outside `root`."""
    return all(_is_within(path, root) for pattern in TEXT_FILES for path in folder.glob(pattern))


def _is_within(path: Path, root: Path | None) -> bool:
    return root is None or path.resolve().is_relative_to(root.resolve())


def _confined(path: Path, root: Path | None) -> Path:
    """Return `path`, unless it leads out of `root` once its links are followed."""
    if not _is_within(path, root):
        raise WeightsError(f"{path} is outside --weights-root")
    return path
