"""A short run that uses every dependency, for environments with the lowest and the newest of them.

One `tidegate serve` has the torch engine on the tiny model, and the embedded Redis.
"""

import json
import subprocess
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest
import torch

from loadtest.harness.processes import Process, clean_environment, free_port
from loadtest.harness.waiting import wait_for
from tests.support.calls import ENDLESS, GENERATE, generate, stream
from tests.support.collector import collecting
from tests.support.hub import serving_hub
from tests.support.logprobs import model_of
from tidegate import TrainerClient
from tidegate.runtime.keys import bearer

PROGRAMS = Path(sys.executable).parent
CHAT = "/v1/chat/completions"
QUESTION = {"messages": [{"role": "user", "content": "Why are there tides?"}], "temperature": 0}


@pytest.fixture(scope="module")
def server(tmp_path_factory, tiny, checkpoints):
    folder = tmp_path_factory.mktemp("serve")
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    flags = [f"--port={port}", "--api-key=api", "--admin-key=admin", "--device=cpu"]
    flags += ["--kv-cache-memory=64MiB", "--drain-delay=0"]
    with (
        collecting() as traces,
        serving_hub({"a" * 40: checkpoints["v1"]}) as hub,
        httpx.Client(base_url=url, headers=bearer("admin"), timeout=60, trust_env=False) as http,
    ):
        environment = {
            "PATH": str(PROGRAMS),  # which has no redis-server
            "XDG_STATE_HOME": str(folder),
            "HF_HOME": str(folder),
            "HF_ENDPOINT": hub,
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "TIDEGATE_OTLP_TRACES_ENDPOINT": f"{traces.url}/v1/traces",
        }
        process = Process(
            [PROGRAMS / "tidegate", "serve", tiny, *flags], folder / "serve.log", environment
        )
        try:
            wait_for(lambda: "curl" in process.output() or process.popen.poll(), 150)
            assert "embedded" in process.output()
            wait_for(lambda: http.get("/ready").is_success)
            yield SimpleNamespace(url=url, port=port, http=http, traces=traces)
        finally:
            process.popen.terminate()
            process.popen.wait(60)
            print(process.output())
    assert "Traceback" not in process.output()
    assert "Warning" not in process.output()


def post(server, path, body=None):
    response = server.http.post(path, json=body)
    assert response.status_code == 200, response.text
    return response.json()


def worker(server):
    (only,) = server.http.get("/status").json()["workers"]
    return only


def tidegate(server, *arguments):
    environment = clean_environment(TIDEGATE_URL=server.url, TIDEGATE_ADMIN_KEY="admin")
    return subprocess.check_output([PROGRAMS / "tidegate", *arguments], env=environment, text=True)


def assert_computes_as(call, checkpoint):
    prompt = [5, 6, 7]
    (choice,) = call(GENERATE, generate(prompt, logprobs=0))["choices"]
    with torch.no_grad():
        logits = model_of(checkpoint)(torch.tensor([prompt + choice["token_ids"]])).logits
    expected = logits[0, 2:-1].log_softmax(-1).max(-1).values.tolist()
    found = [entry["logprob"] for entry in choice["logprobs"]["content"]]
    assert found == pytest.approx(expected, abs=1e-4)


def test_a_streamed_chat_has_the_text_of_a_whole_one(server):
    body = QUESTION | {"max_tokens": 16, "ignore_eos": True}
    whole = post(server, CHAT, body)["choices"][0]["message"]["content"]
    *events, end, _ = server.http.post(CHAT, json=body | {"stream": True}).text.split("\n\n")
    deltas = [json.loads(event[6:])["choices"][0]["delta"] for event in events]
    assert end == "data: [DONE]"
    assert "".join(delta.get("content") or "" for delta in deltas) == whole != ""


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/completions", {"prompt": "a", "max_tokens": 2}),
        ("/v1/responses", {"input": "a", "max_output_tokens": 16}),
        ("/v1/messages", QUESTION | {"max_tokens": 2}),
    ],
)
def test_each_dialect_answers_and_refuses(server, path, body):
    assert post(server, path, body)["usage"]
    refusal = server.http.post(path, json=body | {"temperature": "warm"})
    assert refusal.status_code == 400
    assert "temperature" in refusal.json()["error"]["message"]


def test_a_schema_is_enforced(server):
    schema = {"name": "tide", "schema": {"enum": ["ebb", "flood"]}}
    body = QUESTION | {"response_format": {"type": "json_schema", "json_schema": schema}}
    answer = post(server, CHAT, body)["choices"][0]["message"]["content"]
    assert json.loads(answer) in ("ebb", "flood")


def test_a_disconnect_stops_the_work(server):
    before = worker(server)["generated_tokens"]
    with stream(server).read_tokens(3):
        assert worker(server)["running"] == 1
    wait_for(lambda: worker(server)["running"] == worker(server)["kv_blocks_used"] == 0)
    assert worker(server)["generated_tokens"] - before < ENDLESS


@pytest.mark.parametrize(
    ("key", "call", "status"),
    [
        ("wrong", "GET /v1/models", 401),
        ("wrong", "GET /ready", 200),
        ("wrong", "GET /metrics/totals", 200),
        ("wrong", "GET /metrics%0A", 401),
        ("api", "GET /v1/models", 200),
        ("api", "GET /openapi.json", 200),
        ("api", "POST /pause", 401),
        ("api", "POST /pause%0A", 404),
        ("admin", "GET /pause", 405),
    ],
)
def test_a_key_goes_by_the_route(server, key, call, status):
    assert server.http.request(*call.split(), headers=bearer(key)).status_code == status


def test_a_pause_holds_a_stream_until_the_resume(server):
    with stream(server).read_tokens(3) as call:
        tidegate(server, "pause", "--mode=keep")
        assert server.http.get("/ready").status_code == 503
        assert worker(server)["frozen"]
        assert worker(server)["id"] in tidegate(server, "status")
        sampled = worker(server)["generated_tokens"]
        post(server, "/resume")
        wait_for(lambda: worker(server)["generated_tokens"] > sampled)
        call.read_tokens(4)


def test_a_rollout_from_the_hub_changes_the_logprobs(server, tiny, checkpoints):
    assert_computes_as(partial(post, server), tiny)
    tidegate(server, "rollout", "org/model", "--version=v1")
    assert_computes_as(partial(post, server), checkpoints["v1"])


def test_a_trainers_push_changes_the_logprobs(server, checkpoints):
    with TrainerClient(server.url, admin_key="admin") as trainer:
        assert trainer.push(model_of(checkpoints["v2"]), "v2") == "v2"
    assert_computes_as(partial(post, server), checkpoints["v2"])


def test_a_request_is_traced(server):
    post(server, CHAT, QUESTION | {"max_tokens": 1})
    wait_for(lambda: any("chat" in span.name for span in server.traces.spans))


def test_a_model_runs_on_transformers_code(fleet, tiny):
    fleet.start(engine="torch", device="cpu", model_impl="transformers", kv_cache_memory="64MiB")
    assert_computes_as(fleet.gateway.call, tiny)
