"""A fleet with a vLLM worker: the stand-in, or the real server that VLLM_URL or VLLM_COMMAND gives.

Nothing here knows what the model computes. A span is checked by having the weights that it names
generate from its first position again, and comparing tokens and logprobs.
"""

import itertools
import os
import shlex
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from engine_worker.checkpoints.config import FINAL_NORM, read_config
from engine_worker.checkpoints.files import locate
from loadtest.harness.checkpoints import REAL_BASE_MODEL, REAL_MODEL, write_checkpoint
from loadtest.harness.fleet import Fleet
from loadtest.harness.waiting import hold, wait_for
from tests.engine_worker.backends.vllm.servers import STAND_IN, Vllm
from tests.support.calls import GENERATE, complete, generate, stream

URL, COMMAND = os.environ.get("VLLM_URL"), shlex.split(os.environ.get("VLLM_COMMAND", ""))
REAL = bool(URL or COMMAND)
PROMPT = [50, 60, 70]
LONG = 48 if REAL else 200  # tokens that outlast a control call
LEASE = 5 if REAL else 2
_labels = (f"v{number}" for number in itertools.count())


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """The boot checkpoint, and another of the same shapes."""
    if REAL:
        return [
            locate(name, ["*.json", "model.safetensors"]) for name in (REAL_MODEL, REAL_BASE_MODEL)
        ]
    return [write_checkpoint(tmp_path_factory.mktemp("model"), seed=seed) for seed in (0, 1)]


@pytest.fixture(scope="module")
def vllm(models, tmp_path_factory):
    server = Vllm(models[0], tmp_path_factory.mktemp("vllm") / "log", COMMAND or STAND_IN, URL)
    yield server
    server.close()


@pytest.fixture(scope="module")
def running(models, vllm, tmp_path_factory):
    fleet = Fleet(tmp_path_factory.mktemp("fleet"), models[0], lease=LEASE)
    try:
        yield fleet.start(**sidecar(fleet, vllm))
        for server in fleet.gateways + fleet.workers:
            assert "Traceback" not in server.output()
    finally:
        fleet.close()
        print(fleet.logs())


@pytest.fixture
def fleet(running, vllm):
    running.gateway.call("/resume")
    running.wait_ready(1)
    yield running
    running.wait_clean()
    wait_for(lambda: not vllm.held())


def sidecar(fleet, vllm):
    return {"engine": "vllm", "upstream": vllm.relay.url, "spool_dir": fleet.folder / "spool"}


def update(fleet, folder):
    body = {"model_path": str(folder), "weight_version": next(_labels)}
    return fleet.gateway.call("/update_weights_from_disk", body)["weight_version"]


def scored(*choices):
    """Tokens and their logprobs."""
    entries = [
        entry for choice in choices for entry in (choice["logprobs"] or {}).get("content", ())
    ]
    return [(entry["token_id"], pytest.approx(entry["logprob"], abs=2e-3)) for entry in entries]


def greedy(fleet, tokens=PROMPT, count=4):
    entries = complete(fleet.gateway, tokens, max_tokens=count, logprobs=0)["logprobs"]["content"]
    return [(entry["token_id"], entry["logprob"]) for entry in entries]


def differ(these, those):
    return any(a[0] != b[0] or abs(a[1] - b[1]) > 0.01 for a, b in zip(these, those, strict=True))


def test_a_stream_equals_a_whole_reply(fleet):
    call = stream(fleet.gateway, PROMPT, max_tokens=8, logprobs=0).finish()
    assert scored(*call.choices()) == greedy(fleet, count=8)
    assert len(call.events) > 1
    assert call.terminal()["finish_reason"] == "length"
    assert [(span["start"], span["end"]) for span in call.terminal()["weight_versions"]] == [(0, 8)]


def test_a_rollout_spools_ahead_and_can_return_to_the_boot_weights(fleet, models):
    def spooled():
        return list((fleet.folder / "spool").rglob("*.safetensors"))

    fleet.gateway.call("/roll_out_weights", {"boot": True})
    boot = greedy(fleet)
    body = {"model_path": str(models[1]), "weight_version": next(_labels)}
    fleet.gateway.call("/prepare_weights", {"model_path": str(models[1])})
    assert spooled()
    assert not differ(greedy(fleet), boot)
    fleet.gateway.call("/cancel_prepare_weights")
    wait_for(lambda: not spooled())

    fleet.gateway.call("/roll_out_weights", body)
    assert differ(greedy(fleet), boot)
    assert fleet.gateway.call("/roll_back_weights")["weight_version"] == "default"
    assert not differ(greedy(fleet), boot)


def test_the_totals_include_a_vllm_worker(fleet):
    greedy(fleet)
    assert "vllm:num_requests_running{" in fleet.gateway.get("/metrics/totals").text


def test_sampling_fields_reach_vllm(fleet):
    def sampled(**fields):
        choices = fleet.gateway.call(GENERATE, generate(PROMPT, temperature=1, n=2, **fields))[
            "choices"
        ]
        return [choice["token_ids"] for choice in choices]

    first, second = sampled(seed=1)
    assert first != second
    assert sampled(seed=1) == [first, second] != sampled(seed=2)
    stopped = complete(
        fleet.gateway, PROMPT, logit_bias={"99": 100}, stop_token_ids=[99], logprobs=2
    )
    assert (stopped["token_ids"], stopped["finish_reason"], stopped["stop_reason"]) == (
        [99],
        "stop",
        99,
    )
    entry = stopped["logprobs"]["content"][0]
    likeliest = complete(fleet.gateway, PROMPT, max_tokens=1, logprobs=3)["logprobs"]["content"][0]
    assert entry["rank"] > 2 and likeliest["rank"] == 1
    tops = [[other["token_id"] for other in e["top_logprobs"]] for e in (entry, likeliest)]
    assert [token for token in tops[0] if token != 99] == tops[1][:2]


def test_structured_output_reaches_vllm(fleet):
    body = {
        "prompt": "Colour:",
        "temperature": 0,
        "structured_outputs": {"choice": ["teal", "mauve"]},
    }
    choice = fleet.gateway.call("/v1/completions", body)["choices"][0]
    assert choice["text"] in ("teal", "mauve") and choice["finish_reason"] == "stop"


@pytest.mark.parametrize(
    "fields",
    [{"prompt_logprobs": 1}, {"max_tokens": 0}, {"priority": 1}, {"logprobs": 20}],
    ids=str,
)
def test_what_vllm_cannot_honour_is_refused_by_name(fleet, fields):
    response = fleet.gateway.post("/v1/completions", {"prompt": "Hello", "stream": True, **fields})
    assert (response.status_code, response.json()["error"]["param"]) == (400, *fields)


def test_a_cache_reset_reaches_vllm(fleet):
    def cached():
        usage = fleet.gateway.call(GENERATE, generate(range(10, 150), max_tokens=1))["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert [cached(), cached()] == [0, 128]
    fleet.gateway.call("/reset_prefix_cache")
    assert cached() == 0


@pytest.mark.parametrize("paused", [False, True])
def test_a_disconnect_reaches_vllm(fleet, vllm, paused):
    with stream(fleet.gateway, PROMPT, n=2) as call:
        call.read_tokens(2)
        wait_for(lambda: vllm.held() >= 2)
        if paused:
            fleet.gateway.call("/pause", mode="keep")
    fleet.wait_clean()
    fleet.gateway.call("/resume")
    wait_for(lambda: not vllm.held(), 5)


def test_pause_abort_ends_requests_and_pauses_vllm(fleet, vllm):
    call = stream(fleet.gateway, PROMPT).read_tokens(2)
    fleet.gateway.call("/pause", mode="abort")
    assert vllm.is_paused() and not fleet.ready_key()
    assert call.finish().terminal()["finish_reason"] == "abort"
    assert fleet.gateway.post(GENERATE, generate()).status_code == 503
    fleet.gateway.call("/resume")
    assert not vllm.is_paused() and fleet.ready_key()


def test_pause_wait_lets_requests_finish(fleet, vllm):
    call = stream(fleet.gateway, PROMPT, max_tokens=LONG).read_tokens(1)
    fleet.gateway.call("/pause", mode="wait")
    assert vllm.is_paused() and fleet.total("running") == 0
    assert len(call.finish().tokens()) == LONG
    fleet.gateway.call("/resume")


@pytest.mark.parametrize("clear_cache", [True, False])
@pytest.mark.slow
def test_pause_keep_freezes_requests(fleet, vllm, clear_cache):
    call = stream(fleet.gateway, PROMPT, max_tokens=LONG, logprobs=0).read_tokens(2)
    fleet.gateway.call("/pause", mode="keep", clear_cache=clear_cache)
    late = stream(fleet.gateway, PROMPT, max_tokens=4)
    steps = fleet.workers[-1].metric("vllm:inter_token_latency_seconds_count")
    assert vllm.is_paused()
    hold(lambda: fleet.workers[-1].metric("vllm:inter_token_latency_seconds_count") == steps, 0.3)
    assert fleet.total("running") == fleet.total("waiting") == 1
    fleet.gateway.call("/resume")
    assert scored(*call.finish().choices()) == greedy(fleet, count=LONG)
    assert late.finish().tokens() == call.tokens()[:4]


@pytest.mark.parametrize("paused", [False, True], ids=["running", "paused"])
@pytest.mark.slow
def test_spans_are_exact_for_tokens_in_transit(fleet, vllm, models, paused):
    old = update(fleet, models[0])
    before, new = greedy(fleet, count=LONG), next(_labels)
    fleet.gateway.call("/start_weight_update")
    fleet.gateway.call("/update_weights", {"update_info": {"path": str(models[1])}})
    # vLLM can't take the second up again, so that one is open across the commit.
    calls = [
        stream(
            fleet.gateway, PROMPT, max_tokens=LONG, logprobs=0, frequency_penalty=penalty
        ).read_tokens(2)
        for penalty in (0, 1e-6)
    ]
    with vllm.relay.delaying_tokens():
        wait_for(lambda: vllm.relay.delayed >= 2)
        if paused:
            fleet.gateway.call("/pause", mode="keep", clear_cache=False)
        fleet.gateway.call("/finish_weight_update", {"weight_version": new})
        assert vllm.is_paused() == paused
    fleet.gateway.call("/resume")
    assert differ(greedy(fleet), before[:4])
    for call in calls:
        first, second = call.finish().terminal()["weight_versions"]
        assert (first["version"], second["version"], second["end"]) == (old, new, LONG)
        boundary, output = first["end"], scored(*call.choices())
        assert output[:boundary] == before[:boundary]
        assert output[boundary:] == greedy(
            fleet, PROMPT + call.tokens()[:boundary], LONG - boundary
        )


def write_norm(folder, values):
    Path(folder).mkdir(exist_ok=True)
    save_file({FINAL_NORM: np.asarray(values, np.float32)}, Path(folder) / "model.safetensors")
    return str(folder)


@pytest.mark.parametrize(
    ("value", "extra", "words"),
    [(np.nan, 0, "NaN"), (1, 1, "has shape"), (1, 0, "tensors are missing")],
)
def test_a_bad_checkpoint_never_reaches_vllm(fleet, vllm, tmp_path, value, extra, words):
    before, tag = greedy(fleet), vllm.http.get("/weight_info").json()
    path = write_norm(tmp_path, [value] * (read_config(fleet.model).hidden_size + extra))
    response = fleet.gateway.post("/update_weights_from_disk", {"model_path": path})
    assert response.status_code == 400 and words in response.text
    assert fleet.ready_key() and vllm.http.get("/weight_info").json() == tag
    assert not differ(greedy(fleet), before)


def test_vllm_loads_the_bytes_that_were_checked(fleet, tmp_path):
    """The update is partial too, so the rest must come from the live weights."""
    size, before = read_config(fleet.model).hidden_size, greedy(fleet)

    def update_norm(spoil):
        fleet.gateway.call("/start_weight_update")
        fleet.gateway.call(
            "/update_weights", {"update_info": {"path": write_norm(tmp_path, [0.5] * size)}}
        )
        if spoil:
            write_norm(tmp_path, [np.nan] * size)
        fleet.gateway.call("/finish_weight_update", {"partial": True})
        return greedy(fleet)

    spoiled = update_norm(spoil=True)
    assert differ(spoiled, before) and not differ(spoiled, update_norm(spoil=False))
    wait_for(lambda: len(list(fleet.folder.glob("spool/*/*"))) == 1)


def test_a_failed_reload_leaves_the_worker_stale_until_it_has_recovered(fleet, vllm, models):
    update(fleet, models[1])
    expected = greedy(fleet)
    update(fleet, models[0])
    with vllm.relay.breaking("POST /collective_rpc"):
        failed = fleet.gateway.post("/update_weights_from_disk", {"model_path": str(models[1])})
        assert (failed.status_code, failed.json()["error"]["code"]) == (500, "stale_weights")
        version = fleet.gateway.status()["weight_version"]
        assert fleet.gateway.reason() == "stale_weights" and vllm.is_paused()
        assert "the relay broke this call" in str(fleet.gateway.status())
    fleet.wait_ready(1)
    assert not differ(greedy(fleet), expected)
    assert complete(fleet.gateway)["weight_versions"][0]["version"] == version


def test_a_broken_engine_loses_its_lease_though_its_health_is_fine(fleet, vllm):
    with vllm.relay.breaking(f"POST {GENERATE}"):
        wait_for(lambda: fleet.gateway.reason() == "no_workers")
        assert (
            vllm.http.get("/health").is_success
            and fleet.workers[-1].get("/ready").status_code == 503
        )
        assert fleet.workers[-1].get("/live").is_success
    fleet.wait_ready(1)
    assert len(greedy(fleet)) == 4


def test_an_error_that_a_probe_does_not_share_is_the_requests_alone(fleet, vllm):
    with stream(fleet.gateway, PROMPT) as neighbour, vllm.relay.breaking("[11,22,33]"):
        neighbour.read_tokens(1)
        response = fleet.gateway.post(GENERATE, generate([11, 22, 33]))
        assert response.status_code == 500 and "the relay broke this call" in response.text
        assert fleet.gateway.reason() is None and fleet.total("running") == 1


@pytest.mark.slow
def test_failover_and_a_restart_on_the_boot_weights(fleet, vllm, models):
    """The other worker has the torch engine, and copies the weights from the sidecar."""
    version, first = update(fleet, models[1]), fleet.workers[-1]
    expected = greedy(fleet)
    call = stream(fleet.gateway, PROMPT, max_tokens=LONG).read_tokens(2)
    fleet.gateway.call("/pause", mode="keep")
    other = fleet.add_worker(engine="torch", max_model_len=1024, kv_cache_memory="128MiB")
    wait_for(
        lambda: fleet.gateway.metric("tidegate_workers", state="serving") == 2, 120, fleet.logs
    )
    assert other.events("caught up")[0]["peer"]
    with vllm.relay.delaying_tokens():
        fleet.gateway.call("/resume")
        assert first.stats()["running"] == 1
        with vllm.down():
            spans = call.finish().terminal()["weight_versions"]
            assert spans == [{"version": version, "start": 0, "end": LONG}]
            assert 0 < other.stats()["generated_tokens"] <= LONG - 2
            other.kill()
            fleet.workers.insert(0, fleet.workers.pop())
            wait_for(lambda: fleet.gateway.reason() == "no_workers")
    fleet.wait_ready(1)
    assert not differ(greedy(fleet), expected)


def test_a_new_sidecar_does_not_trust_what_vllm_holds(fleet, vllm, models, tmp_path):
    update(fleet, models[0])
    boot = greedy(fleet)
    update(fleet, models[1])
    fleet.workers[-1].popen.terminate()
    assert fleet.workers[-1].popen.wait(30) == 0
    assert not list(fleet.folder.glob("spool/*"))
    fresh = Fleet(tmp_path, models[0], lease=LEASE)
    try:
        assert not differ(greedy(fresh.start(**sidecar(fresh, vllm))), boot)
    finally:
        fresh.close()
    fleet.add_worker(**sidecar(fleet, vllm))
    fleet.wait_ready(1)
    assert differ(greedy(fleet), boot)
