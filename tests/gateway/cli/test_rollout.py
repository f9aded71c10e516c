"""`tidegate rollout`, `rollback` and `history`, and the same calls of `TrainerClient`."""

import json
import subprocess
import sys

import pytest

from loadtest.harness.processes import Process, clean_environment
from loadtest.harness.waiting import wait_for
from tests.support.logprobs import assert_computes_as, tensors_of
from tidegate import FleetError, TrainerClient

TIDEGATE = [sys.executable, "-m", "gateway.cli.main"]


def run(fleet, *words):
    command = [*TIDEGATE, *map(str, words), "--url", fleet.gateway.url]
    done = subprocess.run(command, capture_output=True, text=True, env=clean_environment())
    return done.returncode, done.stdout + done.stderr


@pytest.mark.slow
def test_a_rollout_waits_for_the_fleet_and_shows_each_worker(fleet, gates, checkpoints, tmp_path):
    fleet.add_gateway()
    words = ["rollout", str(checkpoints["v1"]), "--version=[b]v1", "--wait=60"]
    rollout = Process([*TIDEGATE, *words, "--url", fleet.gateway.url], tmp_path / "rollout.log")
    try:
        wait_for(lambda: "waiting: the fleet has no workers" in rollout.output())
        gates.shut("read_checkpoint")
        fleet.add_worker(**gates.settings)
        wait_for(lambda: ": prepared 0 of 21 tensors" in rollout.output())
        assert f"preparation of {checkpoints['v1']}: preparing" in run(fleet, "status")[1]
        gates.open("read_checkpoint")
        assert rollout.popen.wait(30) == 0
    finally:
        rollout.kill()
    assert rollout.output().endswith(": serving [b]v1\ncommitted as [b]v1\n")

    assert run(fleet, "rollout", checkpoints["v2"], "--prepare-only")[1].endswith("prepared\n")
    assert run(fleet, "rollout", "--cancel") == (0, "cancelled the preparation\n")
    code, output = run(fleet, "rollout", tmp_path / "absent", "--wait=60")
    assert code == 2
    assert "is not a folder" in output
    assert run(fleet, "rollback")[1].endswith("rolled back to default\n")

    results = [each["result"] for each in json.loads(run(fleet, "history", "--json")[1])]
    assert results == ["committed", "rejected", "cancelled", "committed"]
    _, back, _, _, out, *causes = run(fleet, "history")[1].splitlines()
    assert "(boot weights)" in back and "committed (rollback)" in back
    assert "[b]v1" in out
    assert "is not a folder" in causes[0]


def test_the_client_rolls_real_weights_out_and_back_but_not_to_a_push(fleet, checkpoints, tiny):
    fleet.start(engine="torch", dtype="float32", staging="device", max_model_len=64)
    with TrainerClient(fleet.gateway.url) as client:
        client.prepare(str(checkpoints["v1"]))
        assert_computes_as(fleet, tiny, "default")
        assert client.rollout(str(checkpoints["v1"]), "v1") == "v1"
        assert_computes_as(fleet, checkpoints["v1"], "v1")
        assert client.rollback() == "default"
        assert_computes_as(fleet, tiny, "default")

        client.prepare(str(checkpoints["v1"]))
        client.push(tensors_of(checkpoints["v2"]), "pushed")  # into the same arena
        client.update_from_disk(str(checkpoints["v1"]), "v1")
        assert_computes_as(fleet, checkpoints["v1"], "v1")
        with pytest.raises(FleetError, match="'pushed': those weights were pushed"):
            client.rollback()
        assert [each["sources"] for each in client.history()[:2]] == [[str(checkpoints["v1"])], []]
