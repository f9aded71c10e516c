"""During `helm upgrade`, gateways and workers of two releases make one fleet."""

import contextlib
import functools
import itertools
import re
import signal

import pytest

from loadtest.harness.checkpoints import write_checkpoint
from loadtest.harness.fleet import Fleet
from loadtest.harness.simulation import expected_tokens
from loadtest.harness.waiting import hold, wait_for
from tests.engine_worker.torch_engine.driving import reference
from tests.support.calls import GENERATE, Call, complete, generate, stream

PROMPT = (5, 6, 7)
# The releases of two gateways, then of two workers.
MIXES = {
    "old gateways, new workers": (["old", "old"], ["new", "new"]),
    "new gateways, old workers": (["new", "new"], ["old", "old"]),
    "some of each": (["old", "new"], ["old", "new"]),
}


@contextlib.contextmanager
def mixed_fleet(folder, model, versions, mix, **worker_settings):
    gateways, workers = MIXES[mix]
    with contextlib.closing(Fleet(folder, model)) as fleet:
        for name in workers:
            fleet.add_worker(environment=versions[name].environment, **worker_settings)
        for name in gateways:
            fleet.add_gateway(environment=versions[name].environment)
        fleet.wait_ready(2)
        yield fleet
        assert "Traceback" not in fleet.logs()


@pytest.fixture(scope="module", params=MIXES)
def running(request, tmp_path_factory, tiny, versions):
    with mixed_fleet(tmp_path_factory.mktemp("mixed"), tiny, versions, request.param) as fleet:
        yield fleet


@pytest.fixture
def mixed(running):
    yield running
    running.wait_clean()


def one_stream_per_worker(fleet, gateway):
    """Two requests in a row go to two workers, once heartbeats have said that both idle."""

    def try_to_spread():
        calls = [stream(gateway).read_tokens(1) for _ in fleet.workers]
        if [worker.stats()["running"] for worker in fleet.workers] == [1, 1]:
            return calls
        for call in calls:
            call.hang_up()
        fleet.wait_clean()
        return None

    return wait_for(try_to_spread)


def test_the_old_processes_run_the_installed_release(release):
    script = """
import json, gateway, engine_worker
print(json.dumps(gateway.__path__ + engine_worker.__path__))
"""
    assert release.evaluate(script) == [
        str(release.packages / name) for name in ("gateway", "engine_worker")
    ]


@pytest.mark.parametrize(("first", "second"), [("old", "new"), ("new", "old")])
def test_one_release_rolls_back_what_the_other_rolled_out(
    fleet, versions, checkpoints, first, second
):
    for name in (first, second):
        fleet.add_worker(environment=versions[name].environment)
        fleet.add_gateway(environment=versions[name].environment)
    fleet.wait_ready(2)
    one, other = fleet.gateways
    for version in ("v1", "v2"):
        body = {"model_path": str(checkpoints[version]), "weight_version": version}
        one.call("/roll_out_weights", body)
    other.call("/roll_back_weights")
    spans = [{"version": "v1", "start": 0, "end": 8}]
    for gateway in fleet.gateways:
        assert complete(gateway)["token_ids"] == expected_tokens(PROMPT, spans, checkpoints)


@pytest.mark.parametrize("index", [0, 1])
def test_either_gateway_wakes_the_workers_that_the_other_put_to_sleep(mixed, checkpoints, index):
    sleeping, waking = mixed.gateways[index], mixed.gateways[1 - index]
    sleeping.call("/sleep", level=1)
    assert waking.get("/is_sleeping").json()["is_sleeping"]
    waking.call("/wake_up")
    mixed.wait_ready(2)
    choice = complete(sleeping)
    assert choice["token_ids"] == expected_tokens(PROMPT, choice["weight_versions"], checkpoints)


@pytest.mark.parametrize("gateway_index", [0, 1])
def test_every_gateway_streams_from_every_worker(mixed, checkpoints, gateway_index):
    gateway = mixed.gateways[gateway_index]

    def tokens_by_worker():
        before = [worker.stats()["generated_tokens"] for worker in mixed.workers]
        for _ in mixed.workers:
            call = stream(gateway, max_tokens=20, n=2, temperature=1, seed=3, logprobs=2).finish()
            for index in range(2):
                spans = call.terminal(index)["weight_versions"]
                assert call.tokens(index) == expected_tokens(PROMPT, spans, checkpoints, 3, index)
        after = [worker.stats()["generated_tokens"] for worker in mixed.workers]
        generated = [new - old for old, new in zip(before, after, strict=True)]
        assert sum(generated) == 80
        return generated

    # A worker looks busy for up to a heartbeat after the other gateway has used it.
    wait_for(lambda: tokens_by_worker() == [40, 40])


def test_every_sampling_field_and_a_refusal_cross_every_link(mixed):
    body = {
        "prompt": "abc",
        "max_tokens": 13,
        "min_tokens": 1,
        "seed": 2**64 - 1,
        "top_k": 5,
        "top_p": 0.9,
        "min_p": 0.1,
        "presence_penalty": 0.5,
        "frequency_penalty": 0.5,
        "repetition_penalty": 1.1,
        "logit_bias": {"9": 1},
        "stop_token_ids": [1],
        "logprobs": 1,
        "prompt_logprobs": 1,
        "priority": 3,
        "cache_salt": "s",
        "structured_outputs": {"regex": "yes-[a-z]{8}"},
    }
    for gateway in mixed.gateways:
        for _ in mixed.workers:
            (choice,) = gateway.call("/v1/completions", body)["choices"]
            assert re.fullmatch("yes-[a-z]{8}", choice["text"])
            assert len(choice["prompt_logprobs"]) == 3
            free = body | {"structured_outputs": None}
            whole = gateway.call("/v1/completions", free)["choices"][0]["text"]
            (cut,) = gateway.call("/v1/completions", free | {"stop": whole[3:9]})["choices"]
            assert (cut["text"], cut["stop_reason"]) == (whole[:3], whole[3:9])
            refused = gateway.post("/v1/completions", body | {"structured_outputs": {"regex": "("}})
            assert (refused.status_code, refused.json()["error"]["param"]) == (
                400,
                "structured_outputs",
            )


def test_a_forced_call_that_needs_a_lark_grammar_crosses_every_link(mixed):
    """Tools of which only some are strict need one."""
    tools = [{"function": {"name": "ebb", "strict": True}}, {"function": {"name": "flow"}}]
    body = {"messages": [{"role": "user", "content": "Now?"}], "max_tokens": 500, "tools": tools}
    body |= {"tool_choice": "required", "parallel_tool_calls": False}
    salts = itertools.count()  # a prompt that a worker has seen would go to it again

    def generated():
        return [worker.stats()["generated_tokens"] for worker in mixed.workers]

    def reaches_the_last_worker(gateway, before):
        reply = gateway.call("/v1/chat/completions", body | {"cache_salt": str(next(salts))})
        (call,) = reply["choices"][0]["message"]["tool_calls"]
        assert call["function"]["name"] in ("ebb", "flow")
        return all(new > old for old, new in zip(before, generated(), strict=True))

    for gateway in mixed.gateways:
        wait_for(functools.partial(reaches_the_last_worker, gateway, generated()))


def test_a_hang_up_reaches_every_worker(mixed):
    for gateway in mixed.gateways:
        for call in one_stream_per_worker(mixed, gateway):
            call.hang_up()
        wait_for(lambda: mixed.total("running") == 0, 10)
        mixed.wait_clean()


def test_an_abort_by_id_reaches_the_other_gateway(mixed):
    for serving, aborting in (mixed.gateways, reversed(mixed.gateways)):
        call = stream(serving, headers={"x-request-id": "mine"}).read_tokens(1)
        assert aborting.call("/abort_requests", {"request_ids": ["mine"]})["aborted"] == 1
        assert call.finish().terminal()["finish_reason"] == "abort"


def test_a_wait_pause_passed_on_by_the_release_is_not_taken_for_lost_data(mixed):
    for _ in range(20):
        for gateway in mixed.gateways:
            gateway.call("/pause", mode="wait")
            gateway.call("/resume")
    assert "Redis was behind" not in mixed.logs()


@pytest.mark.parametrize("index", [0, 1])
def test_a_pause_holds_every_worker_and_withdraws_every_gateway(mixed, index):
    pausing, other = mixed.gateways[index], mixed.gateways[1 - index]
    calls = one_stream_per_worker(mixed, other)
    pausing.call("/pause", mode="keep")
    generated = mixed.total("generated_tokens")
    assert [gateway.reason() for gateway in mixed.gateways] == ["paused", "paused"]
    hold(lambda: mixed.total("generated_tokens") == generated and not mixed.ready_key(), 0.3)
    other.call("/resume")
    wait_for(lambda: mixed.total("generated_tokens") > generated)
    pausing.call("/pause", mode="abort")
    assert [call.finish().terminal()["finish_reason"] for call in calls] == ["abort", "abort"]
    assert other.post(GENERATE, generate()).status_code == 503
    pausing.call("/resume")
    assert mixed.ready_key()


@pytest.mark.parametrize(("index", "version"), [(0, "v1"), (1, "v2")])
def test_an_update_commits_under_running_streams(mixed, checkpoints, index, version):
    updating, other = mixed.gateways[index], mixed.gateways[1 - index]
    calls = one_stream_per_worker(mixed, other)
    update = {"model_path": str(checkpoints[version]), "weight_version": version}
    updating.call("/update_weights_from_disk", update)
    generated = {worker: worker.stats()["generated_tokens"] for worker in mixed.workers}
    wait_for(
        lambda: all(w.stats()["generated_tokens"] > count + 2 for w, count in generated.items())
    )
    updating.call("/pause", mode="abort")
    updating.call("/resume")
    for call in calls:
        spans = call.finish().terminal()["weight_versions"]
        assert len(spans) == 2 and spans[-1]["version"] == version
        assert call.tokens() == expected_tokens(PROMPT, spans, checkpoints)


@pytest.mark.parametrize(
    ("mix", "victim"),
    [
        ("old gateways, new workers", 0),
        ("new gateways, old workers", 0),
        ("some of each", 0),
        ("some of each", 1),
    ],
)
@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGTERM])
def test_streams_fail_over(tmp_path, tiny, versions, mix, victim, stop):
    with mixed_fleet(tmp_path, tiny, versions, mix, drain_timeout=0) as fleet:
        fleet.gateway.call("/pause", mode="keep")
        calls = [
            stream(gateway, max_tokens=600) for gateway in fleet.gateways for _ in fleet.workers
        ]
        wait_for(lambda: fleet.total("waiting") == len(calls))
        assert fleet.workers[victim].stats()["waiting"]
        fleet.gateway.call("/resume")
        for call in calls:
            call.read_tokens(1)
        fleet.workers[victim].signal(stop)
        for call in calls:
            assert call.finish().tokens() == expected_tokens(PROMPT, 600)
        wait_for(
            lambda: sum(gateway.metric("tidegate_failovers_total") for gateway in fleet.gateways)
        )


@pytest.mark.parametrize(("prefill", "decode"), [("old", "new"), ("new", "old")])
def test_a_prompt_is_handed_off_between_releases(fleet, versions, prefill, decode):
    fleet.add_worker(role="prefill", environment=versions[prefill].environment)
    decoder = fleet.add_worker(role="decode", environment=versions[decode].environment)
    for version in versions.values():
        for order in ("context-first", "generation-first"):
            fleet.add_gateway(handoff_order=order, environment=version.environment)
    fleet.wait_ready(2)
    for number, gateway in enumerate(fleet.gateways, 1):
        prompt = [10 + number] * 100
        assert complete(gateway, prompt)["token_ids"] == expected_tokens(prompt, 8)
        assert decoder.metric("tidegate_handoffs_total", outcome="received") == number
    fleet.wait_clean()


@pytest.mark.slow
@pytest.mark.parametrize(("prefill", "decode"), [("old", "new"), ("new", "old")])
def test_a_window_that_the_releases_keep_differently_is_computed_again(
    fleet, versions, prefill, decode
):
    fleet.model = write_checkpoint(fleet.folder / "model", family="mistral", sliding_window=21)
    torch = {"engine": "torch", "device": "cpu", "max_model_len": 512}
    decoder = fleet.add_worker(role="decode", environment=versions[decode].environment, **torch)
    fleet.add_worker(role="prefill", environment=versions[prefill].environment, **torch)
    fleet.add_gateway()
    fleet.wait_ready(2)
    prompt = list(range(10, 110))
    tokens = complete(fleet.gateway, prompt, temperature=0)["token_ids"]
    assert decoder.metric("tidegate_handoffs_total", outcome="failed") == 1
    assert tokens == reference(fleet.model, prompt + tokens)[99:-1].argmax(1).tolist()
    fleet.wait_clean()


@pytest.mark.parametrize(("first", "second"), [("old", "new"), ("new", "old")])
def test_a_worker_copies_weights_from_a_peer_of_the_other_release(
    fleet, versions, checkpoints, first, second
):
    fleet.start(environment=versions[first].environment)
    fleet.gateway.call("/start_weight_update")
    fleet.gateway.call("/update_weights", {"update_info": {"path": str(checkpoints["v1"])}})
    # A partial update records no source, so only a peer can give these weights.
    fleet.gateway.call("/finish_weight_update", {"weight_version": "v1", "partial": True})
    fleet.add_worker(environment=versions[second].environment)
    fleet.wait_ready(2)
    fleet.workers[0].kill()
    choice = Call(fleet.gateway, GENERATE, generate()).json()["choices"][0]
    assert choice["token_ids"] == expected_tokens(
        PROMPT, [{"version": "v1", "start": 0, "end": 8}], checkpoints
    )


@pytest.mark.parametrize(("gateway", "worker"), [("old", "new"), ("new", "old")])
def test_sampling_masks_cross_a_link_between_releases(fleet, versions, gateway, worker):
    fleet.start(
        environment=versions[worker].environment,
        logprobs_mode="processed_logprobs",
        gateway={"return_sampling_mask": True, "environment": versions[gateway].environment},
    )
    assert len(complete(fleet.gateway, temperature=1, top_k=5)["sampling_mask"]) == 8


def test_a_request_that_needs_a_new_feature_passes_over_the_releases_workers(fleet, versions):
    fleet.start(environment=versions["old"].environment)
    body = {"prompt": "abc", "max_tokens": 2, "logprobs": 1, "logprob_token_ids": [9]}
    refused = fleet.gateway.post("/v1/completions", body)
    assert refused.is_error
    assert "logprob_token_ids" in refused.text

    new = fleet.add_worker()
    fleet.wait_ready(2)
    for _ in fleet.workers:
        fleet.gateway.call("/v1/completions", body)
    assert new.stats()["generated_tokens"] == 4
    fleet.wait_clean()


def test_a_push_reaches_workers_of_both_releases_through_either_gateway(mixed, checkpoints):
    from safetensors.torch import load_file

    from tidegate import TrainerClient

    for gateway, version in zip(mixed.gateways, ("v1", "v2"), strict=True):
        with TrainerClient(gateway.url, bucket_size=100_000) as trainer:
            trainer.push(load_file(checkpoints[version] / "model.safetensors").items, version)
        spans = [{"version": version, "start": 0, "end": 8}]
        for _ in mixed.workers:
            assert complete(gateway)["token_ids"] == expected_tokens(PROMPT, spans, checkpoints)


PUSH = """
import json, sys
from safetensors.torch import load_file
from tidegate import TrainerClient

url, checkpoint = sys.argv[1:]
with TrainerClient(url) as fleet:
    fleet.pause("keep")
    version = fleet.push(load_file(checkpoint + "/model.safetensors"), "v1")
    fleet.resume()
print(json.dumps(version))
"""


@pytest.mark.parametrize(("trainer", "servers"), [("old", "new"), ("new", "old")])
def test_a_trainer_pushes_to_a_fleet_of_the_other_release(
    fleet, versions, checkpoints, trainer, servers
):
    environment = versions[servers].environment
    fleet.start(environment=environment, gateway={"environment": environment})
    assert versions[trainer].evaluate(PUSH, fleet.gateway.url, checkpoints["v1"]) == "v1"
    spans = [{"version": "v1", "start": 0, "end": 8}]
    assert complete(fleet.gateway)["token_ids"] == expected_tokens(PROMPT, spans, checkpoints)
