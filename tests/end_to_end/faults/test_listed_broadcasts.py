"""Broadcasts of other people's trainers, which list their tensors first."""

import sys

import httpx
import pytest
import torch

from engine_worker.checkpoints.config import read_config
from loadtest.harness.checkpoints import write_config_and_tokenizer
from loadtest.harness.processes import Process
from loadtest.harness.waiting import wait_for
from tests.support.calls import stream
from tests.support.listing_trainer import announce, form_group
from tidegate.transfer import group


@pytest.mark.parametrize("fault", ["dies", "hangs", "short", "long", "other"])
def test_broken_broadcast_costs_a_rollback_not_a_worker(fleet, checkpoints, tmp_path, fault):
    gateway = fleet.start().gateway
    call = stream(gateway).read_tokens(1)
    command = [sys.executable, "-m", "tests.support.listing_trainer"]
    process = Process([*command, gateway.url, checkpoints["v1"], fault], tmp_path / "trainer.log")
    try:
        if fault == "hangs":
            staged = lambda: gateway.status()["workers"][0]["staged"] or {}  # noqa: E731
            wait_for(lambda: staged().get("tensors") == 2, 60)
            gateway.call("/cancel_weight_update")
        else:
            process.popen.wait(60)
        wait_for(lambda: fleet.ready_key() and fleet.intent()["outcome"])
    finally:
        process.kill()
    assert fleet.intent()["outcome"]["result"] == ("cancelled" if fault == "hangs" else "rejected")
    assert fault in ("dies", "hangs") or process.output().splitlines()[-1].startswith("400 ")
    assert gateway.status()["weight_version"] == "default"
    call.read_tokens(len(call.tokens()) + 1).hang_up()
    assert gateway.metric("tidegate_failovers_total") == 0


@pytest.mark.timeout(400)
def test_the_intent_stays_small_however_many_tensors_come(fleet, tmp_path):
    fleet.model = tmp_path / "deep"
    write_config_and_tokenizer(fleet.model, num_hidden_layers=2096, hidden_size=4, head_dim=2)
    shapes = list(read_config(fleet.model).tensor_shapes().items())
    assert len(shapes) == 18_867
    http = httpx.Client(base_url=fleet.start().gateway.url, timeout=60, trust_env=False)
    members = form_group(http)
    fleet.gateway.call("/start_weight_update")
    for first in range(0, len(shapes), 156):
        part = {f"module.{name}": torch.ones(shape) for name, shape in shapes[first : first + 156]}
        call = announce(http, part)
        for tensor in part.values():
            group.broadcast(members, group.as_bytes(tensor))
        call.result().raise_for_status()

    assert len(fleet.intent()["update"]["parts"]) == 121
    assert fleet.redis.client.hstrlen("tidegate:default:state", "intent") < 10_000
    assert (
        fleet.gateway.call("/finish_weight_update", {"weight_version": "v"})["weight_version"]
        == "v"
    )
    assert not fleet.redis.client.exists("tidegate:default:parts")
