"""Stored responses, as the clients of several gateways see them."""

import json

import openai
import pytest

from gateway.callers import Access, Keys
from gateway.settings import GatewaySettings
from loadtest.harness.processes import RedisServer
from loadtest.harness.waiting import wait_for

PATH = "/v1/responses"
KEYS = """
[callers.ann]
keys = ["ann", "ann-too"]
cache = "team"
[callers.bob]
keys = ["bob"]
cache = "team"
"""
SHORT = {"max_output_tokens": 4, "temperature": 0, "ignore_eos": True}


@pytest.fixture(scope="module")
def started(module_fleet):
    keys_file = module_fleet.folder / "keys.toml"
    keys_file.write_text(KEYS)
    keys = {"keys_file": keys_file, "admin_key": "admin", "max_body_size": "1MB"}
    return module_fleet.start(gateways=2, gateway=keys, step_ms=0)


def as_caller(key):
    return {"authorization": f"Bearer {key}"}


def user(text):
    return {"role": "user", "content": text}


def respond(gateway, stream=False, headers=None, **fields):
    """The response, which for a stream is its last event's."""
    reply = gateway.post(PATH, SHORT | {"input": "a", "stream": stream} | fields, headers=headers)
    assert reply.status_code == 200, reply.text
    return json.loads(reply.text.rpartition("data: ")[2])["response"] if stream else reply.json()


def prompt_of(gateway, **fields):
    return respond(gateway, return_token_ids=True, store=False, **fields)["prompt_token_ids"]


def error_of(reply):
    return reply.status_code, reply.json()["error"]["code"]


def test_the_sdk_creates_continues_counts_fetches_and_deletes(started):
    options = {"api_key": "ann", "max_retries": 0, "_strict_response_validation": True}
    one, other = (openai.OpenAI(base_url=f"{each.url}/v1", **options) for each in started.gateways)
    with one, other:
        first = one.responses.create(model="tiny", input="a", max_output_tokens=4)
        turn = {"model": "tiny", "previous_response_id": first.id, "input": "b"}
        second = other.responses.create(**turn, max_output_tokens=4)
        assert second.previous_response_id == first.id
        assert one.responses.input_tokens.count(**turn).input_tokens == second.usage.input_tokens
        assert one.responses.retrieve(second.id) == second
        other.responses.delete(second.id)
        with pytest.raises(openai.NotFoundError):
            one.responses.retrieve(second.id)


@pytest.mark.parametrize("stream", [False, True])
def test_another_gateway_has_a_response_as_soon_as_it_has_ended(started, stream):
    for _ in range(10):
        response = respond(started.gateway, stream, metadata={"a": "é\n"})
        assert response["store"]
        assert started.gateways[1].get(f"{PATH}/{response['id']}").json() == response


def test_each_way_to_go_on_makes_the_same_prompt(started):
    whole, referring, previous = [], [], None
    for turn, gateway in enumerate(started.gateways * 2):
        question = user(f"Turn {turn}")
        own = {"instructions": f"Rule {turn}"}  # which the next turn doesn't inherit
        expected = prompt_of(gateway, input=[*whole, question], **own)
        assert prompt_of(gateway, input=[*referring, question], **own) == expected
        response = respond(
            gateway, previous_response_id=previous, input=[question], return_token_ids=True, **own
        )
        assert response["prompt_token_ids"] == expected
        (item,) = response["output"]
        whole += [question, item]
        referring += [question, {"type": "item_reference" if turn else None, "id": item["id"]}]
        previous = response["id"]


def test_a_response_goes_on_after_those_that_it_came_from_are_deleted(started):
    gateway = started.gateway
    first = respond(gateway)
    second = respond(gateway, input=[user("a"), {"id": first["output"][0]["id"]}, user("b")])
    third = respond(gateway, previous_response_id=second["id"], input="c")
    before = prompt_of(gateway, previous_response_id=third["id"])
    for each in (first, second):
        assert gateway.http.delete(f"{PATH}/{each['id']}").json()["deleted"]
    assert prompt_of(gateway, previous_response_id=third["id"]) == before


def test_a_large_conversation_goes_on_through_the_parsing_child(started):
    large = user("a") | {"padding": "x" * 600_000}
    first = respond(started.gateway, input=[large])
    expected = prompt_of(started.gateway, input=[user("a"), *first["output"], user("a")])
    assert prompt_of(started.gateway, previous_response_id=first["id"]) == expected
    too_much = started.gateway.post(PATH, {"previous_response_id": first["id"], "input": [large]})
    assert too_much.status_code == 400 and "--max-body-size" in too_much.text


def test_every_id_that_cannot_be_used_gets_the_same_errors(started):
    gateway = started.gateway
    ann = as_caller("ann")

    def errors(key, response):
        id = response["id"]
        headers = as_caller(key)
        reference = [{"type": "item_reference", "id": response["output"][0]["id"]}]
        replies = [
            gateway.get(f"{PATH}/{id}", headers=headers),
            gateway.http.delete(f"{PATH}/{id}", headers=headers),
            gateway.post(PATH, SHORT | {"previous_response_id": id}, headers=headers),
            gateway.post(PATH, SHORT | {"input": reference}, headers=headers),
        ]
        return [(reply.status_code, reply.text) for reply in replies]

    unknown = errors("ann", {"id": "resp_1", "output": [{"id": "msg_1"}]})
    assert [status for status, _ in unknown] == [404, 404, 400, 400]
    anns = respond(gateway, headers=ann)
    assert errors("bob", anns) == errors("admin", anns) == unknown
    assert errors("ann", respond(gateway, headers=ann, store=False)) == unknown
    assert gateway.http.delete(f"{PATH}/{anns['id']}", headers=as_caller("ann-too")).is_success
    assert errors("ann", anns) == unknown


def test_an_id_that_a_caller_chooses_names_its_own_latest_response(started):
    gateway = started.gateway
    options = {"request_id": "run/1", "headers": as_caller("ann")}
    old = respond(gateway, **options)
    new = respond(gateway, previous_response_id="run/1", **options)
    respond(gateway, request_id="run/1", headers=as_caller("bob"))
    assert gateway.get(f"{PATH}/run/1", headers=as_caller("ann")).json() == new
    stale = {"input": [{"id": old["output"][0]["id"]}]}
    assert error_of(gateway.post(PATH, stale, headers=as_caller("ann"))) == (400, "not_found")


def add_gateway(fleet, **settings):
    gateway = fleet.add_gateway(admin_key="admin", **settings)
    fleet.wait_ready(1)
    return gateway


def test_a_flags_key_owns_its_responses_whatever_other_keys_a_gateway_has():
    def owner(key, *keys):
        settings = GatewaySettings(api_key=keys, admin_key=("admin",))
        return Keys(settings).access_of({b"x-api-key": key.encode()}).owner

    assert owner("a", "a") == owner("a", "a", "b") == owner("a", "b", "a")
    assert owner("admin", "a") == owner("admin", "a", "b")
    assert len({owner("a", "a"), owner("b", "b"), owner("admin", "a"), Access().owner}) == 4


def test_with_no_store_nothing_is_kept_and_a_demand_is_refused(started):
    gateway = add_gateway(started, no_store=True)
    response = respond(gateway)
    assert response["store"] is False
    assert started.gateway.get(f"{PATH}/{response['id']}").status_code == 404
    for fields in ({"store": True}, {"previous_response_id": respond(started.gateway)["id"]}):
        refusal = gateway.post(PATH, {"input": "a"} | fields)
        assert refusal.status_code == 400 and "--no-store" in refusal.text


def test_a_store_that_is_full_or_down_fails_only_those_who_demand_it(started, tmp_path):
    store = RedisServer(tmp_path)
    try:
        gateway = add_gateway(started, store=store.url, store_size="8kB")
        stored = respond(gateway, store=True)
        assert started.gateway.get(f"{PATH}/{stored['id']}").status_code == 404

        large = {"input": [user("a") | {"padding": "x" * 3000}]}
        assert respond(gateway, **large)["store"] is False
        assert error_of(gateway.post(PATH, large | {"store": True})) == (400, "store_full")
        # This one turns out too large only at its end.
        metadata = {str(key): "x" * 500 for key in range(4)}
        failed = respond(gateway, stream=True, store=True, metadata=metadata)
        assert (failed["status"], failed["store"]) == ("failed", False)

        store.client.config_set("maxmemory", 1)
        starved = add_gateway(started, store=store.url)
        assert respond(starved)["store"] is False  # by now it has seen how little memory is left
        demand = SHORT | {"input": "a", "store": True}
        assert error_of(starved.post(PATH, demand)) == (503, "store_unavailable")

        store.kill()
        assert error_of(starved.post(PATH, demand)) == (503, "store_unavailable")
        assert respond(gateway)["store"] is respond(gateway, stream=True)["store"] is False
        for fields in ({"store": True, "stream": True}, {"previous_response_id": stored["id"]}):
            refusal = gateway.post(PATH, SHORT | {"input": "a"} | fields)
            assert error_of(refusal) == (503, "store_unavailable")
        assert gateway.metric("tidegate_stored_responses_total", outcome="unavailable") == 3
        store.start()
        assert respond(gateway)["store"]
    finally:
        store.kill()


@pytest.mark.slow
def test_requests_pass_a_frozen_store_by_until_it_answers_again(started, tmp_path):
    store = RedisServer(tmp_path)
    try:
        gateway = add_gateway(started, store=store.url)
        assert respond(gateway)["store"]
        with store.process.frozen():
            assert respond(gateway)["store"] is False
            later = [gateway.post(PATH, SHORT | {"input": "a"}) for _ in range(5)]
            assert not any(reply.json()["store"] for reply in later)
            assert min(reply.elapsed.total_seconds() for reply in later) < 1
        wait_for(lambda: respond(gateway)["store"])
    finally:
        store.kill()
