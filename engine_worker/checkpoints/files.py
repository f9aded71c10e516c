"""Finding and reading safetensors checkpoints. Nothing here can unpickle."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
import orjson
from safetensors import SafetensorError, safe_open

from engine_worker.checkpoints.identity import unchanged
from engine_worker.checkpoints.spec import CheckpointSpec
from engine_worker.checkpoints.tensor import (
    PIECE_BYTES,
    Bytes,
    IncomingTensor,
    WeightsError,
)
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
        if folder.is_dir():
            return folder
    except (OSError, RuntimeError) as error:
        raise WeightsError(f"can't open {source!r}: {error}") from error
    if not _HUB_ID.fullmatch(source) or folder.exists():
        raise WeightsError(f"{source!r} is not a folder")
    # The hub's client is slow to import, and a folder doesn't need it.
    from engine_worker.checkpoints.hub import download

    try:
        return download(source, files, revision)
    except Exception as error:  # the hub client's errors share no base class
        first_line = str(error).strip().partition("\n")[0]
        raise WeightsError(
            f"{source!r} is neither a folder nor a model that the hub gives: {first_line[:200]}"
        ) from error


@contextlib.contextmanager
def open_checkpoint(
    source: str, spec: CheckpointSpec, root: Path | None, *, committed: bool
) -> Iterator[list[IncomingTensor]]:
    """The tensors of a checkpoint that is to replace those of the model. Read them in the block.

    One that the fleet has `committed` already is needed whatever it says of text.
    """
    if root:
        folder = _confined(root / source, root)
        if not folder.is_dir():
            raise WeightsError(f"{source!r} is not a folder under --weights-root")
    else:
        folder = locate(source, CONFIG_FILES + TEXT_FILES + TENSOR_FILES)
    with unchanged(folder):
        try:
            if (folder / "config.json").exists():
                _confined(folder / "config.json", root)
                spec.check_config(folder)
            if not committed and _may_read_text(folder, root):
                spec.check_text(folder)
            tensors = list_tensors(folder, root)
        except OSError as error:
            raise WeightsError(f"can't read {folder}: {error}") from error
        yield tensors


def list_tensors(folder: Path, root: Path | None = None) -> list[IncomingTensor]:
    """Only the headers are read so far. The tensors may be read in any order, on any threads."""
    tensors = []
    for path in tensor_files(folder, root):
        try:
            tensors += _list_file(_confined(path, root))
        except (OSError, SafetensorError, ValueError, KeyError) as error:
            raise WeightsError(f"{path} is not a readable safetensors file: {error}") from error
    return tensors


def tensor_files(folder: Path, root: Path | None = None) -> list[Path]:
    single_file = folder / "model.safetensors"
    index = folder / "model.safetensors.index.json"
    if single_file.exists():
        _check_no_shards_beside(single_file, index, root)
        return [single_file]

    if index.exists():
        return _read_shard_index(index, root)

    files = sorted(folder.glob("*.safetensors"))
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


def stored_tensor(path: Path, start: int, name: str, entry: dict[str, Any]) -> IncomingTensor:
    """`start` and `entry` come from `read_header`."""
    if entry["dtype"] not in DTYPES:
        raise WeightsError(f"tensor {name} has type {entry['dtype']}; expected {', '.join(DTYPES)}")
    begin, end = entry["data_offsets"]
    pieces = _read_pieces(path, name, start + begin, start + end)
    return IncomingTensor(name, DTYPES[entry["dtype"]], tuple(entry["shape"]), pieces)


def _read_pieces(path: Path, name: str, begin: int, end: int) -> Iterator[Bytes]:
    try:
        with path.open("rb") as file:
            file.seek(begin)
            for position in range(begin, end, PIECE_BYTES):
                piece = np.empty(min(PIECE_BYTES, end - position), np.uint8)
                if file.readinto(piece.data) != len(piece):
                    raise WeightsError(f"{path} ends inside tensor {name}")
                yield piece
    except OSError as error:
        raise WeightsError(f"can't read tensor {name} from {path}: {error}") from error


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
        contents = orjson.loads(_confined(index, root).read_bytes())
        shard_names = set(contents["weight_map"].values())
        return [index.parent / name for name in sorted(shard_names)]
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise WeightsError(f"{index} is not a readable index of shards: {error!r}") from error


def _list_file(path: Path) -> list[IncomingTensor]:
    # The safetensors library can't give bfloat16 without torch. It also maps the file, so a trainer
    # that rewrote the file during a read would kill the worker with SIGBUS. So `safe_open` only
    # checks the header against the file, and the data comes from ordinary reads.
    with path.open("rb") as file, safe_open(path, framework="numpy"):
        start, header = read_header(file)
    return [stored_tensor(path, start, name, entry) for name, entry in header.items()]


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
