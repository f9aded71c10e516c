"""Noticing that a checkpoint was saved over while it was being read."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from engine_worker.checkpoints.access import explaining_denials
from engine_worker.checkpoints.config import ConfigError
from engine_worker.checkpoints.tensor import WeightsError
from engine_worker.checkpoints.tokenizer import TEXT_FILES

MODULE_TENSOR_FILES = ["*_Dense*/model.safetensors", "*_LayerNorm*/model.safetensors"]
# A trainer may write logs and optimiser state beside these at any time.
_MODEL_FILES = [
    "*.safetensors",
    "model.safetensors.index.json",
    *MODULE_TENSOR_FILES,
    "config.json",
    *TEXT_FILES,
]

Stamps = dict[Path, tuple[int, ...]]


@contextlib.contextmanager
def unchanged(folder: Path, files: list[str] = _MODEL_FILES) -> Iterator[None]:
    """Raises WeightsError if one of `files` is written, replaced, added or removed in the block.

    It does so too if the block lacks the permission to read one.
    """
    before = stamps_of(folder, files)
    try:
        with explaining_denials():
            yield
    except (WeightsError, ConfigError):
        # A file that is half written looks damaged, but the save is the cause to report.
        _check_stamps(folder, files, before)
        raise
    _check_stamps(folder, files, before)


def _check_stamps(folder: Path, files: list[str], before: Stamps) -> None:
    after = stamps_of(folder, files)
    for path in sorted(before | after):
        if before.get(path) != after.get(path):
            raise WeightsError(
                f"{path} changed while the checkpoint was being read; "
                "save each checkpoint to a folder of its own"
            )


def stamps_of(folder: Path, files: list[str] = _MODEL_FILES) -> Stamps:
    stamps: Stamps = {}
    for pattern in files:
        # Whoever reads a file that can't be reached reports it.
        with contextlib.suppress(OSError):
            for path in folder.glob(pattern):
                stamps[path] = _stamp(path)
    return stamps


def _stamp(path: Path) -> tuple[int, ...]:
    try:
        status = path.stat()
    except OSError:
        return ()
    # A copy can keep a file's size and restore its mtime, but it can't restore its ctime.
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
