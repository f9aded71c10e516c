"""One gateway in front of several fleets, each of which is a whole server under its prefix."""

import anthropic
import pytest
from prometheus_client.parser import text_string_to_metric_families

from loadtest.harness.waiting import wait_for
from tests.support.adapter_loads import LOAD, UNLOAD, Trainer, ask, stream_of
from tests.support.collector import attributes_of, collecting
from tidegate import TrainerClient

NO_KEY = {"authorization": ""}


@pytest.fixture(scope="module")
def collected():
    with collecting() as collected:
        yield collected


@pytest.fixture(scope="module")
def started(module_fleets, collected):
    module_fleets.add("a", enable_lora=True)
    module_fleets.add("b", enable_lora=True)
    return module_fleets.start(
        per_fleet=[
            "a:served-model-name=gpt-*",
            "a:served-model-name=both",
            "b:served-model-name=both",
        ],
        admin_key="root",
        api_key="user",
        otlp_traces_endpoint=collected.url,
        environment={"OTEL_BSP_SCHEDULE_DELAY": "50"},
    )


@pytest.fixture
def gateway(started):
    yield started.gateway
    for name in "ab":
        started[name].gateway.call("/resume")
        started[name].wait_clean()


def error_of(response):
    return response.status_code, response.json()["error"]["code"]


def answerer(server, **body):
    return server.call("/v1/completions", {"prompt": "hi", "max_tokens": 2, **body})["model"]


def test_a_body_chooses_its_fleet_by_its_model(gateway):
    assert [answerer(gateway, model=name) for name in ("a", "b", "gpt-5")] == ["a", "b", "a"]
    assert error_of(ask(gateway, "other")) == (404, "model_not_found")
    for path in ("/v1/completions", "/tokenize"):
        nameless = gateway.post(path, {"prompt": "hi"})
        assert error_of(nameless) == (400, "model_required")
        assert "'a', 'both', 'b'" in nameless.text


def test_a_prefix_has_its_own_fleets_names_and_no_others(started, gateway):
    b = started["b"].gateway
    assert answerer(b) == "b"
    assert error_of(ask(b, "a")) == (404, "model_not_found")
    assert [each["id"] for each in b.get("/v1/models").json()["data"]] == ["b", "both"]
    listed = [(each["id"], each["fleet"]) for each in gateway.get("/v1/models").json()["data"]]
    assert listed == [("a", "a"), ("both", "a"), ("b", "b"), ("both", "b")]


def test_a_name_that_two_fleets_claim_works_only_under_a_prefix(started, gateway):
    assert error_of(ask(gateway, "both")) == (400, "ambiguous_model")
    assert gateway.status()["conflicts"] == {"both": ["a", "b"]}
    assert [answerer(started[name].gateway, model="both") for name in "ab"] == ["a", "b"]


def test_every_route_is_under_a_prefix_with_the_same_rules_of_access(started, gateway):
    document = started["a"].gateway.get("/openapi.json").json()
    assert document["servers"] == [{"url": "/fleets/a"}]
    for path, operations in document["paths"].items():
        method, operation = next(iter(operations.items()))
        is_probe = operation["tags"] == ["probes"]
        known, unknown = (
            gateway.http.request(method, f"/fleets/{fleet}{path}", headers=NO_KEY)
            for fleet in ("a", "other")
        )
        assert (known.status_code, unknown.status_code) == ((200, 404) if is_probe else (401, 401))
        assert "'a'" not in unknown.text
        if operation["tags"] == ["control"]:
            as_user = {"authorization": "Bearer user"}
            assert gateway.http.request(method, f"/fleets/a{path}", headers=as_user).is_client_error
    assert error_of(gateway.get("/fleets/other/v1/models")) == (404, "fleet_not_found")
    assert gateway.get("/fleets/a/fleets/b/ready").status_code == 404


def test_anthropics_client_needs_only_another_base_url(started, gateway):
    def create(url):
        client = anthropic.Anthropic(base_url=url, api_key="user", max_retries=0)
        turns = [{"role": "user", "content": "hi"}]
        with client:
            return client.messages.create(model="claude-haiku", messages=turns, max_tokens=2)

    assert create(started["b"].gateway.url).model == "b"
    with pytest.raises(anthropic.NotFoundError) as raised:
        create(f"{gateway.url}/fleets/other")
    assert raised.value.body["error"]["type"] == "not_found_error"


def test_a_bare_call_about_one_fleet_is_refused_with_their_names(gateway):
    for call in (gateway.post("/pause"), *map(gateway.get, ["/server_info", "/tokenizer_info"])):
        assert error_of(call) == (400, "fleet_required")
        assert "a, b" in call.text


def test_one_fleets_abort_update_and_pause_leave_the_other_running(started, gateway, checkpoints):
    a, b = started["a"].gateway, started["b"].gateway
    with stream_of(gateway, "a") as of_a, stream_of(gateway, "b") as of_b:
        assert a.status()["gateway_requests"] == 1
        a.call("/abort_requests")
        assert of_a.finish().terminal()["finish_reason"] == "abort"
        update = {"model_path": str(checkpoints["v1"]), "weight_version": "v1"}
        a.call("/update_weights_from_disk", update)
        TrainerClient(a.url, admin_key="root").pause()
        assert (a.reason(), b.reason(), gateway.reason()) == ("paused", None, None)
        statuses = gateway.status()["fleets"]
        assert [statuses[name]["weight_version"] for name in "ab"] == ["v1", "default"]
        assert statuses["b"]["gateway_requests"] == 1
        of_b.read_tokens(len(of_b.tokens()) + 5)
    b.call("/pause")
    assert gateway.reason() == "paused"


def test_an_adapter_cant_take_another_fleets_name(started, gateway, tmp_path, tiny):
    a, b = started["a"].gateway, started["b"].gateway
    trainer = Trainer(tmp_path, tiny)
    trainer.load(b, "gpt-tuned", "first")
    trainer.assert_serves(gateway, "gpt-tuned", "first")
    for name in ("b", "gpt-tuned"):
        refused = a.post(LOAD, trainer.save(name, "second"))
        assert error_of(refused) == (400, "bad_adapter_name")
        assert "the fleet 'b'" in refused.text
    b.call(UNLOAD, {"lora_name": "gpt-tuned"})
    assert error_of(ask(gateway, "gpt-tuned")) == (404, "model_not_found")


def test_metrics_logs_and_traces_name_the_fleet(started, gateway, collected):
    def counts():
        name = "tidegate_requests_total"
        return [gateway.metric(name, fleet=fleet, status="400") for fleet in ("a", "b", "")]

    before = counts()
    gateway.post("/v1/completions", {"model": "b", "prompt": []})
    gateway.post("/v1/completions", {"prompt": "hi"})
    assert [now - then for now, then in zip(counts(), before, strict=True)] == [0, 1, 1]
    reply = gateway.call("/v1/completions", {"model": "b", "prompt": "hi", "max_tokens": 1})

    def logged():
        return [line["fleet"] for line in gateway.events("request") if line["id"] == reply["id"]]

    def traced():
        spans = map(attributes_of, collected.spans)
        return [it["tidegate.fleet"] for it in spans if it.get("gen_ai.response.id") == reply["id"]]

    assert wait_for(logged) == wait_for(traced) == ["b"]
    assert {line["fleet"] for line in gateway.events("intent")} == {"a", "b"}


@pytest.mark.parametrize("path", ["/metrics", "/metrics/totals"])
def test_a_page_of_metrics_has_each_series_once_and_only_its_own_fleets(started, gateway, path):
    for server, fleets in [(gateway, {"a", "b"}), (started["b"].gateway, {"b"})]:
        families = list(text_string_to_metric_families(server.get(path).text))
        assert len({family.name for family in families}) == len(families)
        samples = [sample for family in families for sample in family.samples]
        assert len({(it.name, frozenset(it.labels.items())) for it in samples}) == len(samples)
        for name in ("tidegate_ready", "tidegate_requeues_total", "vllm:num_requests_running"):
            assert {it.labels["fleet"] for it in samples if it.name == name} == fleets
