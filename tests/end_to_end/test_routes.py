"""Routes, and callers that are limited to some models, through two gateways."""

import itertools
import json
import re
import signal
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from loadtest.harness.adapters import write_adapter
from loadtest.harness.checkpoints import write_checkpoint
from loadtest.harness.waiting import wait_for
from tests.support.calls import GENERATE, Call, generate
from tests.support.dialects import DIALECTS
from tests.support.pooling_models import write_classifier, write_embedder

pytestmark = pytest.mark.slow

KEYS = """
callers.only-old = { keys = ["sk-old"], models = ["stable"] }
callers.only-tuned = { keys = ["sk-tuned"], models = ["tun*"] }
callers.nothing = { keys = ["sk-nothing"], models = ["chat"] }
"""
CHAT = "/v1/chat/completions"
MESSAGES = [{"role": "user", "content": "a"}]
BODIES = {
    CHAT: {"messages": MESSAGES, "max_tokens": 3},
    "/v1/messages": {"messages": MESSAGES, "max_tokens": 3},
    "/v1/completions": {"prompt": "a", "max_tokens": 3},
    "/v1/responses": {"input": "a", "max_output_tokens": 3},
}
USERS = [f"user-{number}" for number in range(40)]


@pytest.fixture(scope="module")
def started(module_fleets, tmp_path_factory, tiny):
    """`other` has another vocabulary and a shorter context. `new` has its file in another form."""
    folder = tmp_path_factory.mktemp("routes")
    for name in ("new", "other"):
        path = write_checkpoint(folder / name) / "tokenizer.json"
        tokenizer = json.loads(path.read_text())
        if name == "other":
            vocabulary = tokenizer["model"]["vocab"]
            vocabulary["x"], vocabulary["y"] = vocabulary["y"], vocabulary["x"]
        path.write_text(json.dumps(tokenizer, indent=3))
    (folder / "keys.toml").write_text(KEYS)
    module_fleets.add("old", enable_lora=True, step_ms=0)
    module_fleets.add("new", folder / "new", step_ms=0)
    module_fleets.add("other", folder / "other", step_ms=0, max_model_len=64)
    flags = {
        "admin_key": "sk-admin",
        "keys_file": folder / "keys.toml",
        "per_fleet": ["old:served-model-name=stable", "old:served-model-name=gpt-*"],
    }
    module_fleets.add_gateway(**flags)
    module_fleets.add_gateway(fleet=["other", "new", "old"], **flags)
    module_fleets.wait_ready()
    module_fleets.adapter = write_adapter(folder / "adapter", tiny)
    for name in ("tuned", "private"):
        load(module_fleets, name)
    return module_fleets


@pytest.fixture
def shared(started):
    yield started
    for name in ("old", "new"):
        started[name].gateway.call("/resume")
    for route in started.gateway.get("/routes").json()["routes"]:
        started.gateway.http.delete(f"/routes/{route['name']}")
    started.wait_ready()
    assert "Traceback" not in started.logs()


def load(fleets, name):
    body = {"lora_name": name, "lora_path": str(fleets.adapter)}
    fleets["old"].gateway.call("/load_lora_adapter", body)


def try_put(gateway, name, **weights):
    return gateway.http.put(f"/routes/{name}", json={"models": weights})


def put(gateway, name="chat", **weights):
    reply = try_put(gateway, name, **weights)
    assert reply.status_code == 200, reply.text
    return reply.json()


def ask(gateway, model="chat", key="sk-admin", **fields):
    body = {"model": model, "messages": MESSAGES, "max_tokens": 1, **fields}
    return gateway.post(CHAT, body, headers=bearer(key))


def who(gateway, model="chat", **fields):
    reply = ask(gateway, model, **fields)
    assert reply.status_code == 200, reply.text
    return reply.json()["model"]


def sides(gateway, model="chat", **fields):
    return {user: who(gateway, model, user=user, **fields) for user in USERS}


def bearer(key):
    return {"authorization": f"Bearer {key}"}


def listed(gateway, key="sk-admin"):
    return [each["id"] for each in gateway.get("/v1/models", headers=bearer(key)).json()["data"]]


@contextmanager
def under_load(gateways, stream=(False, True)):
    """Gives a function that waits for answers. A request that fails fails the test."""

    def keep_asking(gateway, streams):
        for path, body in itertools.cycle(BODIES.items()):
            if done.is_set():
                return
            reply = gateway.post(path, body | {"model": "chat", "stream": streams})
            assert reply.status_code == 200, reply.text
            assert not re.search(r'"error":\{|"abort"', reply.text), reply.text
            [model] = set(re.findall(r'"model":"(\w+)"', reply.text))
            answered.append(model)

    def wait(count):
        """Gives who answered that many requests, all begun after this call."""
        start = len(answered) + len(clients)
        wait_for(lambda: len(answered) >= start + count or any(each.done() for each in clients))
        return Counter(answered[start:])

    answered = []
    done = threading.Event()
    with ThreadPoolExecutor(4) as threads:
        clients = [threads.submit(keep_asking, each, way) for each in gateways for way in stream]
        try:
            yield wait
        finally:
            done.set()
            for client in clients:
                client.result()


def test_a_canary_goes_from_5_to_100_percent_and_back_under_load(shared):
    first, second = shared.gateways
    put(first, old=95, new=5)
    with under_load(shared.gateways) as answers:
        at_first = answers(200)
        assert at_first["old"] > 3 * at_first["new"]
        put(second, old=50, new=50)
        assert set(answers(40)) == {"old", "new"}
        put(first, old=0, new=100)
        assert {who(each) for each in shared.gateways * 3} == {"new"}
        assert answers(40)["new"] >= 36
        put(second, old=95, new=5)
        answers(20)
        put(first, old=100, new=0)
        assert {who(each) for each in shared.gateways * 3} == {"old"}
        assert answers(40)["old"] >= 36


def test_a_user_keeps_its_side_on_every_gateway_and_moves_only_to_the_one_that_grew(shared):
    first, second = shared.gateways
    put(first, old=80, new=20)
    before = sides(second)
    assert sides(first) == before
    put(second, old=40, new=60)
    moves = {(before[user], side) for user, side in sides(first).items()}
    assert moves == {("old", "old"), ("old", "new"), ("new", "new")}
    put(first, old=80, new=20)
    for user in USERS[:15]:
        assert who(first, safety_identifier=user) == before[user]
        assert who(second, prompt_cache_key=user) == before[user]
        body = {"model": "chat", "max_tokens": 1, "messages": MESSAGES}
        reply = first.call("/v1/messages", body | {"metadata": {"user_id": user}})
        assert reply["model"] == before[user]


def test_a_stored_conversation_keeps_its_side_until_that_has_no_weight(shared):
    def turn(gateway, **fields):
        body = {"model": "chat", "input": "a", "max_output_tokens": 2, "ignore_eos": True}
        return gateway.call("/v1/responses", body | fields)

    first, second = shared.gateways
    put(first, stable=1, tuned=1, new=1)
    begun = [turn(first) for _ in range(20)]
    assert len({each["model"] for each in begun}) > 1
    for reply in begun:
        items = [{"type": "item_reference", "id": reply["output"][0]["id"]}, *MESSAGES]
        assert turn(second, input=items)["model"] == reply["model"]
    put(first, stable=1, tuned=1, new=1000)
    for reply in begun:
        assert turn(second, previous_response_id=reply["id"], user="u")["model"] == reply["model"]
    put(first, stable=0, tuned=0, new=1)
    assert {turn(second, previous_response_id=each["id"])["model"] for each in begun} == {"new"}


def test_the_routes_for_trainers_say_who_answered(shared):
    gateway = shared.gateway
    put(gateway, tuned=1)
    for path in (GENERATE, "/skyrl/v1/generate"):
        assert gateway.call(path, generate() | {"model": "chat"})["model"] == "tuned"
    body = {"model": "chat", "text": "a", "sampling_params": {"max_new_tokens": 1}}
    assert gateway.call("/generate", body)["meta_info"]["model"] == "tuned"
    put(gateway, new=1)
    assert gateway.call(f"{CHAT}/render", {"model": "chat", "messages": MESSAGES})["model"] == "new"


def test_routes_are_listed_read_and_deleted(shared):
    first, second = shared.gateways
    made = put(first, "team/chat", other=1, tuned=3)
    assert made == {
        "name": "team/chat",
        "models": {"other": 1, "tuned": 3},
        "sides": [
            {"model": "other", "share": 0.25, "state": "ready"},
            {"model": "tuned", "share": 0.75, "state": "ready"},
        ],
    }
    assert second.get("/routes/team%2Fchat").json() == made
    assert second.get("/routes").json() == {"routes": [made]}
    assert second.status()["routes"] == shared["old"].gateway.status()["routes"] == [made]
    assert listed(second)[-1] == "team/chat"
    assert second.get("/v1/models/team/chat").json()["max_model_len"] == 64
    for method in ("GET", "PUT", "DELETE"):
        reply = first.http.request(method, "/routes/team/chat", headers=bearer("sk-old"))
        assert reply.status_code == 401
    assert second.http.delete("/routes/team/chat").json() == {"name": "team/chat", "deleted": True}
    assert ask(first, "team/chat").status_code == 404
    assert first.http.delete("/routes/team/chat").json()["error"]["code"] == "route_not_found"
    described = first.get("/openapi.json").json()["paths"]["/routes/{name}"]
    assert set(described) == {"get", "put", "delete"}


@pytest.mark.parametrize(
    ("name", "weights", "cause"),
    [
        ("r", {"nwe": 1}, "'nwe' does not exist"),
        ("r", {"old": 1, "nwe": 0}, "'nwe' does not exist"),
        ("r", {"gpt-4": 1}, "only fits an alias's pattern"),
        ("r", {"chat": 1}, "'chat' is a route"),
        ("r", {"old": 1, "stable": 1}, "are the same model"),
        ("r", {"old": 0}, "a weight above 0"),
        ("r", {"old": -1}, "models.old"),
        ("r", {"old": "95"}, "models.old"),
        ("r", {"old": True}, "models.old"),
        ("r", {}, "models"),
        ("", {"old": 1}, "a route's name"),
        ("r%1B", {"old": 1}, "a route's name"),
    ],
)
def test_a_route_that_cant_work_is_refused(started, name, weights, cause):
    put(started.gateway, old=1)
    reply = try_put(started.gateway, name, **weights)
    assert reply.status_code == 400
    assert cause in reply.json()["error"]["message"]
    assert [each["name"] for each in started.gateway.get("/routes").json()["routes"]] == ["chat"]


def test_a_name_that_clients_already_send_can_be_canaried(shared):
    gateway = shared.gateway
    names = listed(gateway)
    put(gateway, "old", old=1, new=1)
    assert listed(gateway) == names
    assert set(sides(gateway, "old").values()) == {"old", "new"}
    put(gateway, "old", old=0, new=1)
    assert who(gateway, "old") == "new"
    # These ask for that model itself.
    assert who(gateway, "stable") == "old"
    assert who(shared["old"].gateway, "old") == "old"
    assert who(gateway, "old", weight_version="default") == "old"
    assert who(gateway, "old", lora_path="tuned") == "tuned"
    body = {"model": "old", "messages": MESSAGES, "max_tokens": 1}
    pinned = gateway.post(CHAT, body, headers={"x-tidegate-weight-version": "default"})
    assert pinned.json()["model"] == "old"
    put(gateway, old=1)
    assert ask(gateway, weight_version="default").json()["error"]["param"] == "weight_version"


def test_token_ids_never_reach_a_model_with_another_vocabulary(shared):
    gateway = shared.gateway
    calls = [
        (GENERATE, generate()),
        ("/generate", {"input_ids": [[5]], "sampling_params": {"max_new_tokens": 1}}),
        (
            "/generate",
            {"text": "a", "sampling_params": {"max_new_tokens": 1, "logit_bias": {5: 1}}},
        ),
        ("/v1/completions", {"prompt": [5], "max_tokens": 1}),
        (CHAT, {"messages": MESSAGES, "max_tokens": 1, "stop_token_ids": [5]}),
        (f"{CHAT}/render", {"messages": MESSAGES}),
        ("/tokenize", {"prompt": "a"}),
        ("/detokenize", {"tokens": [5]}),
    ]
    put(gateway, "alike", old=1, new=1)
    put(gateway, old=1, other=1)
    for path, body in calls:
        gateway.call(path, body | {"model": "alike"})
        assert "different tokenizers" in gateway.post(path, body | {"model": "chat"}).text
    put(gateway, "old", old=1, other=10_000)
    assert who(gateway, "old", user="u") == "other"
    assert who(gateway, "old", user="u", logit_bias={5: 1}) == "old"


def test_an_unloaded_side_is_left_out_and_the_route_can_still_go_back(shared):
    first, second = shared.gateways
    load(shared, "trial")
    put(second, trial=1000, new=1)
    put(second, "lone", trial=1)
    assert who(first, user="u") == "trial"
    shared["old"].gateway.call("/unload_lora_adapter", {"lora_name": "trial"})
    assert [who(each, user="u") for each in (second, first)] == ["new", "new"]
    assert "has no model that is served here" in ask(first, "lone").text
    assert put(first, trial=0, new=1)["sides"][1]["state"] == "missing"
    assert try_put(first, "chat", trial=1, new=1).status_code == 400


@pytest.mark.parametrize("mode", ["abort", "keep"])
def test_a_paused_side_yields_but_never_to_one_of_weight_0(shared, mode):
    def yields():
        return gateway.metric("tidegate_route_yields_total", route="chat", model="new")

    gateway = shared.gateway
    put(gateway, new=1000, tuned=1, other=0)
    before = yields()
    shared["new"].gateway.call("/pause", mode=mode)
    assert {who(gateway, user=user) for user in USERS[:5]} == {"tuned"}
    wait_for(lambda: yields() == before + 5)
    if mode == "abort":
        shared["old"].gateway.call("/pause")
        assert ask(gateway).json()["error"]["code"] == "paused"
    shared["new"].gateway.call("/resume")
    wait_for(lambda: who(gateway, user="u") == "new")


def test_no_request_fails_while_a_side_pauses_and_resumes(shared):
    """Another gateway records each pause, so this one often chooses the side that has paused."""

    def pause_and_resume(mode, answers):
        control.call("/pause", mode=mode)
        control.call("/resume")
        answers(4)
        return len(gateway.events("trying another side of the route"))

    gateway = shared.gateway
    control = shared["new"].gateways[1]
    put(gateway, old=1, new=9)
    with under_load([gateway], [True] * 3) as answers:
        retried = max(pause_and_resume("wait", answers) for _ in range(5))
    # An `abort` pause ends a stream that has begun, with or without a route.
    with under_load([gateway], [False] * 3) as answers:
        wait_for(lambda: pause_and_resume("abort", answers) >= retried + 3)


def test_metrics_and_the_log_compare_the_sides(shared):
    def counted(name, **labels):
        return gateway.metric(f"tidegate_route_{name}", route="compared", model="other", **labels)

    gateway = shared.gateway
    put(gateway, "compared", other=1)
    usage = ask(gateway, "compared", max_tokens=3, ignore_eos=True).json()["usage"]
    too_long = [{"role": "user", "content": "a " * 100}]
    assert ask(gateway, "compared", messages=too_long).status_code == 400
    wait_for(lambda: counted("requests_total", status="400") == 1)
    assert counted("requests_total", status="200") == 1
    assert counted("first_token_seconds_count") == counted("request_seconds_count") == 1
    assert counted("tokens_total", kind="prompt") == usage["prompt_tokens"]
    assert counted("tokens_total", kind="output") == 3
    wait_for(lambda: gateway.events("request")[-1].get("model_route") == "compared")
    assert gateway.events("request")[-1]["side"] == "other"


def test_a_body_for_the_parsing_child_gets_its_side_and_its_callers_limit(shared):
    gateway = shared.gateway
    large = {"padding": "x" * 600_000}
    put(gateway, "large", old=1, other=1000)
    assert who(gateway, "large", user="u", **large) == "other"
    assert who(gateway, "large", user="u", key="sk-old", **large) == "old"
    assert ask(gateway, "large", user="u", n=10_000, **large).status_code == 400
    labels = {"route": "large", "model": "other", "status": "400"}
    wait_for(lambda: gateway.metric("tidegate_route_requests_total", **labels) == 1)


# Callers' models


def test_a_limited_caller_sees_only_its_models_and_their_routes(shared):
    gateway = shared.gateway
    put(gateway, old=1, tuned=1, new=100)
    put(gateway, "secret", new=1)
    assert listed(gateway, "sk-old") == ["old", "stable", "chat"]
    assert listed(gateway, "sk-tuned") == ["tuned", "chat"]
    for key, parent in (("sk-tuned", None), ("sk-admin", "old")):
        assert gateway.get("/v1/models/tuned", headers=bearer(key)).json()["parent"] == parent
    assert listed(gateway, "sk-nothing") == listed(shared["new"].gateway, "sk-old") == []
    assert {who(gateway, key="sk-old") for _ in range(5)} == {"old"}
    assert {who(gateway, key="sk-tuned") for _ in range(5)} == {"tuned"}
    assert "'secret' does not exist" in ask(gateway, "secret", "sk-old").text
    assert "must list the sides" in ask(gateway, "chat", "sk-nothing").text
    assert [who(gateway, name, key="sk-old") for name in ("old", "gpt-4")] == ["old", "old"]
    assert who(gateway, "old:tuned", key="sk-tuned") == "tuned"
    assert who(shared["old"].gateway, None, key="sk-tuned", lora_path="tuned") == "tuned"
    assert shared["old"].gateway.get("/tokenizer_info", headers=bearer("sk-tuned")).is_success
    # A canary that it may not use leaves it the name that it has always sent.
    put(gateway, "stable", new=1)
    assert who(gateway, "stable", key="sk-old") == "old"


@pytest.mark.parametrize(
    ("key", "prefix", "fields"),
    [
        ("sk-old", "", {"model": "new"}),
        ("sk-old", "", {"model": "unknown"}),
        ("sk-old", "", {"model": "private"}),
        ("sk-old", "", {"model": "stable:private"}),
        ("sk-old", "/fleets/old", {"model": "unknown"}),
        ("sk-old", "/fleets/new", {}),
        ("sk-tuned", "", {"model": "old"}),
        ("sk-tuned", "", {"model": "gpt-4"}),
        ("sk-tuned", "/fleets/old", {}),
        ("sk-tuned", "/fleets/old", {"model": "claude-x"}),
        ("sk-nothing", "", {"model": "old"}),
    ],
)
def test_no_path_gives_a_limited_caller_another_model_or_its_name(started, key, prefix, fields):
    chat = {"messages": MESSAGES, "max_tokens": 1}
    calls = [
        *((dialect.path, dialect.body(max_tokens=1)) for dialect in DIALECTS),
        *((path, chat) for path in (f"{CHAT}/render", "/v1/messages/count_tokens")),
        *((path, generate()) for path in (GENERATE, "/skyrl/v1/generate")),
        ("/generate", {"text": "a"}),
        ("/tokenize", {"prompt": "a"}),
        ("/detokenize", {"tokens": [5]}),
        ("/v1/responses/input_tokens", {"input": "a"}),
        ("/v1/embeddings", {"input": "a"}),
        ("/v1/rerank", {"query": "a", "documents": ["b"]}),
    ]
    gateway = started.gateway
    replies = [
        gateway.post(prefix + path, body | fields, headers=bearer(key)) for path, body in calls
    ]
    if "model" in fields:
        replies.append(gateway.get(f"{prefix}/v1/models/{fields['model']}", headers=bearer(key)))
    for reply in replies:
        assert reply.status_code == (404 if fields else 400), reply.text
        message = reply.json()["error"]["message"].replace(repr(fields.get("model")), "")
        assert not any(name in message for name in ("new", "other", "private"))


def test_lora_path_and_the_tokenizer_are_limited_too(started):
    gateway = started["old"].gateway
    for key, model in (("sk-old", "old"), ("sk-tuned", "old"), ("sk-tuned", "tuned")):
        hidden, unknown = (ask(gateway, model, key, lora_path=name) for name in ("private", "x"))
        assert hidden.status_code == 404
        assert hidden.text.replace("'private'", "'x'") == unknown.text
    mixed = ask(gateway, "old", "sk-tuned", lora_path=["tuned", None])
    assert mixed.status_code == 400
    info = started["new"].gateway.get("/tokenizer_info", headers=bearer("sk-old"))
    assert info.status_code == 404
    assert "other" not in started.gateway.get("/tokenizer_info", headers=bearer("sk-old")).text


def test_two_fleets_of_one_model_are_told_apart_by_their_aliases(fleets):
    for name in ("blue", "green"):
        fleets.add(name, served_model_name="same", step_ms=0)
    aliases = ["blue:served-model-name=blue", "green:served-model-name=green"]
    gateway = fleets.start(per_fleet=aliases).gateway
    body = {"model": "chat", "input": "a", "max_output_tokens": 1}
    put(gateway, blue=1)
    first = gateway.call("/v1/responses", body)
    put(gateway, blue=1, green=1e9)
    second = gateway.call("/v1/responses", body | {"previous_response_id": first["id"]})
    assert [first["model"], second["model"], who(gateway, user="u")] == ["blue", "blue", "green"]


# Other tasks


def test_rerankers_may_share_a_route_but_embedders_and_mixed_kinds_may_not(fleets, tmp_path):
    fleets.add("embeds", write_embedder(tmp_path / "e"))
    fleets.add("ranks", write_classifier(tmp_path / "r"))
    fleets.add("ranks-too", tmp_path / "r")
    fleets.add("labels", write_classifier(tmp_path / "l", labels=("no", "yes")))
    gateway = fleets.start().gateway
    for name, weights, cause in [
        ("r", {"embeds": 1}, "can't be compared"),
        ("embeds", {"ranks": 1}, "can't be compared"),
        ("r", {"ranks": 1, "labels": 0}, "has the labels ['no', 'yes']"),
        ("labels", {"ranks": 1}, "'ranks' gives one score"),
    ]:
        assert cause in try_put(gateway, name, **weights).json()["error"]["message"]
    put(gateway, "r", **{"ranks": 1, "ranks-too": 1})
    body = {"model": "r", "query": "a", "documents": ["b", "c"]}
    replies = [gateway.call("/v1/rerank", body | {"user": user}) for user in USERS[:12]]
    assert {reply["model"] for reply in replies} == {"ranks", "ranks-too"}


# Faults


def test_a_side_that_dies_with_requests_on_their_way_fails_none(fleets):
    fleets.add("old")
    [doomed] = fleets.add("new").workers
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
