"""The links' behaviour on a bad connection."""

import psutil
import pytest

from loadtest.harness.simulation import expected_tokens
from loadtest.harness.waiting import hold, wait_for
from tests.support.calls import GENERATE, Call, generate, stream
from tests.support.garbling_worker import GARBLED


def test_sockets_of_clients_that_left_between_requests_are_closed(fleet):
    gateway = fleet.start().gateway
    process = psutil.Process(gateway.pid)
    before = process.num_fds()
    for _ in range(30):
        assert Call(gateway, GENERATE, generate()).json()["choices"]
    wait_for(lambda: process.num_fds() <= before + 2, describe=process.num_fds)


@pytest.mark.slow
def test_gateway_that_was_frozen_still_hears_aborts(fleet):
    fleet.common["lease"] = 1
    other, sleeper = fleet.start(gateways=2).gateways
    with sleeper.frozen():
        hold(lambda: other.get("/live").is_success, 2.5)
    channel = "tidegate:default:0:abort"
    hold(lambda: fleet.redis.client.pubsub_numsub(channel)[0][1] == 2, 0.5)


def test_a_malformed_output_fails_only_its_own_request(fleet):
    fleet.start(module="tests.support.garbling_worker")
    bystander = stream(fleet.gateway, max_tokens=300).read_tokens(1)
    error = stream(fleet.gateway, [GARBLED]).finish().events[-1]["error"]
    assert "malformed" in error["message"]
    assert bystander.finish().tokens() == expected_tokens([5, 6, 7], 300)
    assert fleet.gateway.metric("tidegate_failovers_total") == 0
    fleet.wait_clean()


def test_a_command_that_the_worker_cannot_read_is_an_error_to_the_client(fleet):
    fleet.add_worker(role="prefill")
    fleet.add_worker(module="tests.support.garbling_worker")
    fleet.add_gateway()
    fleet.wait_ready(2)
    reply = fleet.gateway.post(GENERATE, generate([5] * 100))
    assert reply.status_code == 500 and "failed on this request" in reply.text
    fleet.wait_clean()
