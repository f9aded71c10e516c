"""A request's cost on a worker follows what runs, and ends when its caller leaves."""

import json
import re
import resource
from pathlib import Path

import pytest

from loadtest.harness.simulation import expected_tokens
from loadtest.harness.waiting import wait_for
from tests.support.calls import GENERATE, Call, complete, generate, stream

COMPLETIONS = "/v1/completions"
MB = 1 << 20


@pytest.fixture(scope="module")
def capped(module_fleet):
    """Its worker may take 512 MiB beyond what it has once its grammars' threads are running."""
    module_fleet.common["lease"] = 30
    module_fleet.start(step_ms=1, max_num_batched_tokens=32_768)
    complete(module_fleet.gateway, structured_outputs={"json": {"const": "a" * 40_000}})
    pid = module_fleet.workers[0].popen.pid
    status = Path(f"/proc/{pid}/status").read_text()
    cap = (int(re.search(r"VmData:\s+(\d+) kB", status)[1]) << 10) + 512 * MB
    resource.prlimit(pid, resource.RLIMIT_DATA, (cap, cap))
    return module_fleet


def children_of(server):
    lists = Path(f"/proc/{server.popen.pid}/task").glob("*/children")
    return [pid for each in lists for pid in each.read_text().split()]


def test_a_large_grammar_for_thousands_of_choices_fits_in_memory(capped):
    schema = {"const": "a" * 240_000}
    body = {
        "prompt": ["Hi"] * 32,
        "n": 128,
        "max_tokens": 3,
        "structured_outputs": {"json": schema},
    }
    choices = capped.gateway.post(COMPLETIONS, body, timeout=120).json()["choices"]
    assert [choice["text"] for choice in choices] == ['"aa'] * 4096
    capped.wait_clean()


def test_each_prompt_of_a_large_call_gets_its_own_tokens(capped):
    prompts = [[100 + index % 7] * (4000 + index) + [5 + index] for index in range(100)]
    assert len(json.dumps(prompts, separators=(",", ":"))) > MB
    body = {"prompt": prompts, "temperature": 0, "max_tokens": 3, "return_token_ids": True}
    with stream(capped.gateway).read_tokens(1) as bystander:
        choices = capped.gateway.post(COMPLETIONS, body, timeout=120).json()["choices"]
        bystander.read_tokens(5)
    assert [each["token_ids"] for each in choices] == [expected_tokens(each, 3) for each in prompts]
    capped.wait_clean()


def test_a_slow_grammar_holds_up_no_other_and_stops_when_its_caller_leaves(capped):
    worker = capped.workers[0]
    slow = [generate(structured_outputs={"regex": letter * 100_000}) for letter in ("a?", "b?")]
    calls = [Call(capped.gateway, GENERATE, body) for body in slow]
    wait_for(lambda: len(children_of(worker)) == 2)
    assert complete(capped.gateway, structured_outputs={"regex": "a+"})["token_ids"]
    assert len(children_of(worker)) == 2
    for call in calls:
        call.hang_up()
    wait_for(lambda: not children_of(worker), seconds=10)  # each had 20 s of CPU to go
    capped.wait_clean()


def test_a_worker_reports_that_it_scores_named_tokens(capped):
    (report,) = capped.redis.client.hvals("tidegate:default:reports")
    assert "logprob_token_ids" in json.loads(report)["features"]


def test_a_stop_token_with_which_the_grammar_must_begin_is_a_400(capped):
    (brace,) = capped.gateway.call("/tokenize", {"prompt": "{"})["tokens"]
    body = generate(structured_outputs={"json_object": True}, stop_token_ids=[brace])
    reply = capped.gateway.post(GENERATE, body)
    assert reply.status_code == 400
    assert "stop_token_ids" in reply.text
