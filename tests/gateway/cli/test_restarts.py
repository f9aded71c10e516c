"""What was committed outlasts `tidegate serve`."""

import json
import shutil
import signal
from pathlib import Path

import psutil
import pytest

from loadtest.harness.simulation import expected_tokens
from loadtest.harness.waiting import wait_for
from tests.gateway.cli.serving import assert_one_clear_line, tidegate
from tests.support.adapter_loads import UNLOAD, Trainer, ask
from tests.support.calls import GENERATE, generate
from tests.support.logprobs import tensors_of
from tidegate import TrainerClient

GOLDEN_STATE = Path(__file__).parents[2] / "compatibility" / "golden_state.json"


def assert_serves(server, version, checkpoint=None):
    choice = server.http.post(GENERATE, json=generate()).json()["choices"][0]
    spans = [{"version": version, "start": 0, "end": 8}]
    assert choice["weight_versions"] == spans
    checkpoints = {version: checkpoint} if checkpoint else {}
    assert choice["token_ids"] == expected_tokens([5, 6, 7], spans, checkpoints)


def versions_in_history(server):
    return [each["weight_version"] for each in server.http.get("/weight_history").json()["updates"]]


@pytest.mark.parametrize(
    "environment",
    [pytest.param({}, marks=pytest.mark.slow), {"PATH": ""}],
    ids=["redis", "embedded"],
)
def test_a_rollout_outlasts_a_kill(serve, tmp_path, checkpoints, environment):
    home = tmp_path / "home"
    environment = environment | {"XDG_STATE_HOME": str(home)}
    server = serve(**environment)
    assert_serves(server, "default")
    assert not home.exists()
    for version in ("v1", "v2"):
        body = {"model_path": str(checkpoints[version]), "weight_version": version}
        server.http.post("/roll_out_weights", json=body).raise_for_status()
    server.kill()

    server = serve("--served-model-name=renamed", **environment)
    assert_serves(server, "v2", checkpoints["v2"])
    assert f"Its weights are v2, from {checkpoints['v2']}" in server.output()
    assert str(home) in server.output() and "--fresh" in server.output()
    assert versions_in_history(server) == ["v2", "v1"]
    assert "rolled back to v1" in server.run("rollback")
    assert_serves(server, "v1", checkpoints["v1"])
    server.kill()

    server = serve("--fresh", **environment)
    assert_serves(server, "default")
    assert versions_in_history(server) == []
    assert not list(home.rglob("state.json"))


@pytest.mark.slow
def test_pushed_weights_are_missed_and_a_pause_holds(serve, checkpoints):
    server = serve()
    with TrainerClient(server.url) as client:
        client.push(tensors_of(checkpoints["v1"]), "step-1")
        client.pause("keep")
        server.kill()

        server = serve()
        assert "paused until `tidegate resume`" in server.output()
        assert "stale_weights" in server.output() and "rollout --boot" in server.output()
        server.run("resume")
        assert server.http.get("/ready").json()["reason"] == "stale_weights"
        refusal = server.http.post(GENERATE, json=generate()).json()["error"]
        assert refusal["code"] == "stale_weights" and "push the weights" in refusal["message"]
        status = server.run("status")
        assert "the weights are from a push" in status and "rollout --boot" in status

        client.push(tensors_of(checkpoints["v2"]), "step-2")
    assert_serves(server, "step-2", checkpoints["v2"])


@pytest.mark.slow
def test_an_open_update_is_rolled_back_and_a_lost_source_is_named(serve, tmp_path, checkpoints):
    source = shutil.copytree(checkpoints["v1"], tmp_path / "source")
    server = serve()
    server.run("rollout", source, "--version=v1")
    server.http.post("/start_weight_update").raise_for_status()
    server.kill()
    shutil.rmtree(source)

    server = serve()
    assert server.http.post("/finish_weight_update").status_code == 409
    assert f"the weights are from {source}" in server.run("status")
    assert f"{str(source)!r} is not a folder" in server.output()
    server.run("rollout", "--boot")
    assert_serves(server, "default")


@pytest.mark.slow
def test_adapters_outlast_a_kill_if_their_folders_do(serve, tmp_path, tiny):
    trainer = Trainer(tmp_path, tiny)
    flags = ["--enable-lora", f"--lora-modules=module={trainer.save('module', 'm1')['lora_path']}"]
    server = serve(*flags, PATH="")
    trainer.assert_serves(server, "module", "m1")
    server.http.post(UNLOAD, json={"lora_name": "module"}).raise_for_status()
    for name in ("intact", "rewritten"):
        trainer.load(server, name, name)
    trainer.save("rewritten", "other")
    server.kill()

    server = serve(*flags, PATH="")
    assert_serves(server, "default")
    trainer.assert_serves(server, "intact", "intact")
    assert ask(server, "rewritten").json()["error"]["code"] == "adapter_lost"
    assert ask(server, "module").status_code == 404
    assert "no worker holds the adapter 'rewritten'" in server.output()
    assert "a call has replaced or unloaded it" in server.output()


@pytest.mark.slow
def test_the_history_outlasts_the_private_redis(serve, checkpoints):
    server = serve("--lease=1", "--processes=2")
    server.run("rollout", checkpoints["v1"], "--version=v1")
    (redis,) = [each for each in psutil.Process(server.pid).children() if "redis" in each.name()]
    redis.send_signal(signal.SIGKILL)
    wait_for(lambda: server.events("Redis was behind; wrote the intent back"))
    server.run("rollout", checkpoints["v2"], "--version=v2", "--wait=30")
    assert versions_in_history(server) == ["v2", "v1"]


@pytest.mark.slow
def test_a_change_that_cannot_be_kept_is_an_error(serve, tmp_path, tiny):
    folder = tmp_path / "state"
    server = serve(f"--state-dir={folder}")
    second = tidegate("serve", tiny, "--port=0", f"--state-dir={folder}")
    assert_one_clear_line(second, "another `tidegate serve` uses")

    (folder / "state.new").symlink_to("/dev/full")
    refused = server.http.post("/pause")
    assert refused.status_code == 500 and "No space left" in refused.text
    assert "a restart would undo" in server.run("status")
    opened = server.http.post("/start_weight_update").json()
    server.http.post("/cancel_weight_update", json={"update_id": opened["update_id"]})
    assert server.http.get("/status").json()["update"] is None
    (folder / "state.new").unlink()
    assert server.run("resume") == "resumed\n"


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("", "is damaged"),
        ('{"format": 1, "intent": []}', "is damaged"),
        ('{"format": 2}', "has format 2"),
        (GOLDEN_STATE.read_text(), "holds the state of 'tiny'"),
    ],
    ids=["empty", "misshapen", "newer", "another model's"],
)
@pytest.mark.slow
def test_a_state_that_cannot_be_taken_up_is_refused_and_kept(tmp_path, tiny, content, words):
    (tmp_path / "state.json").write_text(content)
    done = tidegate("serve", tiny, "--port=0", f"--state-dir={tmp_path}")
    assert_one_clear_line(done, words)
    assert "--fresh" in done.stderr
    assert (tmp_path / "state.json").read_text() == content


@pytest.mark.slow
def test_a_state_of_format_1_opens(serve, tmp_path):
    shutil.copy(GOLDEN_STATE, tmp_path / "state.json")
    server = serve(f"--state-dir={tmp_path}", "--served-model-name=tiny")
    status = json.loads(server.run("status", "--json"))
    assert (status["pause"], status["weight_version"]) == ("keep", "v2")
    assert status["previous_weight_version"] == "v1"
    assert versions_in_history(server) == ["v2", "v1"]


@pytest.mark.slow
def test_flags_that_cannot_be_honoured_are_refused(tmp_path, tiny):
    with_redis = tidegate("serve", tiny, "--port=0", "--fresh", "--redis=redis://127.0.0.1:1")
    assert_one_clear_line(with_redis, "with --redis the state is kept there")
    (tmp_path / "file").touch()
    nowhere = tidegate("serve", tiny, "--port=0", XDG_STATE_HOME=str(tmp_path / "file"))
    assert_one_clear_line(nowhere, "--state-dir")
