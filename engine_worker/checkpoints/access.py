"""Explaining why a checkpoint that another user saved can't be read."""

import contextlib
import os
import stat
from collections.abc import Iterator
from pathlib import Path

from engine_worker.checkpoints.tensor import WeightsError


@contextlib.contextmanager
def explaining_denials() -> Iterator[None]:
    """Turns an error that a file's permissions caused into a WeightsError that names them."""
    try:
        yield
    except Exception as error:
        denied = _denied_path(error)
        if denied is None:
            raise
        raise WeightsError(_explain(denied)) from None


def _denied_path(error: BaseException | None) -> Path | None:
    while error:
        if isinstance(error, PermissionError) and error.filename:
            return Path(error.filename)
        error = error.__cause__
    return None


def _explain(denied: Path) -> str:
    obstacle = _obstacle(denied)
    status = obstacle.stat()
    return (
        f"can't read {denied}: permission denied; {obstacle} has owner {status.st_uid}, "
        f"group {status.st_gid} and mode {stat.S_IMODE(status.st_mode):04o}, and the worker runs "
        f"as user {os.geteuid()}, group {os.getegid()}; "
        "run `chmod -R a+rX` on the checkpoint, and `chmod a+x` on the folders above it"
    )


def _obstacle(denied: Path) -> Path:
    """The first folder on the way to `denied` that can't be entered, or else `denied` itself."""
    target = denied.resolve()
    for folder in [*reversed(denied.absolute().parents), *reversed(target.parents)]:
        if not os.access(folder, os.X_OK, effective_ids=True):
            return folder
    return target
