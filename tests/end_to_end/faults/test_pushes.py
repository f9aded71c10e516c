"""Whoever dies in a push, and whenever, the fleet is left with wholly old or wholly new weights."""

import contextlib
import math
import multiprocessing
import signal
import sys
import time

import psutil
import pytest
import torch

from engine_worker.checkpoints.config import FINAL_NORM
from loadtest.harness.checkpoints import write_checkpoint
from loadtest.harness.memory import memory_of
from loadtest.harness.processes import Process, free_port
from loadtest.harness.waiting import wait_for
from tests.support.calls import complete
from tests.support.halting_trainer import PHASES
from tests.support.logprobs import assert_computes_as, tensors_of
from tidegate import FleetError, TrainerClient

TORCH = {"engine": "torch", "device": "cpu", "kv_cache_memory": "16MiB"}


@pytest.fixture(scope="module")
def started(module_fleet):
    """The first worker stages as on a GPU: in an arena that it copies from, and lends again."""
    module_fleet.common["lease"] = 3
    module_fleet.add_worker(**TORCH, enable_lora=True, staging="device", dtype="float32")
    module_fleet.add_worker(**TORCH, enable_lora=True)
    module_fleet.add_gateway()
    module_fleet.wait_ready(2)
    return module_fleet


@pytest.fixture
def shared(started, checkpoints):
    with TrainerClient(started.gateway.url) as trainer:
        trainer.update_from_disk(str(checkpoints["v1"]), "v1")
    return started


@contextlib.contextmanager
def running(module, log, *arguments):
    command = [sys.executable, "-m", f"tests.support.{module}", *map(str, arguments)]
    process = Process(command, log, {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"})
    try:
        yield process
    finally:
        process.kill()


@contextlib.contextmanager
def halted_push(fleet, checkpoints, tmp_path, phase, backend=""):
    arguments = [fleet.gateway.url, checkpoints["v2"], "v2", phase, backend]
    with running("halting_trainer", tmp_path / "trainer.log", *arguments) as trainer:
        status = psutil.Process(trainer.pid).status
        wait_for(lambda: status() == psutil.STATUS_STOPPED, 60, trainer.output)
        yield trainer


def assert_is_whole(fleet, checkpoints):
    """Returns the label of the weights that every worker computes with."""
    version = fleet.gateway.status()["weight_version"]
    assert_computes_as(fleet, checkpoints[version], version)
    return version


@pytest.mark.parametrize("phase", PHASES)
def test_a_killed_trainer_costs_a_rollback_within_15_s(shared, checkpoints, tmp_path, phase):
    with halted_push(shared, checkpoints, tmp_path, phase):
        pass
    wait_for(shared.ready_key, 15)
    assert assert_is_whole(shared, checkpoints) == "v1" or phase == "finishing"


def test_a_frozen_trainer_counts_as_dead_and_its_successor_just_pushes(
    shared, checkpoints, tmp_path
):
    with halted_push(shared, checkpoints, tmp_path, "sending") as frozen:
        refused = shared.gateway.post("/start_weight_update")
        assert refused.status_code == 409 and "/cancel_weight_update" in refused.text
        with TrainerClient(shared.gateway.url) as successor:
            successor.push(tensors_of(checkpoints["v1"]), "successor")
        frozen.signal(signal.SIGCONT)
        assert frozen.popen.wait(60) == 0
    assert frozen.output().splitlines()[-1].startswith("409 ")
    assert_computes_as(shared, checkpoints["v1"], "successor")


def test_a_slow_trainer_keeps_its_update(shared, checkpoints):
    def tensors():
        for name, tensor in tensors_of(checkpoints["v2"]).items():
            if name == FINAL_NORM:
                first_lease = shared.intent()["update"]["lease_until"]
                wait_for(lambda: time.time() * 1000 > first_lease + 2000)  # noqa: B023
            yield name, tensor

    with TrainerClient(shared.gateway.url) as trainer:
        trainer.push(tensors, "v2")
    assert assert_is_whole(shared, checkpoints) == "v2"


@pytest.mark.parametrize(
    ("phase", "backend"),
    [("forming", ""), ("sending", ""), ("sending", "gloo"), ("staged", ""), ("finishing", "")],
)
@pytest.mark.parametrize("victim", ["child", "worker"])
def test_a_killed_receiver_leaves_no_mix(shared, checkpoints, tmp_path, victim, phase, backend):
    worker = shared.workers[0 if victim == "child" else 1]
    with halted_push(shared, checkpoints, tmp_path, phase, backend) as trainer:
        if victim == "child":
            for child in psutil.Process(worker.pid).children():
                child.kill()
        else:
            worker.kill()
        trainer.signal(signal.SIGCONT)
        assert trainer.popen.wait(90) == 0, trainer.output()
    if victim == "worker":
        shared.add_worker(**TORCH, enable_lora=True)
        shared.workers[1], shared.workers[-1] = shared.workers[-1], worker
    shared.wait_ready(2)
    printed = trainer.output().splitlines()[-1]
    if (victim, phase) == ("child", "forming"):
        # A worker that can't join is no reason to try again, as its causes are seldom passing.
        assert printed.startswith("400 ") and "child was killed" in printed
        assert assert_is_whole(shared, checkpoints) == "v1"
    else:
        assert assert_is_whole(shared, checkpoints) == printed == "v2"


def test_a_frozen_child_is_dead_before_its_arena_is_lent_again(shared, checkpoints, tmp_path):
    with halted_push(shared, checkpoints, tmp_path, "sending"):
        (child,) = psutil.Process(shared.workers[0].pid).children()
        child.suspend()
        shared.gateway.call("/cancel_weight_update")
        update = {"model_path": str(checkpoints["v1"]), "weight_version": "again"}
        shared.gateway.call("/update_weights_from_disk", update)
        assert not child.is_running()
    assert_computes_as(shared, checkpoints["v1"], "again")


@pytest.mark.parametrize("backend", [None, "gloo"])
def test_a_refused_push_names_its_tensor_and_frees_its_port(shared, checkpoints, request, backend):
    good = tensors_of(checkpoints["v2"])
    settings = {"backend": backend, "master_port": free_port(), "bucket_size": 10_000}
    with TrainerClient(shared.gateway.url, **settings) as trainer:
        trainer.push(tensors_of(checkpoints["v1"]), "v1")
        loader = multiprocessing.get_context("fork").Process(target=signal.pause, daemon=True)
        loader.start()  # as a data loader does, which keeps the trainer's sockets open
        request.addfinalizer(loader.kill)
        failures = []
        for norm in (torch.full([64], math.nan), torch.ones(64, dtype=torch.float64)):
            with pytest.raises(FleetError, match=FINAL_NORM) as failure:
                trainer.push({FINAL_NORM: None} | good | {FINAL_NORM: norm})
            failures.append(failure)  # as a notebook does, which keeps every frame alive
        assert [failure.value.status for failure in failures] == [400, 400]
        assert assert_is_whole(shared, checkpoints) == "v1"
        trainer.push(good, "v2")
    assert assert_is_whole(shared, checkpoints) == "v2"


def test_a_trainer_exits_cleanly_after_a_refusal(shared, checkpoints, tmp_path):
    script = """
import sys, torch, tidegate
tensors = {"stranger": torch.ones(5), "large": torch.ones(50_000_000)}
try:
    tidegate.TrainerClient(sys.argv[1], backend="gloo").push(tensors)
except tidegate.FleetError as error:
    print(error.status)
"""
    trainer = Process([sys.executable, "-c", script, shared.gateway.url], tmp_path / "log")
    assert (trainer.popen.wait(60), trainer.output().split()[-1]) == (0, "400")


def test_two_ranks_of_fsdp2_push_together(shared, checkpoints, tmp_path):
    arguments = [tmp_path / "meeting", shared.gateway.url, checkpoints["v1"]]
    with (
        running("sharded_trainer", tmp_path / "0.log", 0, *arguments) as first,
        running("sharded_trainer", tmp_path / "1.log", 1, *arguments) as second,
    ):
        assert first.popen.wait(150) == 0, first.output() + second.output()
        assert second.popen.wait(30) == 0, second.output()


@pytest.mark.parametrize("dtype", ["auto", "bfloat16"])
@pytest.mark.alone
def test_old_weights_are_given_back(fleet, tmp_path, dtype):
    shape = {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 12}
    fleet.model = write_checkpoint(tmp_path / "model", **shape)
    pids = [fleet.start(**TORCH, dtype=dtype).workers[0].pid]
    half_a_copy = (fleet.model / "model.safetensors").stat().st_size // 4
    complete(fleet.gateway)
    usual = memory_of(pids)
    for _ in range(4):
        fleet.gateway.call("/update_weights_from_disk", {"model_path": str(fleet.model)})
        wait_for(lambda: memory_of(pids) < usual + half_a_copy, 10)
