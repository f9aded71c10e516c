"""The splits on disk, beside a fleet's state file, for a Redis that keeps nothing itself."""

import fcntl
from pathlib import Path

from gateway.api.splits.table import SplitTable, parse_table
from readiness.state_file import replace_file


def beside(state_file: Path) -> Path:
    return state_file.with_suffix(".routes.json")


def read_table(path: Path) -> SplitTable:
    """Raises FormatError or OSError."""
    try:
        return parse_table(path.read_bytes(), str(path))
    except FileNotFoundError:
        return SplitTable()


def write_table(path: Path, table: SplitTable) -> None:
    """Returns once its changes, or later ones, are on the disk. Raises FormatError or OSError."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with path.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # each of a gateway's processes writes
        stored = read_table(path)
        merged = stored.merged(table)
        if merged is not stored:
            replace_file(path, merged.encoded)
