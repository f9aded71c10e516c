"""Staging takes host memory only when it is needed, and only if the host has it."""

import os

import pytest
import torch

from engine_worker.engines.fallbacks import Fallbacks
from engine_worker.torch_engine import host_memory
from engine_worker.torch_engine.parameters import arena
from tests.support.contained_worker import limit_container, write_files

MIB = 1 << 20
CPU = torch.device("cpu")
FULL_DEVICE = arena.SpareMemory(total=0, least_pool=1, largest_pool=1, bytes_per_token=1)

MACHINE = {"proc/meminfo": f"MemFree: 1 kB\nMemAvailable: {900 * 1024} kB\nHugePages_Total: 0\n"}
V2_UNDER_A_POD = {
    "proc/self/cgroup": "0::/pod/worker\n",
    "sys/fs/cgroup/pod/worker/memory.max": "max\n",
    "sys/fs/cgroup/pod/worker/memory.current": 600 * MIB,
    "sys/fs/cgroup/pod/memory.max": 1000 * MIB,
    "sys/fs/cgroup/pod/memory.current": 700 * MIB,
    # `file` includes shared memory, which the kernel can't drop.
    "sys/fs/cgroup/pod/memory.stat": (
        f"file {500 * MIB}\nactive_file {100 * MIB}\ninactive_file {50 * MIB}\n"
    ),
}
V1_IN_DOCKER = {
    "proc/self/cgroup": "4:memory:/docker/abc\n1:cpu,cpuacct:/docker/abc\n",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": 1000 * MIB,
    "sys/fs/cgroup/memory/memory.usage_in_bytes": 700 * MIB,
    "sys/fs/cgroup/memory/memory.stat": f"inactive_file 0\ntotal_inactive_file {200 * MIB}\n",
}
V1_WITHOUT_A_LIMIT = V1_IN_DOCKER | {"sys/fs/cgroup/memory/memory.limit_in_bytes": 2**63 - 4096}


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setattr(host_memory, "_ROOT", tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    ("files", "name", "available"),
    [
        ({}, "the machine's memory", 900),
        (V2_UNDER_A_POD, "the container's limit", 450),
        (V1_IN_DOCKER, "the container's limit", 500),
        (V1_WITHOUT_A_LIMIT, "the machine's memory", 900),
    ],
)
def test_the_tightest_limit_counts_cached_files_as_available(root, files, name, available):
    write_files(root, MACHINE | files)
    limit = host_memory.tightest_limit()
    assert (limit.name, limit.available) == (name, available * MIB)
    assert host_memory.host_memory() == limit.total


def memory_files():
    links = [os.path.realpath(f"/proc/self/fd/{name}") for name in os.listdir("/proc/self/fd")]
    return sum("memfd:tidegate" in link for link in links)


def test_an_8b_model_starts_in_8_gib_and_its_update_is_refused(root, caplog):
    limit_container(root, limit=8192 * MIB, used=3000 * MIB)
    cause = "needs 15,360 MiB of host memory, but the container's limit of 8,192 MiB has 4,936 to"
    before = memory_files()
    reserved = arena.reserve_arena(15 << 30, CPU, "auto", FULL_DEVICE, Fallbacks())
    assert cause in caplog.text
    with pytest.raises(MemoryError, match=cause):
        reserved.memory()
    assert memory_files() <= before


def test_host_memory_is_checked_once_between_two_sleeps(root):
    limit_container(root, limit=1024 * MIB, used=0)
    reserved = arena.reserve_arena(MIB, CPU, "host", FULL_DEVICE, Fallbacks())
    taken = reserved.memory()
    limit_container(root, limit=1024 * MIB, used=1024 * MIB)
    assert reserved.memory() is taken

    reserved.release()
    with pytest.raises(RuntimeError, match="a sleep has taken the staging buffers"):
        reserved.memory()
    with pytest.raises(MemoryError):
        reserved.renewed().memory()
