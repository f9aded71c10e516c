"""Aliases, x-api-key, other sites' pages, and the record of refusals."""

import argparse

import httpx
import pytest

from gateway.settings import GatewaySettings
from loadtest.harness.checkpoints import CHAT_TEMPLATE, write_checkpoint
from loadtest.harness.waiting import wait_for
from tests.support.dialects import DIALECTS
from tidegate.runtime.settings import add_flags, as_environment, read_settings
from tidegate.runtime.worker_settings import WorkerSettings

CHAT = "/v1/chat/completions"
SITE = "https://app.example"
KEY = {"x-api-key": "api-secret"}
QUOTING_TEMPLATE = (
    "{% if 'secret' in messages[0].content %}{{ raise_exception(messages[0].content) }}{% endif %}"
) + CHAT_TEMPLATE
every_dialect = pytest.mark.parametrize("dialect", DIALECTS, ids=repr)


@pytest.fixture(scope="module")
def started(module_fleet):
    module_fleet.model = write_checkpoint(
        module_fleet.folder / "model", chat_template=QUOTING_TEMPLATE
    )
    module_fleet.common["served_model_name"] = '["tiny", "gpt-5", "claude-tide", "o*-mini"]'
    module_fleet.add_gateway(api_key="api-secret", admin_key="admin-secret", allowed_origins=SITE)
    module_fleet.add_gateway(allowed_origins=SITE)
    return module_fleet.start(gateways=0, step_ms=0)


@pytest.fixture(scope="module")
def stranger(started):
    """A client that shows no key unless it is given one."""
    with httpx.Client(base_url=started.gateway.url, trust_env=False, verify=False) as client:
        yield client


def preflight(client, path, origin):
    headers = {
        "origin": origin,
        "access-control-request-method": "POST",
        "access-control-request-headers": "authorization,x-stainless-os",
    }
    return client.options(path, headers=headers)


def read_flags(settings_class, *flags):
    parser = argparse.ArgumentParser()
    add_flags(parser, settings_class)
    return read_settings(settings_class, parser, parser.parse_args(flags))


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("runs/lr=1e-5,seed=1", ("runs/lr=1e-5,seed=1",)),
        ("[new] policy", ("[new] policy",)),
        ('["a,b", "é"]', ("a,b", "é")),
    ],
)
def test_only_a_json_list_gives_aliases(text, names):
    settings = read_flags(GatewaySettings, "--served-model-name", text)
    assert settings.served_model_name == names
    assert read_flags(WorkerSettings, "--served-model-name", text).served_model_name == names[0]
    for_a_child = as_environment(settings)["TIDEGATE_SERVED_MODEL_NAME"]
    assert read_flags(GatewaySettings, "--served-model-name", for_a_child) == settings


@pytest.mark.parametrize("text", ['["a", "b"', '["a", ""]', '["a", 1]'])
def test_a_bad_list_of_names_is_refused_at_the_start(text, capsys):
    with pytest.raises(SystemExit):
        read_flags(GatewaySettings, "--served-model-name", text)
    assert "--served-model-name: expected a name, or a JSON list" in capsys.readouterr().err


@every_dialect
def test_an_alias_is_answered_under_the_first_name(started, dialect):
    for alias in ("gpt-5", "claude-tide", "o4-mini"):
        reply = started.gateway.call(dialect.path, dialect.body(model=alias, max_tokens=1))
        assert reply["model"] == "tiny"


@pytest.mark.parametrize(
    "name", ["o4-mini-high", "O4-mini", "gpt-51", "claude-opus", "o" * 300 + "-mini"]
)
def test_a_name_that_no_alias_matches_whole_is_a_404_that_lists_them(started, name):
    reply = started.gateway.post("/tokenize", {"model": name, "prompt": "a"})
    assert reply.status_code == 404
    assert "'tiny', 'gpt-5', 'claude-tide', 'o*-mini'" in reply.json()["error"]["message"]


def test_aliases_are_listed_as_models(started):
    listed = started.gateway.get("/v1/models").json()["data"]
    assert [model["id"] for model in listed] == ["tiny", "gpt-5", "claude-tide"]
    assert started.gateway.get("/v1/models/gpt-5").json() == listed[1]
    assert started.gateway.call("/tokenize", {"model": "gpt-5", "prompt": "a"})["count"] == 1


@every_dialect
def test_the_key_may_be_in_x_api_key(stranger, dialect):
    def status(headers):
        body = dialect.body(max_tokens=1)
        return stranger.post(dialect.path, json=body, headers=headers).status_code

    assert status(KEY) == 200
    assert status(KEY | {"authorization": "Bearer other"}) == 200
    assert status({"x-api-key": "other"}) == status({"x-api-key": ""}) == 401


def test_the_api_key_in_x_api_key_opens_no_control_route(stranger):
    assert stranger.get("/status", headers=KEY).status_code == 401


@pytest.mark.parametrize("path", ["/pause%0A", "/pause%0D%0A", "/pause/", "//pause", "/pause%00"])
def test_a_path_that_is_nearly_a_control_routes_is_no_route(started, stranger, path):
    assert stranger.post(f"{started.gateway.url}{path}", headers=KEY).status_code == 404
    assert started.gateway.status()["pause"] is None


def test_a_path_that_is_nearly_an_open_routes_is_not_open(stranger):
    assert stranger.get("/metrics%0A").status_code == 401
    assert preflight(stranger, f"{CHAT}%0A", SITE).status_code == 403


@every_dialect
def test_an_allowed_site_passes_its_preflight_and_reads_streams_and_errors(stranger, dialect):
    passed = preflight(stranger, dialect.path, SITE)
    assert passed.status_code == 200
    assert passed.headers["access-control-allow-headers"] == "authorization,x-stainless-os"
    body = dialect.body(max_tokens=1, stream=True)
    streamed = stranger.post(dialect.path, json=body, headers=KEY | {"origin": SITE})
    keyless = stranger.post(dialect.path, json=body, headers={"origin": SITE})
    assert (streamed.status_code, keyless.status_code) == (200, 401)
    for response in (passed, streamed, keyless):
        assert response.headers["access-control-allow-origin"] == SITE
        assert response.headers["vary"] == "origin"


@pytest.mark.parametrize(
    ("path", "origin"),
    [(CHAT, "https://other.example"), (CHAT, "null"), ("/pause", SITE), ("/metrics", SITE)],
)
def test_no_other_site_or_route_passes_a_preflight(stranger, path, origin):
    refused = preflight(stranger, path, origin)
    assert refused.status_code == 403
    assert "--allowed-origins" in refused.json()["error"]["message"]
    assert "access-control-allow-origin" not in refused.headers


def test_a_post_with_a_preflights_headers_still_needs_the_key(stranger):
    headers = {"origin": SITE, "access-control-request-method": "POST"}
    assert stranger.post(CHAT, headers=headers).status_code == 401


def test_a_keyless_gateway_lets_an_allowed_site_call_inference_only(started):
    keyless = started.gateways[1]
    page = {"origin": SITE, "sec-fetch-site": "cross-site"}
    assert keyless.get("/v1/models/tiny", headers=page).status_code == 200
    assert keyless.post("/pause", headers=page).status_code == 403
    assert keyless.get("/v1/models", headers={"origin": "https://other.example"}).status_code == 403


def read_origins(text):
    return read_flags(GatewaySettings, "--allowed-origins", text)


@pytest.mark.parametrize(
    ("text", "origins"),
    [
        ("*", ("*",)),
        ("https://App.example/, http://[::1]:3000", (SITE, "http://[::1]:3000")),
        ('["https://app.example:443", "http://localhost:80"]', (SITE, "http://localhost")),
        ("[]", ()),
    ],
)
def test_origins_are_read_as_a_browser_spells_them(text, origins):
    settings = read_origins(text)
    assert settings.allowed_origins == origins
    for_a_child = as_environment(settings)["TIDEGATE_ALLOWED_ORIGINS"]
    assert read_origins(for_a_child).allowed_origins == origins


@pytest.mark.parametrize("text", ["app.example", "https://*.example", f"{SITE}/chat", "null"])
def test_what_no_browser_sends_as_an_origin_is_refused_at_the_start(text, capsys):
    with pytest.raises(SystemExit):
        read_origins(text)
    assert "--allowed-origins: expected * or origins" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("path", "body", "headers", "status", "label", "words"),
    [
        (CHAT, {}, {"x-api-key": "wrong-secret"}, 401, "invalid_api_key", "needs a key"),
        ("/v1/moderations", {}, KEY, 404, "not_found", "/v1/moderations"),
        ("/v1/responses", {"input": "a", "model": "b"}, KEY, 404, "model_not_found", "'b'"),
        ("/v1/messages", {"messages": []}, KEY, 400, "bad_request", "messages:"),
        ("/tokenize", {}, KEY, 400, "bad_request", "prompt:"),
        (
            CHAT,
            {"messages": [{"role": "user", "content": "prompt-secret"}]},
            KEY,
            400,
            "bad_request",
            "template refused",
        ),
    ],
)
def test_a_refusal_is_counted_and_logged_once_with_its_cause_and_no_secret(
    started, stranger, path, body, headers, status, label, words
):
    gateway = started.gateway
    series = {"status": str(status), "cause": label}
    before = gateway.metric("tidegate_refusals_total", **series)
    id = stranger.post(path, json=body, headers=headers).headers["x-request-id"]
    assert gateway.metric("tidegate_refusals_total", **series) == before + 1
    (line,) = wait_for(lambda: [line for line in gateway.records() if line.get("request_id") == id])
    assert (line["route"], line["status"]) == (path, status)
    assert words in line["cause"]
    assert "secret" not in gateway.output()
