"""What can be checked of an NCCL group with no GPU. tests/gpu kills a real receiver."""

import os
import threading
from types import SimpleNamespace

import httpx
import pytest
import torch

from tidegate import FleetError
from tidegate.runtime.threads import start_thread
from tidegate.trainer import bucket_sender
from tidegate.transfer import group
from tidegate.transfer.buckets import Route

NO_WATCHDOG = "TORCH_NCCL_BLOCKING_WAIT"


class BrokenNccl:
    """Has lost a rank: its broadcasts raise, and its abort hangs."""

    Options = SimpleNamespace
    abort_may_end = threading.Event()

    def __init__(self, store, rank, size, options):
        self.has_watchdog = os.environ.get(NO_WATCHDOG) != "1"

    def broadcast(self, tensors, options):
        raise torch.distributed.DistBackendError("remote process exited")

    def abort(self):
        self.abort_may_end.wait()


@pytest.fixture(autouse=True)
def broken_nccl(monkeypatch):
    monkeypatch.setattr(group.dist, "ProcessGroupNCCL", BrokenNccl, raising=False)
    monkeypatch.setattr(BrokenNccl, "abort_may_end", threading.Event())
    yield
    BrokenNccl.abort_may_end.set()


@pytest.mark.parametrize("setting", [None, "0"])
def test_only_our_own_group_goes_without_the_watchdog(monkeypatch, setting):
    monkeypatch.delenv(NO_WATCHDOG, raising=False)
    if setting:
        monkeypatch.setenv(NO_WATCHDOG, setting)
    assert not group.join(None, 0, 2, "nccl", "127.0.0.1").has_watchdog
    assert os.environ.get(NO_WATCHDOG) == setting


def test_a_failed_broadcast_asks_for_another_attempt_even_if_nccl_hangs(monkeypatch):
    monkeypatch.setattr(bucket_sender, "_CLOSE_SECONDS", 0.1)
    control = SimpleNamespace(url=httpx.URL("http://127.0.0.1"))
    pushing = bucket_sender.BucketSender(control, "127.0.0.1", 0, 1, [torch.zeros(1)])
    with pytest.raises(FleetError, match="remote process exited") as failure:
        pushing._join(Route("nccl", ranks=(1,)), start_thread(dict))
    assert failure.value.code == "group_changed"
    start_thread(pushing.close).result(30)
