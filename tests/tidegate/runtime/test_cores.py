"""Threads follow the affinity mask and the CPU quota."""

import os

import pytest

from gateway.cli.models import Model, ServeSettings
from gateway.cli.shares import shares_of_one
from gateway.settings import GatewaySettings
from tidegate.runtime.cores import usable_cores
from tidegate.runtime.worker_settings import WorkerSettings


@pytest.fixture(autouse=True)
def sixteen_of_many_cores(monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 128)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(16)))


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        ("0::/", {"cpu.max": "max 100000"}, 16),
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/", {"cpu.max": "6400000 100000"}, 16),
        ("0::/a/b", {"a/cpu.max": "400000 100000", "a/b/cpu.max": "max 100000"}, 4),
        ("2:cpu,cpuacct:/a", {"cpu/cpu.cfs_quota_us": "50", "cpu/cpu.cfs_period_us": "100"}, 1),
        ("2:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, 16),
    ],
)
def test_the_tightest_limit_holds(tmp_path, groups, files, cores):
    contents = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    contents["proc/self/cgroup"] = groups
    for name, text in contents.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert usable_cores(tmp_path) == cores


def test_workers_share_the_quota(tmp_path, monkeypatch):
    (tmp_path / "cpu.max").write_text("600000 100000\n")
    monkeypatch.setattr("tidegate.runtime.cores.cgroup_folders", lambda *_: [tmp_path])
    model = Model("a", ServeSettings(workers=2), GatewaySettings(), WorkerSettings(device="cpu"))
    assert [each.environment()["TIDEGATE_THREADS"] for each in shares_of_one(model)] == ["3", "3"]
