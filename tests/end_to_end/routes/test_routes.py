"""Routes split a name's requests among models, alike on every gateway."""

import pytest

from loadtest.harness.waiting import wait_for
from tests.end_to_end.routes.calls import (
    CHAT,
    MESSAGES,
    USERS,
    ask,
    bearer,
    listed,
    load,
    put,
    sides,
    try_put,
    under_load,
    who,
)
from tests.support.calls import GENERATE, generate
from tests.support.pooling_models import write_classifier, write_embedder

pytestmark = pytest.mark.slow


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
