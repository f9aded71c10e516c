"""How much memory the host has for this process, which in a container is less than the machine's.

Linux refuses no allocation. It kills the process as the pages are written, and with it go weights
that only this worker may hold. So a large need is checked first.
"""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from tidegate.runtime.cores import cgroup_folders

_ROOT = Path("/")  # of /proc and /sys
_MIB = 1 << 20
# For requests, and for the pieces of tensors that are on their way.
_HEADROOM = 256 * _MIB
# A group's limit and its use, and the prefix in memory.stat that includes its children.
_CGROUP_FILES = (
    ("memory.max", "memory.current", ""),  # cgroups v2
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)


class HostLimit(NamedTuple):
    name: str
    total: int
    available: int  # free, or holding cached files that the kernel can drop

    def check(self, needed: int, purpose: str) -> None:
        """Raises MemoryError."""
        spare = max(0, self.available - _HEADROOM)
        if needed > spare:
            raise MemoryError(
                f"{purpose} needs {needed // _MIB:,} MiB of host memory, but {self.name} of "
                f"{self.total // _MIB:,} MiB has {spare // _MIB:,} to spare; give the worker more"
            )


def host_memory() -> int:
    """The bytes of the machine, or of the container if that has a limit."""
    return min(limit.total for limit in _limits())


def tightest_limit() -> HostLimit:
    return min(_limits(), key=lambda limit: limit.available)


def _limits() -> Iterator[HostLimit]:
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    available_kib = _read_counts(_ROOT / "proc/meminfo").get("MemAvailable:", total // 1024)
    yield HostLimit("the machine's memory", total, available_kib * 1024)

    for folder in cgroup_folders("memory", _ROOT):
        for limit_file, use_file, prefix in _CGROUP_FILES:
            try:
                limit = int((folder / limit_file).read_text())
                used = int((folder / use_file).read_text())
            except (OSError, ValueError):  # the other version, or "max" for no limit
                continue
            counts = _read_counts(folder / "memory.stat")
            cached = sum(counts.get(prefix + name, 0) for name in ("active_file", "inactive_file"))
            yield HostLimit("the container's limit", limit, limit - used + cached)


def _read_counts(path: Path) -> dict[str, int]:
    """From a file whose lines begin with a name and a number."""
    try:
        lines = [line.split() for line in path.read_text().splitlines()]
        return {name: int(count) for name, count, *_ in lines}
    except (OSError, ValueError):
        return {}
