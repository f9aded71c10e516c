"""Saving the live weights as a checkpoint that transformers loads. It blocks."""

import contextlib
import json
import shutil
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from engine_worker.checkpoints.files import PROCESSOR_FILES, stored_tensors
from engine_worker.checkpoints.json_files import parse_json
from engine_worker.checkpoints.naming import is_never_used
from engine_worker.checkpoints.pipeline_text import has_vocabulary
from engine_worker.checkpoints.spec import CheckpointSpec
from engine_worker.checkpoints.tensor import RawTensor, WeightsError
from engine_worker.checkpoints.tokenizer import TEXT_FILES, VOCABULARY_FILES
from engine_worker.checkpoints.writing import flush_to_disk, write_tensors
from engine_worker.updates.checker import Fingerprints, fingerprints_of, tensor_hash

_COPIED_FILES = {*TEXT_FILES, *VOCABULARY_FILES, PROCESSOR_FILES}
_IN_PROGRESS = "save-in-progress"


def save_checkpoint(
    folder: Path, live: Iterable[RawTensor], spec: CheckpointSpec, boot_folder: Path
) -> Fingerprints:
    """Returns the fingerprints that reading `folder` will give. Raises WeightsError or OSError.

    An update replaces tensors only, so all else comes from the checkpoint that the worker began on.
    """
    hashes: dict[str, bytes] = {}
    dtypes: set[str] = set()
    in_subfolders: dict[str, list[RawTensor]] = {path: [] for path in spec.module_folders.values()}

    def every_tensor(usual_dtype: object) -> Iterator[RawTensor]:
        for held in live:
            tensor = _as_type_if_exact(held, usual_dtype)
            hashes[tensor.name] = tensor_hash(tensor, xxhash.xxh3_128_digest(tensor.data.data))
            module, _, name = tensor.name.partition(".")
            if module in spec.module_folders:
                in_subfolders[spec.module_folders[module]].append(replace(tensor, name=name))
            else:
                dtypes.add(tensor.dtype)
                yield tensor
        yield from _tensors_not_held(boot_folder, spec)

    with _writing_to(folder):
        _copy_text_files(boot_folder, folder)
        spec.check_text(folder)
        config = parse_json((boot_folder / "config.json").read_bytes())
        write_tensors(folder, every_tensor(config.get("dtype") or config.get("torch_dtype")))
        for path, tensors in in_subfolders.items():
            write_tensors(folder / path, tensors)
        # transformers loads in the config's type, and float32 holds each of the others exactly.
        dtype = dtypes.pop() if len(dtypes) == 1 else "float32"
        _write_config(config, folder, dtype, has_own_head=spec.naming.head in spec.shapes)
        spec.check_config(folder)
    flush_to_disk(folder)
    return fingerprints_of(hashes, spec)


@contextlib.contextmanager
def _writing_to(folder: Path) -> Iterator[None]:
    """The folder must be new or empty. If the block fails, it is left empty."""
    folder.mkdir(parents=True, exist_ok=True)
    if any(folder.iterdir()):
        raise WeightsError(f"{folder} is not empty; save to a new folder")
    marker = folder / _IN_PROGRESS
    marker.touch(exist_ok=False)  # of two saves at once, one fails here
    try:
        yield
    except BaseException:
        for path in folder.iterdir():
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()
        raise
    marker.unlink()


def _copy_text_files(boot_folder: Path, folder: Path) -> None:
    if not has_vocabulary(boot_folder):
        raise WeightsError(f"the tokenizer is copied from {boot_folder}, which no longer has it")
    for pattern in _COPIED_FILES:
        for path in boot_folder.glob(pattern):
            copy = folder / path.relative_to(boot_folder)
            copy.parent.mkdir(exist_ok=True)
            shutil.copyfile(path, copy)


def _tensors_not_held(boot_folder: Path, spec: CheckpointSpec) -> Iterator[RawTensor]:
    """Such as those for sound, which transformers needs all the same."""
    for stored in stored_tensors(boot_folder):
        name = spec.naming.rename(stored.name)
        is_needed = spec.naming.is_unused(name) and not is_never_used(name)
        if name not in spec.shapes and is_needed and stored.is_float:
            tensor = stored.incoming()
            data = np.concatenate([np.empty(0, np.uint8), *tensor.pieces])
            yield RawTensor(tensor.name, tensor.dtype, tensor.shape, data)


def _as_type_if_exact(tensor: RawTensor, dtype: object) -> RawTensor:
    """An engine may hold a 16-bit model in other types, as the CPU's does."""
    if dtype not in ("bfloat16", "float16") or tensor.dtype not in ("float32", "float16"):
        return tensor
    values = tensor.data.view(tensor.dtype).astype(np.float32, copy=False)
    if dtype == "bfloat16":  # which is the high half of a float32
        low, narrow = values.view(np.uint16).reshape(-1, 2).T
        is_exact = not low.any()
    else:
        with np.errstate(over="ignore"):
            narrow = values.astype(np.float16)
        is_exact = np.array_equal(narrow, values)
    if not is_exact:
        return tensor
    data = np.ascontiguousarray(narrow).view(np.uint8)
    return RawTensor(tensor.name, str(dtype), tensor.shape, data)


def _write_config(config: dict[str, Any], folder: Path, dtype: str, *, has_own_head: bool) -> None:
    for section in (config, config.get("text_config") or {}, config.get("vision_config") or {}):
        section.pop("torch_dtype", None)
        section["dtype"] = dtype
    if has_own_head and config.get("tie_word_embeddings"):
        config["tie_word_embeddings"] = False
    (folder / "config.json").write_text(json.dumps(config, indent=2))  # orjson has no Infinity
