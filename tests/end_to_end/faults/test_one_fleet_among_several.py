"""What goes wrong in one fleet costs the others nothing."""

import json
import subprocess
import sys

import psutil
import pytest

from loadtest.harness.checkpoints import write_checkpoint
from loadtest.harness.waiting import wait_for
from tests.support.adapter_loads import ask, stream_of
from tests.support.calls import GENERATE, Call, generate
from tidegate.runtime.shared_port import SharedPort

ENDLESS_TEMPLATE = """
{%- for message in messages %}{{ message.content }}
{%- if message.content == 'slow' %}
{%- for _ in range(99999) %}{% for _ in range(99999) %}{% endfor %}{% endfor %}
{%- endif %}{% endfor %}"""
LARGE = {"user": "x" * (1 << 20)}  # so that a child parses it


def error_of(response):
    return response.status_code, response.json()["error"]["code"]


def test_a_model_is_unready_and_not_unknown_before_its_workers_start_and_after_they_die(fleets):
    fleets.add("a", lease=1)
    b = fleets.add("b", workers=0)
    gateway = fleets.start(lease=1).gateway
    with stream_of(gateway, "a") as running:
        assert error_of(ask(gateway, "b")) == (503, "model_not_known_yet")
        assert (gateway.reason(), b.gateway.reason()) == (None, "no_workers")
        worker = b.add_worker(served_model_name="b", lease=1)
        b.wait_ready(1)
        assert ask(gateway, "b").is_success
        assert error_of(ask(gateway, "other")) == (404, "model_not_found")

        worker.kill()
        wait_for(b.gateway.reason)
        never_linked = fleets.add_gateway(lease=1)
        fleets.wait_ready()
        for each in (gateway, never_linked):
            assert error_of(ask(each, "b")) == (503, "no_workers")
            assert [model["id"] for model in each.get("/v1/models").json()["data"]] == ["a", "b"]
        running.read_tokens(len(running.tokens()) + 5)
        assert fleets["a"].gateway.status()["gateway_requests"] == 1


@pytest.mark.slow
def test_a_new_gateway_isnt_ready_until_it_has_tried_each_fleets_workers(fleets):
    fleets.add("a", lease=60)
    [slow], [dead] = (fleets.add(name, lease=60).workers for name in "bc")
    fleets.start(lease=60)
    dead.kill()
    with slow.frozen():
        gateway = fleets.add_gateway(lease=60)
        fleets["a"].wait_ready(1)
        assert gateway.reason() == "starting"
    wait_for(lambda: gateway.reason() is None)
    assert ask(gateway, "b").is_success


def test_a_fleet_whose_records_cant_be_read_is_unready_until_they_can(fleets):
    fleets.add("a")
    b = fleets.add("b", workers=0)
    gateway = fleets.start().gateway
    redis = fleets.redis.client
    for intent, cause in [(json.dumps({"format": 99}), "format 99"), ("{", "JSONDecodeError")]:
        redis.hset("tidegate:b:state", mapping={"intent": intent, "epoch": 5})
        redis.publish("tidegate:b:0:abort", "not JSON")
        assert b.gateway.reason() == "unreadable"
        assert cause in b.gateway.status()["redis_error"]
        assert error_of(b.gateway.post("/pause")) == (503, "unreadable")
        assert gateway.metric("tidegate_unready", fleet="b", reason="unreadable") == 1
        assert gateway.reason() is None
        assert ask(gateway, "a").is_success
    redis.delete("tidegate:b:state")
    assert b.gateway.reason() == "no_workers"
    logged = wait_for(lambda: gateway.events("the fleet's records can't be read"))
    assert logged[0]["fleet"] == "b"


@pytest.fixture
def slow_to_parse(fleets, tmp_path):
    fleets.add("a", write_checkpoint(tmp_path / "model", chat_template=ENDLESS_TEMPLATE))
    fleets.add("b")
    return fleets.start(parse_timeout=3600)


def test_bodies_that_are_being_parsed_are_neither_held_up_nor_aborted_by_another_fleet(
    slow_to_parse,
):
    gateway, a, b = slow_to_parse.gateway, slow_to_parse["a"].gateway, slow_to_parse["b"].gateway
    slow = {"model": "a", "messages": [{"role": "user", "content": "slow"}], **LARGE}
    with Call(gateway, "/v1/chat/completions", slow) as first:
        [child] = wait_for(psutil.Process(gateway.pid).children)
        wait_for(lambda: child.cpu_times().user > 1)
        kept, aborted = (
            Call(gateway, GENERATE, generate() | {"model": "a"} | LARGE, {"x-request-id": id})
            for id in ("kept", "aborted")
        )
        wait_for(lambda: a.status()["gateway_requests"] == 3)
        assert gateway.post(GENERATE, generate() | {"model": "b"} | LARGE).is_success
        assert b.call("/abort_requests")["aborted"] == 0
        assert a.call("/abort_requests", {"request_ids": ["aborted"]})["aborted"] == 1
        assert not (first.has_head() or kept.has_head())
    finishes = [call.json()["choices"][0]["finish_reason"] for call in (kept, aborted)]
    assert finishes == ["length", "abort"]


def test_of_the_processes_on_a_port_those_that_serve_the_most_fleets_accept(tmp_path):
    lock = str(tmp_path / "lock")
    program = f"""
from tidegate.runtime.shared_port import SharedPort
print(SharedPort({lock!r}, lambda: 2).may_accept(), flush=True)
input()"""
    own = 0
    port = SharedPort(lock, lambda: own)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", program], **pipes) as sibling:
        assert sibling.stdout.readline() == b"True\n"
        for own in (0, 1, 2, 3):
            assert port.may_accept() == (own >= 2)
        sibling.kill()
    own = 0
    assert port.may_accept()
