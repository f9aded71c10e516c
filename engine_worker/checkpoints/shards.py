"""Noticing that a save over a folder's shards stands half done.

No file changes while such a folder is read, and each shard is sound. Only an earlier look at the
same folder shows that some shards are of the new checkpoint, and the others of the old one.
"""

import itertools
import os
from collections import OrderedDict
from collections.abc import Iterable
from pathlib import Path

import xxhash

from engine_worker.checkpoints.files import is_hub_snapshot, tensor_files
from engine_worker.checkpoints.tensor import WeightsError

# One for each shard: a hash of its folder, a dash, and a hash of its name, size and time.
ShardStamps = tuple[str, ...]

_MOST_FOLDERS = 1000
_MOST_NAMES = 8


def stamp_shards(folder: Path) -> ShardStamps:
    """Empty for a folder that can't be half saved. Raises WeightsError."""
    return tuple(_stamps_by_name(folder).values())


class KnownFolders:
    """How the folders that this worker has read were then."""

    def __init__(self) -> None:
        self._stamps: OrderedDict[str, ShardStamps] = OrderedDict()

    def remember(self, stamps: ShardStamps) -> None:
        """Not for a checkpoint that some worker refused: it may have been half saved."""
        for folder, of_folder in itertools.groupby(stamps, _folder_of):
            self._stamps[folder] = tuple(dict.fromkeys(of_folder))  # a retried part is there twice
            self._stamps.move_to_end(folder)
        while len(self._stamps) > _MOST_FOLDERS:
            self._stamps.popitem(last=False)

    def check(self, folder: Path, of_the_fleet: Iterable[ShardStamps]) -> ShardStamps:
        """The folder's stamps. Raises WeightsError if only some of its shards were saved again."""
        by_name = _stamps_by_name(folder)
        now = tuple(by_name.values())
        if not now:
            return ()
        earlier = list(of_the_fleet)
        own = self._stamps.get(_folder_of(now[0]), ())
        # This worker may have started in the middle of a save.
        if not any(is_mix(own, stamps) for stamps in earlier):
            earlier.append(own)
        if any(set(now).issubset(stamps) for stamps in earlier):
            return now
        for stamps in earlier:
            if is_mix(now, stamps):
                raise _half_saved(folder, by_name, stamps)
        return now


def is_mix(now: ShardStamps, before: ShardStamps) -> bool:
    return 0 < len(set(now).intersection(before)) < len(now)


def _stamps_by_name(folder: Path) -> dict[str, str]:
    paths = tensor_files(folder)
    # A commit never changes, but some of its files may be evicted and downloaded again.
    if len(paths) < 2 or is_hub_snapshot(folder):
        return {}
    folder_hash = _hash(str(folder.resolve()))
    stamps = {}
    for path in paths:
        try:
            status = path.stat()
        except OSError as error:
            raise WeightsError(f"can't read {path}: {error}") from error
        # Inodes differ between a network folder's mounts, and chmod or a new link sets the ctime.
        version = _hash(f"{path.name} {status.st_size} {status.st_mtime_ns}")
        stamps[os.path.relpath(path, folder)] = f"{folder_hash}-{version}"
    return stamps


def _hash(text: str) -> str:
    return xxhash.xxh3_64_hexdigest(os.fsencode(text))[:10]


def _folder_of(stamp: str) -> str:
    return stamp.partition("-")[0]


def _half_saved(folder: Path, by_name: dict[str, str], before: ShardStamps) -> WeightsError:
    rewritten = [name for name, stamp in by_name.items() if stamp not in before]
    untouched = [name for name, stamp in by_name.items() if stamp in before]
    return WeightsError(
        f"{folder} is half saved; repeat this once the save has ended, or `touch` every shard if "
        f"the mix is meant. Rewritten since the fleet read it: {_listed(rewritten)}. "
        f"Not rewritten: {_listed(untouched)}"
    )


def _listed(names: list[str]) -> str:
    rest = names[_MOST_NAMES:]
    return ", ".join(names[:_MOST_NAMES]) + (f" and {len(rest)} more" if rest else "")
