"""A choice that has no token is labelled with the weights that it met, whatever came later."""

import pytest

from loadtest.harness.waiting import wait_for
from tests.support.calls import Call

COMPLETIONS = "/v1/completions"
SCORING = {"max_tokens": 0, "echo": True, "logprobs": 0}


def commit(fleet, checkpoints, version):
    body = {"model_path": str(checkpoints[version]), "weight_version": version}
    return Call(fleet.gateway, "/update_weights_from_disk", body)


def labels(call, streamed):
    replies = call.finish().events if streamed else [call.json()]
    return {reply["system_fingerprint"] for reply in replies}


def fleet_version(fleet):
    return fleet.gateway.status()["weight_version"]


def hold_next_step(gates):
    """Returns a wait for the step to arrive."""
    passed = gates.arrivals("step")
    gates.allow("step", passed)
    return lambda: wait_for(lambda: gates.arrivals("step") > passed)


@pytest.fixture
def at_v1(fleet, gates, checkpoints):
    fleet.common["lease"] = 30
    fleet.start(max_num_batched_tokens=32, **gates.settings)
    commit(fleet, checkpoints, "v1").json()
    return fleet


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize(("length", "label", "computed"), [(50, "v1", 50), (80, "v2", 64 + 80)])
def test_a_prompts_scores_are_all_of_the_version_that_labels_them(
    at_v1, gates, checkpoints, streamed, length, label, computed
):
    """The commit is recorded with two steps in flight. The longer prompt needs a third."""
    arrived = hold_next_step(gates)
    body = SCORING | {"prompt": [5] * length, "stream": streamed}
    if streamed:
        body["stream_options"] = {"include_usage": True}
    call = Call(at_v1.gateway, COMPLETIONS, body)
    arrived()
    with commit(at_v1, checkpoints, "v2"):
        wait_for(lambda: fleet_version(at_v1) == "v2")
        # A call of commands brings the worker the gateway's intent first.
        at_v1.gateway.post(COMPLETIONS, {"prompt": [5], "structured_outputs": {"regex": "("}})
        gates.open("step")
        assert labels(call, streamed) == {label}
    assert at_v1.total("prefilled_tokens") == computed


def test_an_abort_keeps_the_label_of_the_prefill_workers_scores(fleet, gates, checkpoints):
    fleet.common["lease"] = 30
    fleet.add_worker(role="prefill")
    fleet.add_worker(role="decode", **gates.settings)
    fleet.add_gateway()
    fleet.wait_ready(2)
    commit(fleet, checkpoints, "v1").json()
    arrived = hold_next_step(gates)
    body = SCORING | {"prompt": [5] * 50, "max_tokens": 4, "return_token_ids": True}
    call = Call(fleet.gateway, COMPLETIONS, body)
    arrived()
    with commit(fleet, checkpoints, "v2"):
        wait_for(lambda: fleet_version(fleet) == "v2")
        fleet.gateway.call("/abort_requests", {})
        reply = call.json()
        gates.open("step")
    assert len(reply["choices"][0]["logprobs"]["token_logprobs"]) == 50
    assert reply["system_fingerprint"] == "v1"
