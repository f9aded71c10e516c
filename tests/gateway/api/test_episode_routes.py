"""A trainer's calls on episodes, through gateways that follow two fleets."""

import asyncio
import http.client
import json
import logging
import socket

import httpx
import pytest

from loadtest.harness.waiting import wait_for
from tidegate import FleetError, TrainerClient

ADMIN = {"admin_key": "admin", "api_key": "user"}


@pytest.fixture(scope="module")
def started(module_fleets):
    module_fleets.add("a")
    module_fleets.add("b")
    module_fleets.add_gateway(**ADMIN)
    module_fleets.add_gateway(fleet=["b", "a"], **ADMIN)
    module_fleets.wait_ready()
    return module_fleets


def begin(gateway, headers=None, **terms):
    reply = gateway.post("/episodes", terms, headers=headers)
    assert reply.status_code == 200, reply.text
    return reply.json()


def error_of(reply):
    return reply.status_code, reply.json()["error"]["code"]


def test_any_gateway_finds_an_episode_by_its_id_alone(started):
    one, other = started.gateways
    assert error_of(one.post("/episodes", {})) == (400, "fleet_required")
    id = begin(one, model="b")["id"]
    path = f"/episodes/{id}"
    empty = {"output_tokens": 0, "reached_limit": None, "trajectories": [], "left_out": []}
    assert other.http.get(path).json() == {"id": id, "model": "b", **empty}
    assert other.http.get(f"/fleets/b{path}").status_code == 200
    assert error_of(other.http.delete(f"/fleets/a{path}")) == (404, "episode_not_found")
    assert other.http.delete(path).json() == {"id": id, "deleted": True}
    assert error_of(one.http.get(path)) == (404, "episode_not_found")
    assert error_of(one.http.delete(path)) == (404, "episode_not_found")


def test_only_the_admin_key_begins_reads_or_ends_one(started):
    id = begin(started["a"].gateway)["id"]
    for key in ("", "user", id):
        headers = {"x-api-key": key}
        for method, path in (("POST", ""), ("GET", f"/{id}"), ("DELETE", f"/{id}")):
            url = f"{started['a'].gateway.url}/episodes{path}"
            assert httpx.request(method, url, headers=headers, trust_env=False).status_code == 401


@pytest.mark.parametrize(
    ("headers", "start"),
    [
        ({"host": "inner:8000"}, "http://inner:8000"),
        ({"host": "outer", "x-forwarded-proto": "https"}, "https://outer"),
        ({"x-forwarded-host": "outer:81, mid", "x-forwarded-prefix": "/ml/"}, "http://outer:81/ml"),
        ({"forwarded": 'for=x;Proto=https;host="[::1]:9", host=mid'}, "https://[::1]:9"),
        ({"host": "inner", "x-forwarded-host": "a/b c", "x-forwarded-prefix": "?"}, "http://inner"),
    ],
)
def test_the_base_url_is_the_one_that_the_caller_used(started, headers, start):
    episode = begin(started["a"].gateway, headers)
    assert episode["base_url"] == f"{start}/fleets/a/episodes/{episode['id']}/v1"


@pytest.mark.parametrize(
    ("terms", "param"),
    [
        ({"temperature": 1}, "temperature"),
        ({"sampling": {"temprature": 1}}, "sampling.temprature"),
        ({"sampling": {"top_p": 2}}, "sampling.top_p"),
        ({"token_budget": 0}, "token_budget"),
        ({"token_budget": 2**63}, "token_budget"),
        ({"time_limit": "1m"}, "time_limit"),
        ({"model": "b"}, "model"),
    ],
)
def test_bad_terms_are_refused_by_name(started, terms, param):
    reply = started["a"].gateway.post("/episodes", terms)
    assert reply.is_client_error and reply.json()["error"]["param"] == param


def test_the_id_is_in_no_error_log_metric_or_key(started):
    gateway = started.gateway
    id = begin(gateway, model="a")["id"]
    paths = [f"/episodes/{id}{rest}" for rest in ("/", "/v2", "/v1/x", "/v1/chat/completions")]
    paths += [f"/episodes/{id}", f"/fleets/c/episodes/{id}", f"/{'x' * 160}/episodes/{id}"]
    seen = [gateway.http.put(path).text for path in paths]
    seen += [gateway.http.put(path, headers={"authorization": ""}).text for path in paths]
    seen.append(gateway.http.get(f"/episodes/{id}?{id}=1").text)
    seen.append(gateway.http.get("/last").text)
    wait_for(lambda: "/last" in gateway.output())
    seen += [gateway.output(), gateway.http.get("/metrics").text, str(started.redis.client.keys())]
    assert id[11:23] not in "".join(seen)


@pytest.mark.parametrize("prefix", ["", "/fleets/c"])
def test_a_made_up_id_is_refused_before_its_body_is_read(started, prefix):
    id = begin(started["a"].gateway)["id"][:-32] + "0" * 32
    head = f"POST {prefix}/episodes/{id}/v1/chat/completions HTTP/1.1\r\nhost: x\r\n"
    with socket.create_connection(("127.0.0.1", started.gateway.port), timeout=3) as client:
        client.sendall(f"{head}content-length: 1000000\r\n\r\n".encode())
        reply = http.client.HTTPResponse(client)
        reply.begin()
        assert (reply.status, json.load(reply)["error"]["code"]) == (404, "episode_not_found")


def test_a_response_is_found_whichever_fleet_made_it(started):
    one, other = started.gateways
    short = {"input": "a", "max_output_tokens": 2}
    made = [one.post("/v1/responses", short | {"model": name}).json() for name in "bab"]
    for response in made:
        assert other.http.get(f"/v1/responses/{response['id']}").json() == response
    items = [{"type": "item_reference", "id": each["output"][0]["id"]} for each in made]
    turn = {"model": "a", "previous_response_id": made[0]["id"], "max_output_tokens": 2}
    turn["input"] = [*items, {"role": "user", "content": "b"}]
    assert other.post("/v1/responses", turn).status_code == 200
    assert other.http.delete(f"/v1/responses/{made[0]['id']}").status_code == 200
    assert one.http.get(f"/v1/responses/{made[0]['id']}").status_code == 404

    for name in "ab":  # the later replaces the earlier
        one.post("/v1/responses", short | {"model": name, "request_id": "mine"})
        assert other.http.get("/v1/responses/mine").json()["model"] == name


async def test_a_client_runs_many_episodes_at_once_and_leaves_none(started, caplog):
    caplog.set_level(logging.INFO, "httpx")
    before = started.redis.client.keys("tidegate:b:episodes:*:episode-*")
    with TrainerClient(started["b"].gateway.url, admin_key="admin") as client:

        async def run():
            async with client.episode(sampling={"temperature": 1}) as episode:
                assert await episode.atrajectories() == []
                return episode

        episodes = await asyncio.gather(*(run() for _ in range(16)))
        with pytest.raises(KeyError), client.episode(token_budget=5) as episode:
            assert episode.base_url == f"{started['b'].gateway.url}/episodes/{episode.id}/v1"
            raise KeyError
        with pytest.raises(FleetError, match="no such episode"):
            episode.read()
        episode.close()
    assert len({each.id for each in episodes}) == 16
    assert "/episodes/<id>" in caplog.text and episode.id not in caplog.text
    assert set(started.redis.client.keys("tidegate:b:episodes:*:episode-*")) == set(before)


async def test_deleting_an_episode_aborts_its_calls_on_every_gateway_and_no_others(started):
    fleet = started["a"]
    ended, other = (begin(fleet.gateway)["id"] for _ in range(2))
    body = {"messages": [{"role": "user", "content": "a"}], "ignore_eos": True}
    async with httpx.AsyncClient(trust_env=False, timeout=60) as agent:

        def ask(gateway, id):
            url = f"{gateway.url}/episodes/{id}/v1/chat/completions"
            return asyncio.create_task(agent.post(url, json=body))

        calls = [ask(gateway, ended) for gateway in started.gateways]
        unrelated = ask(started.gateway, other)
        await asyncio.to_thread(wait_for, lambda: fleet.total("running") == 3)
        assert started.gateway.http.delete(f"/episodes/{ended}").is_success
        assert all(reply.is_client_error for reply in await asyncio.gather(*calls))

        assert fleet.gateway.call("/delete_unused_episodes", {"seconds": 3600})["deleted"] == 0
        wait_for(lambda: fleet.total("running") == 1)
        assert fleet.gateway.call("/delete_unused_episodes", {"seconds": 0})["deleted"] >= 1
        assert (await unrelated).is_client_error
    assert started.redis.client.keys("tidegate:a:episodes:*") == []
