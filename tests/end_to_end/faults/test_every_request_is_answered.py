"""Whatever raises, its request gets a reply and holds nothing, and other streams go on."""

import json
from http.client import IncompleteRead

import pytest

from loadtest.harness.fleet import Fleet
from tests.support import raising_worker as bugs
from tests.support.calls import GENERATE, Call, generate, stream


@pytest.fixture(scope="module")
def buggy(tmp_path_factory, tiny):
    """Not `module_fleet`, which allows no traceback in a log."""
    fleet = Fleet(tmp_path_factory.mktemp("fleet"), tiny, lease=30)
    try:
        yield fleet.start(module=bugs.__name__)
    finally:
        fleet.close()
        print(fleet.logs())


@pytest.fixture
def gateway(buggy):
    """Checks that another caller's stream outlives the test on the same link."""
    with stream(buggy.gateway).read_tokens(1) as bystander:
        yield buggy.gateway
        bystander.read_tokens(len(bystander.tokens()) + 5)
    buggy.wait_clean()
    assert not buggy.gateway.events("link down")


def post(gateway, tokens=(5, 6, 7), **sampling):
    return gateway.post(GENERATE, generate(tokens, **sampling), timeout=20)


def nested_schema(depth):
    return '{"type": "array", "items": ' * depth + "{}" + "}" * depth


def chain_of_references(length):
    links = {f"{index}": {"allOf": [{"$ref": f"#/$defs/{index + 1}"}]} for index in range(length)}
    return json.dumps({"$ref": "#/$defs/0", "$defs": links | {f"{length}": {"const": 1}}})


@pytest.mark.parametrize("depth", [150, 300, 2000])
def test_a_schema_in_a_string_that_is_nested_too_deep_is_a_400(gateway, depth):
    reply = post(gateway, structured_outputs={"json": nested_schema(depth)})
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, "structured_outputs")


@pytest.mark.parametrize(("length", "status"), [(500, 200), (5000, 400)])
def test_a_chain_of_references_never_kills_the_worker(gateway, length, status):
    reply = post(gateway, structured_outputs={"json": chain_of_references(length)})
    assert reply.status_code == status, reply.text


def test_a_panic_in_compiling_a_grammar_is_a_400(gateway):
    reply = post(gateway, structured_outputs={"regex": bugs.PANICS_WHEN_COMPILED})
    assert reply.status_code == 400


def test_a_panic_in_following_a_grammar_fails_only_its_request(gateway):
    reply = post(gateway, structured_outputs={"regex": bugs.PANICS_IN_A_STEP})
    assert reply.status_code == 500
    assert "the grammar can't go on" in reply.text


@pytest.mark.parametrize("outputs", [None, {"regex": "a+"}])
def test_an_exception_in_a_command_fails_only_its_request(gateway, outputs):
    reply = post(gateway, [bugs.RAISES_ON_ADMISSION], n=2, structured_outputs=outputs)
    assert reply.status_code == 500


def test_an_exception_in_taking_output_fails_only_its_request(gateway):
    assert post(gateway, [bugs.HAS_RANKS_BELOW_ZERO], logprobs=0).status_code == 500


@pytest.mark.parametrize("length", [3, 3000])
def test_an_exception_in_rendering_is_an_error_reply(gateway, length):
    prompt = [bugs.HAS_FLAWED_PROMPT_SCORES] * length
    assert post(gateway, prompt, prompt_logprobs=0).status_code == 500
    call = stream(gateway, prompt, prompt_logprobs=0, max_tokens=1).finish()
    assert call.events[-1]["error"]["type"] == "server_error"


def test_an_exception_after_the_head_has_gone_out_breaks_the_body(gateway):
    body = generate([bugs.HAS_FLAWED_PROMPT_SCORES] * 10_000, prompt_logprobs=5)
    with Call(gateway, GENERATE, body) as call, pytest.raises((IncompleteRead, ConnectionError)):
        call.response.read()
