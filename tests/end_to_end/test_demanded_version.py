"""A request that demands a `weight_version` is served wholly by those weights, or gets a 409."""

import pytest

from loadtest.harness.simulation import expected_tokens
from loadtest.harness.waiting import wait_for
from tests.support.calls import ENDLESS, GENERATE, Call, generate
from tests.support.dialects import DIALECTS

BODIES = {
    **{dialect.path: dialect.body(max_tokens=4) for dialect in DIALECTS},
    GENERATE: generate(),
    "/skyrl/v1/generate": generate(),
    "/generate": {"input_ids": [5, 6, 7], "sampling_params": {"max_new_tokens": 4}},
}


@pytest.fixture(scope="module")
def started(module_fleet):
    return module_fleet.start(gateways=2)


@pytest.fixture
def shared(started, checkpoints):
    commit(started.gateway, checkpoints["v1"], "v1")
    yield started
    started.gateway.call("/resume")
    started.wait_clean()  # so the engine's work was aborted


def commit(gateway, checkpoint, label):
    update = {"model_path": str(checkpoint), "weight_version": label}
    gateway.call("/update_weights_from_disk", update)


@pytest.mark.parametrize("path", BODIES)
def test_only_the_fleets_version_is_served(shared, path):
    other = shared.gateways[1]
    assert other.post(path, BODIES[path] | {"weight_version": "v1"}).status_code == 200
    generated = shared.total("generated_tokens")
    for streaming in (False, path != "/skyrl/v1/generate"):
        refused = other.post(path, BODIES[path] | {"weight_version": "v0", "stream": streaming})
        error = refused.json()["error"]
        assert (refused.status_code, error["code"]) == (409, "wrong_weight_version")
        assert "serves 'v1'" in error["message"]
        assert refused.headers["x-should-retry"] == "false"
    assert shared.total("generated_tokens") == generated


def test_a_header_can_make_the_demand(shared, checkpoints):
    def status(header, **fields):
        headers = {"X-Tidegate-Weight-Version": header}
        reply = shared.gateway.http.post(GENERATE, json=generate() | fields, headers=headers)
        return reply.status_code

    commit(shared.gateway, checkpoints["v2"], "marée 2")
    label = "marée 2".encode()
    assert (status(label), status(label, weight_version="marée 2")) == (200, 200)
    assert status(b"v1") == 409
    assert {status(label, weight_version="v1"), status(b"\xff"), status(b"")} == {400}


@pytest.mark.parametrize("label", ["v2", "v1"], ids=["a new label", "the same label"])
def test_a_commit_in_mid_answer_ends_it_before_any_other_token(shared, checkpoints, label):
    gateway = shared.gateways[1]
    streams = [each.ask(gateway, stream=True, weight_version="v1") for each in DIALECTS]
    wholes = [each.ask(gateway, weight_version="v1") for each in DIALECTS]
    body = generate(stream=True, max_tokens=ENDLESS) | {"weight_version": "v1"}
    rollout = Call(gateway, GENERATE, body).read_tokens(2)
    wait_for(lambda: shared.total("running") == 2 * len(DIALECTS) + 1)
    commit(shared.gateway, checkpoints["v2"], label)
    for asking in streams + wholes:
        assert asking.finish().error["code"] == "wrong_weight_version"
    assert {asking.call.response.status for asking in wholes} == {409}
    assert repr(label) in rollout.finish().events[-1]["error"]["message"]
    span = {"version": "v1", "start": 0, "end": len(rollout.tokens())}
    assert rollout.tokens() == expected_tokens((5, 6, 7), [span], checkpoints)


def test_a_frozen_request_hears_of_the_commit_without_waiting_for_the_resume(shared, checkpoints):
    shared.gateway.call("/pause", mode="keep")
    held = Call(shared.gateway, GENERATE, generate() | {"weight_version": "v1"})
    wait_for(lambda: shared.total("waiting"))
    commit(shared.gateway, checkpoints["v2"], "v2")
    assert held.json()["error"]["code"] == "wrong_weight_version"


def test_a_pause_that_changes_no_weights_leaves_it_alone(shared):
    body = generate(stream=True, max_tokens=300) | {"weight_version": "v1"}
    rollout = Call(shared.gateway, GENERATE, body).read_tokens(1)
    shared.gateway.call("/pause", mode="keep")
    shared.gateway.call("/resume")
    assert rollout.finish().terminal()["finish_reason"] == "length"


def test_it_holds_across_a_hand_off(fleet):
    prefill = fleet.add_worker(role="prefill")
    fleet.add_worker(role="decode")
    fleet.add_gateway()
    fleet.wait_ready(2)
    prompt = [5] * 50
    reply = fleet.gateway.call(GENERATE, generate(prompt) | {"weight_version": "default"})
    assert reply["choices"][0]["token_ids"] == expected_tokens(prompt, 8)
    assert prefill.stats()["prefilled_tokens"] == len(prompt)
