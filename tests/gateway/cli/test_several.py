"""`tidegate serve` of several models, and the commands' --fleet."""

import json
import os
import shutil
import signal
import subprocess

import psutil
import pytest

from gateway.cli.main import read_serve
from gateway.cli.serve import keeping_the_default_fleet
from gateway.cli.state_folder import state_folder
from loadtest.harness.simulation import expected_tokens
from loadtest.harness.waiting import wait_for
from tests.gateway.cli.serving import assert_one_clear_line, tidegate
from tests.gateway.cli.test_serve import wait_until_gone
from tests.support.calls import GENERATE, generate
from tests.support.pooling_models import write_embedder

pytestmark = pytest.mark.slow


def fleets_of(server):
    return json.loads(server.run("status", "--json"))["fleets"]


def test_a_model_keeps_its_state_as_others_join_it_crash_and_leave(
    serve, tmp_path, tiny, checkpoints
):
    base, tuned = (shutil.copytree(tiny, tmp_path / each / "chat") for each in ("base", "tuned"))
    embedder = write_embedder(tmp_path / "embedder")
    flags = [f"--state-dir={tmp_path / 'state'}", "--drain-delay=0"]
    server = serve(*flags, models=[base])
    body = {"model_path": str(checkpoints["v1"]), "weight_version": "v1"}
    server.http.post("/roll_out_weights", json=body).raise_for_status()
    server.kill()

    aliases = '--served-model-name=["mine", "gpt-5"]'
    server = serve(*flags, "--for", tuned, aliases, models=[tuned, embedder, base])
    versions = {name: fleet["weight_version"] for name, fleet in fleets_of(server).items()}
    assert versions == {"base-chat": "v1", "tuned-chat": "default", "embedder": "default"}
    assert "`tidegate rollback --fleet base-chat` returns to default" in server.output()
    assert {each["fleet"] for each in server.events("model loaded")} == versions.keys()
    lines = [line for line in server.output().splitlines() if "curl" in line]
    replies = [subprocess.check_output(f"{each} -sf --noproxy '*'", shell=True) for each in lines]
    assert [b"[DONE]" in reply for reply in replies] == [True, False, True]
    assert json.loads(replies[1])["data"][0]["embedding"]

    os.kill(server.http.get("/fleets/base-chat/status").json()["workers"][0]["pid"], signal.SIGKILL)
    (restart,) = wait_for(lambda: server.events("restarting base-chat-worker-0"))
    assert restart["cause"] == f"{base}: base-chat-worker-0 was killed by signal 9"
    reply = server.http.post(GENERATE, json=generate() | {"model": "gpt-5"})
    assert reply.json()["choices"][0]["token_ids"] == expected_tokens([5, 6, 7], 8)

    assert_one_clear_line(tidegate("pause", "--url", server.url), "choose one with --fleet")
    assert server.run("pause", "--fleet=tuned-chat") == "paused\n"
    status = server.run("status")
    assert "fleet embedder\nready" in status and "fleet tuned-chat\nnot ready: paused" in status
    children = psutil.Process(server.pid).children(recursive=True)
    server.signal(signal.SIGTERM)
    assert server.popen.wait(30) == 0
    wait_until_gone(children)
    assert "Traceback" not in server.output()

    (alone,), _ = read_serve([str(tuned), *flags])
    assert state_folder(alone, 0, shares_state_dir=False).saved_intent(alone.name).pause


def test_a_model_that_was_alone_on_a_redis_keeps_its_fleet(fleet):
    fleet.start(served_model_name="org/first")
    models, _ = read_serve(["org/second", "org/first", f"--redis={fleet.redis.url}"])
    assert [model.fleet for model in keeping_the_default_fleet(models)] == ["second", "default"]


@pytest.mark.parametrize(
    ("model", "flags", "words"),
    [("/absent", [], "'/absent' is not a folder"), (None, ["--upstream=x"], "--upstream needs")],
    ids=["when it is measured", "when it is loaded"],
)
def test_a_model_that_cannot_start_is_named(tiny, model, flags, words):
    models = [tiny, f"broken={model or tiny}"]
    done = tidegate("serve", *models, "--port=0", "--engine=simulated", "--for=broken", *flags)
    assert_one_clear_line(done, f"tidegate: error: broken: {words}")
