"""What `TrainerClient` leaves open: a pause, and the port at which workers meet it."""

import os
import socket
import sys

import pytest
import torch
from safetensors.torch import load_file

from loadtest.harness.processes import Process, free_port
from loadtest.harness.waiting import hold, wait_for
from tests.support.logprobs import assert_computes_as, tensors_of
from tidegate import TrainerClient
from tidegate.trainer import renewals

PAUSE_FOR_EVER = """
import sys, threading
from tidegate import TrainerClient
from tidegate.trainer import renewals
renewals.DEADLINE_SECONDS = 2
with TrainerClient(sys.argv[1], name="doomed") as fleet, fleet.paused("keep"):
    threading.Event().wait()
"""


@pytest.fixture(scope="module")
def started(module_fleet):
    return module_fleet.start(engine="torch", device="cpu", kv_cache_memory="16MiB")


@pytest.mark.slow
def test_a_held_pause_lasts_as_long_as_its_trainer(started, tmp_path):
    gateway = started.gateway
    trainer = Process([sys.executable, "-c", PAUSE_FOR_EVER, gateway.url], tmp_path / "log")
    try:
        wait_for(lambda: gateway.reason() == "paused", 60, trainer.output)
        assert gateway.status()["paused_by"].startswith(f"doomed (process {trainer.pid} on ")
        hold(lambda: gateway.reason() == "paused", 3)
    finally:
        trainer.kill()
    wait_for(lambda: gateway.reason() is None)


def test_a_block_that_raises_ends_its_own_pause_and_no_other(started):
    gateway = started.gateway
    with TrainerClient(gateway.url, name="first\r\nline é") as first:
        with pytest.raises(ZeroDivisionError), first.paused():
            raise ZeroDivisionError
        assert gateway.reason() is None

        with first.paused("keep"):
            assert gateway.status()["paused_by"].startswith(f"first  line é (process {os.getpid()}")
            gateway.call("/pause", mode="keep")
        assert gateway.reason() == "paused"
        first.resume()


def test_a_holder_is_told_when_someone_resumes_under_it(started, monkeypatch, caplog):
    monkeypatch.setattr(renewals, "DEADLINE_SECONDS", 2)
    with TrainerClient(started.gateway.url) as trainer, trainer.paused("keep"):
        started.gateway.call("/resume")
        wait_for(lambda: "may be sampling again" in caplog.text)
        assert started.gateway.reason() is None


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's packet filters")
@pytest.mark.parametrize("backend", [None, "gloo"])
@pytest.mark.slow
def test_after_a_push_the_rendezvous_admits_nobody_and_still_works(started, checkpoints, backend):
    port = free_port()
    with TrainerClient(started.gateway.url, master_port=port, backend=backend) as trainer:
        trainer.push(tensors_of(checkpoints["v1"]), "v1")
        group = started.intent()["group"]
        assert group["master_address"] == "127.0.0.1"
        with pytest.raises(TimeoutError):
            socket.create_connection(("127.0.0.1", port), timeout=0.3)
        trainer.push(tensors_of(checkpoints["v2"]), "v2")
        assert started.intent()["group"]["id"] == group["id"]
    assert_computes_as(started, checkpoints["v2"], "v2")


@pytest.mark.slow
def test_save_writes_the_pushed_weights(started, checkpoints, tmp_path):
    pushed = tensors_of(checkpoints["v1"])
    with TrainerClient(started.gateway.url) as trainer:
        trainer.push(pushed, "v1")
        trainer.save(tmp_path / "saved")
    saved = {}
    for shard in (tmp_path / "saved").glob("*.safetensors"):
        saved |= load_file(shard)
    torch.testing.assert_close(saved, pushed, rtol=0, atol=0, check_dtype=False)


def test_each_block_has_its_own_hold_on_the_pause(started):
    with TrainerClient(started.gateway.url) as client:
        with client.paused("keep"):
            with client.paused("keep"):
                pass
            assert started.gateway.status()["pause"] == "keep"
        assert started.gateway.status()["pause"] is None
