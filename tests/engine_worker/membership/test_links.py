"""A worker's side of a link, driven by hand, and the links' behaviour on a bad connection."""

import json

import psutil

from loadtest.harness.simulation import expected_tokens
from loadtest.harness.waiting import hold, wait_for
from tests.support.calls import GENERATE, Call, generate, stream
from tests.support.garbling_worker import GARBLED
from tidegate.protocol import versions
from tidegate.protocol.commands import ChoiceStart, End, Submit, encode_call
from tidegate.protocol.sampling import Sampling


def test_repeated_commands_and_unknown_aborts_are_harmless(fleet):
    worker = fleet.start().workers[0]
    submit = Submit(1, [[5, 6, 7]], [ChoiceStart(2, 0, 0, [])], Sampling(4, temperature=0))
    call = encode_call(1, None, [End([2, 99], "abort"), submit])
    with Call(worker, "/links/mine") as link:
        assert link.response.status == 200
        assert [
            worker.http.post("/links/mine/commands", content=call).status_code for _ in range(2)
        ] == [204] * 2
        tokens = []
        while len(tokens) < 4:
            kind, *fields = json.loads(link.response.readline())
            tokens += [output[1] for output in fields[2]] if kind == "step" else []
    assert tokens == expected_tokens([5, 6, 7], 4) and fleet.total("generated_tokens") == 4
    wait_for(lambda: worker.http.post("/links/mine/commands", content=call).status_code == 404)


def test_sockets_of_clients_that_left_between_requests_are_closed(fleet):
    gateway = fleet.start().gateway
    process = psutil.Process(gateway.pid)
    before = process.num_fds()
    for _ in range(30):
        assert Call(gateway, GENERATE, generate()).json()["choices"]
    wait_for(lambda: process.num_fds() <= before + 2, describe=process.num_fds)


def test_gateway_that_was_frozen_still_hears_aborts(fleet):
    fleet.common["lease"] = 1
    other, sleeper = fleet.start(gateways=2).gateways
    with sleeper.frozen():
        hold(lambda: other.get("/live").is_success, 2.5)
    channel = "tidegate:default:0:abort"
    hold(lambda: fleet.redis.client.pubsub_numsub(channel)[0][1] == 2, 0.5)


def read_messages(link, until):
    """A link's lines up to the first for which `until` holds."""
    lines = [json.loads(link.response.readline())]
    while not until(lines[-1]):
        lines.append(json.loads(link.response.readline()))
    return lines


def test_a_malformed_command_fails_only_its_own_request(fleet):
    worker = fleet.start().workers[0]
    bystander = stream(fleet.gateway).read_tokens(1)

    def submit(key, prompt=(5, 6, 7), **more):
        start = {"key": key + 100, "prompt": 0, "choice": 0, "output": []}
        fields = {"key": key, "prompts": [prompt], "choices": [start], **more}
        return ["submit", fields | {"sampling": {"max_tokens": 1, "temperature": 0}}]

    commands = [submit(1, novelty=None), submit(2, [10**6]), ["dance"], submit(3), submit(3)]
    with Call(worker, "/links/mine") as link:
        assert link.response.status == 200
        call = {"number": 1, "intent": None, "commands": commands}
        assert worker.post("/links/mine/commands", call).status_code == 204
        lines = read_messages(link, until=lambda line: line[0] == "step")
        assert worker.post("/links/mine/commands", {"number": 2}).status_code == 400
    answers = [line[:2] for line in lines if line[0] in ("accepted", "refused")]
    assert answers == [["refused", 1], ["refused", 2], ["accepted", 3], ["refused", 3]]
    assert "novelty" in next(line for line in lines if line[0] == "refused")[2][1]
    assert lines[-1][3][0][:2] == [103, *expected_tokens([5, 6, 7], 1)]
    with bystander:
        bystander.read_tokens(len(bystander.tokens()) + 50)
    assert fleet.gateway.metric("tidegate_failovers_total") == 0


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


def test_a_link_opens_on_a_common_version_or_names_the_difference(fleet):
    worker = fleet.start().workers[0]
    with Call(worker, "/links/newer", headers={versions.HEADER: "1, 99"}) as link:
        assert (link.response.status, link.response.getheader(versions.HEADER)) == (200, "1")
    refused = worker.post("/links/too-new", headers={versions.HEADER: "99"})
    assert refused.status_code == 409 and "'99'" in refused.json()["error"]["message"]
