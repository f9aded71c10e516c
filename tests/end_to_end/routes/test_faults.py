"""Routes outlast the loss of a side, of Redis and of a fleet."""

import signal

import pytest

from loadtest.harness.waiting import wait_for
from tests.end_to_end.routes.calls import CHAT, MESSAGES, put, who
from tests.support.calls import Call

pytestmark = pytest.mark.slow


def test_a_side_that_dies_with_requests_on_their_way_fails_none(fleets, gates):
    gates.allow("step", 1)
    fleets.add("old")
    [doomed] = fleets.add("new", **gates.settings).workers
    gateway = fleets.start().gateway
    put(gateway, old=1, new=1e9)
    body = {"model": "chat", "user": "u", "messages": MESSAGES, "max_tokens": 2}
    running = Call(gateway, CHAT, body | {"max_tokens": 300, "ignore_eos": True})
    fleets["new"].busy_worker()
    with doomed.frozen():
        calls = [Call(gateway, CHAT, body), Call(gateway, CHAT, body | {"stream": True})]
        gateway.get("/live")  # by when it has read the others
        doomed.kill()
    assert running.json()["model"] == calls[0].json()["model"] == "old"
    assert {event["model"] for event in calls[1].finish().events} == {"old"}
    assert who(gateway, user="u") == "old"
    wait_for(lambda: len(gateway.events("request")) == 4)
    assert {line["status"] for line in gateway.events("request")} == {200}


def test_routes_outlive_redis_and_a_deleted_one_never_comes_back(fleets):
    def names(gateway):
        return [each["name"] for each in gateway.get("/routes").json()["routes"]]

    def stored():
        return fleets.redis.client.hget("tidegate:new:routes", "table") or b""

    fleets.add("new", lease=1)
    fleets.add("old", lease=1)
    first = fleets.add_gateway(fleet=["old"], lease=1)
    wait_for(lambda: first.reason() is None)
    put(first, "kept", old=1)
    put(first, "deleted", old=1)
    assert not stored()
    sleeper = fleets.add_gateway(lease=1)  # with one more fleet
    wait_for(lambda: names(sleeper) == ["deleted", "kept"])
    with sleeper.frozen():
        late = first.http.delete("/routes/deleted")
        assert (late.status_code, late.json()["error"]["code"]) == (503, "not_confirmed")
        with first.frozen():
            fleets.redis.kill()
            fleets.redis.start()
            sleeper.signal(signal.SIGCONT)
            wait_for(lambda: b"kept" in stored())
    wait_for(lambda: names(sleeper) == ["kept"])
    assert names(first) == ["kept"]
    fleets.wait_ready()
    with fleets.redis.process.frozen():
        assert who(sleeper, "kept") == "old"
    for gateway in (first, sleeper):
        gateway.kill()
    newcomer = fleets.add_gateway(fleet=["new"], lease=1)
    wait_for(lambda: names(newcomer) == ["kept"])


def test_a_releases_routes_outlast_a_change_of_every_fleet(fleets):
    fleets.add("before", served_model_name="policy")
    first = fleets.start(routes_name="release").gateway
    put(first, policy=1)
    first.kill()
    fleets.add("after", served_model_name="policy")
    second = fleets.add_gateway(fleet=["after"], routes_name="release")
    fleets["after"].wait_ready(1)
    assert who(second) == "policy"


def test_one_fleets_unreadable_copy_costs_the_others_nothing(shared):
    first, second = shared.gateways
    redis = shared.redis.client
    put(first, old=1)
    redis.set("tidegate:new:routes", "another type")
    redis.hset("tidegate:other:routes", mapping={"digest": "d", "table": '{"format": 2}'})
    put(first, new=1)
    assert who(second) == "new"
    assert redis.hget("tidegate:other:routes", "table") == b'{"format": 2}'
    wait_for(lambda: len(second.events("skipping a copy of the routes")) == 2)
    redis.delete("tidegate:new:routes", "tidegate:other:routes")
    wait_for(lambda: redis.exists("tidegate:new:routes", "tidegate:other:routes") == 2)
