"""What a sleep makes of a GPU's counters, which are stood in for here."""

import pytest
import torch

from engine_worker.membership.memory import Memory
from engine_worker.torch_engine import releasing
from readiness.records import Intent, MemoryState


def test_a_release_fails_until_the_memory_has_gone(monkeypatch):
    for name in ("synchronize", "ipc_collect", "empty_cache"):
        monkeypatch.setattr(torch.cuda, name, lambda *_: None)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda _: allocated)
    monkeypatch.setattr(releasing, "_PATIENCE_SECONDS", 0)
    release = releasing.Release(torch.device("cuda"))
    allocated = 1000
    for dropped in (800, 0):  # a second try has nothing left to drop
        with pytest.raises(RuntimeError, match="must be freed"), release.giving_back(dropped):
            pass
    with release.giving_back(0):
        allocated = 200


def test_a_worker_that_could_not_free_its_pool_wakes_without_trying_again():
    memory = Memory(obstacle=None)
    memory.begin_change(MemoryState.NO_WEIGHTS, Intent(pause_epoch=1))
    memory.end_change("it is still in use")
    assert memory.next_state(Intent(pause_epoch=2)) == MemoryState.AWAKE
