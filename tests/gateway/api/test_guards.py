"""Bad input, keys and limits."""

import codecs
import json
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from loadtest.harness.checkpoints import VOCAB_SIZE
from loadtest.harness.waiting import wait_for
from tests.support.calls import GENERATE, Call, generate

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
HELLO = {"messages": [{"role": "user", "content": "hello"}], "max_tokens": 5, "temperature": 0}
BASES = {CHAT: HELLO, COMPLETIONS: {"prompt": "hello"}, GENERATE: {"token_ids": [5]}}
TOOLS = [{"type": "function", "function": {"name": "f"}}]


@pytest.fixture(scope="module")
def gateway(module_fleet):
    return module_fleet.start(
        gateway={"body_timeout": 2, "max_body_size": "4MiB"}, step_ms=0, max_model_len=1000
    ).gateway


def said(response):
    assert response.status_code == 200, response.text
    return response.json()["choices"][0]["message"]["content"]


def exchange(server, data):
    """Everything that the server sends until it closes."""
    with socket.create_connection(("127.0.0.1", server.port), 20) as connection:
        connection.sendall(data)
        return b"".join(iter(lambda: connection.recv(1 << 16), b""))


@pytest.mark.parametrize(
    ("path", "fields", "param"),
    [
        *(
            (CHAT, {name: value}, name)
            for name, value in [
                ("temperature", -1),
                ("temperature", "1"),
                ("top_p", 1.5),
                ("top_k", -2),
                ("n", 0),
                ("n", 129),
                ("n", True),
                ("max_tokens", 1.5),
                ("max_tokens", 0),
                ("min_tokens", 6),
                ("seed", 2**70),
                ("stream", "true"),
                ("stop", [1]),
                ("stop", ["a"] * 33),
                ("top_logprobs", 1),
                ("prompt_logprobs", 101),
                ("repetition_penalty", 0),
                ("logit_bias", {"a": 1}),
                ("logit_bias", {str(VOCAB_SIZE): 1}),
                ("stop_token_ids", [-1]),
                ("messages", []),
                ("messages", [{"role": "user", "content": "x" * 1000}]),
                ("chat_template", "{{ 1 }}"),
                ("guided_json", {"a": 1}),
                ("bad_words", ["a"]),
                ("use_beam_search", True),
                ("best_of", 3),
                ("modalities", ["audio"]),
                ("tool_choice", "required"),
                (
                    "response_format",
                    {"type": "json_schema", "json_schema": {"schema": {"type": "tide"}}},
                ),
                ("structured_outputs", {"regex": "("}),
                ("structured_outputs", {"json": "{"}),
            ]
        ),
        (CHAT, {"tools": TOOLS, "tool_choice": {"function": {"name": "g"}}}, "tool_choice"),
        (CHAT, {"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
        (CHAT, {"messages": [{"role": "king", "content": "a"}]}, "messages[0].role"),
        (
            CHAT,
            {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
            "messages[0].content[0]",
        ),
        *(
            (COMPLETIONS, {"prompt": prompt}, "prompt")
            for prompt in [
                "",
                [],
                [[]],
                ["a", [1]],
                [VOCAB_SIZE],
                [True],
                None,
                ["a"] * 4097,
                "x" * 600_000,
            ]
        ),
        (COMPLETIONS, {"prompt": [5] * 900, "prompt_logprobs": 100, "n": 20}, "prompt_logprobs"),
        (COMPLETIONS, {"structured_outputs": {"choice": ["tide"] * 50_000}}, "structured_outputs"),
        (
            COMPLETIONS,
            {"response_format": {"type": "json_object", "schema": {"a": 1}}},
            "response_format",
        ),
        (CHAT, {"thinking_token_budget": 0}, "thinking_token_budget"),
        (GENERATE, {"max_tokens": 1}, "max_tokens"),
        (COMPLETIONS, {"suffix": "a"}, "suffix"),
        (GENERATE, {"token_ids": [-1]}, "token_ids"),
        (
            GENERATE,
            {"sampling_params": {"allowed_token_ids": [1]}},
            "sampling_params.allowed_token_ids",
        ),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_field_is_a_400_that_names_it(gateway, path, fields, param):
    response = gateway.post(path, BASES[path] | {"stream": True} | fields)
    assert response.status_code == 400, response.text
    error = response.json()["error"]
    assert (error["param"], error["type"]) == (param, "invalid_request_error") and param in error[
        "message"
    ]


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (b"", "empty"),
        (b"[]", "object"),
        (b'{"prompt": NaN}', "not valid JSON"),
        (b'{"prompt": "\\ud800"}', "not valid JSON"),
        ('{"prompt": "é"}'.encode("latin-1"), "not UTF-8"),
        (b'{"prompt": "a", "x":' + b"[" * 64 + b"]" * 64 + b"}", "deeper"),
    ],
)
def test_bad_body_is_a_400_that_names_the_cause(gateway, body, words):
    response = gateway.http.post(COMPLETIONS, content=body)
    assert response.status_code == 400 and words in response.json()["error"]["message"]


def test_tolerated_spellings_give_the_same_answer(gateway):
    expected = said(gateway.post(CHAT, HELLO))
    text = json.dumps(HELLO)
    nullable = gateway.get("/openapi.json").json()["components"]["schemas"]["ChatRequest"][
        "properties"
    ]
    for fields in [
        dict.fromkeys(nullable.keys() - HELLO.keys()),
        {
            "tools": [],
            "stop": [],
            "bad_words": [],
            "suffix": "",
            "guided_json": None,
            "top_k": -1,
            "tide": "high",
        },
        {"max_tokens": 5.0, "n": 1.0, "temperature": 1e-30, "tide": "low"},
        {"messages": [{"role": "user", "content": [{"type": "text", "text": "hello"}]}]},
    ]:
        assert said(gateway.post(CHAT, HELLO | fields)) == expected
    for body in (
        codecs.BOM_UTF8 + text.encode(),
        text.encode("utf-16"),
        text.encode() + b" " * 600_000,
    ):
        assert (
            said(gateway.http.post(CHAT, content=body, headers={"content-type": "text/plain"}))
            == expected
        )
    assert [event["field"] for event in gateway.events("ignoring an unknown field")] == ["tide"]
    clamped = gateway.call(CHAT, HELLO | {"max_tokens": 1e30})
    assert (clamped["usage"]["total_tokens"], clamped["choices"][0]["finish_reason"]) == (
        1000,
        "length",
    )


@pytest.mark.parametrize(
    ("path", "size", "status"),
    [(CHAT, 5 << 20, 413), ("/nowhere", 2 << 20, 404), ("/ready", 2 << 20, 405)],
)
@pytest.mark.parametrize("chunked", [True, False])
def test_early_refusal_of_a_large_body_does_not_hang(gateway, path, size, status, chunked):
    response = gateway.http.post(path, content=iter([b" " * size]) if chunked else b" " * size)
    assert response.status_code == status and response.json()["error"]["message"]
    assert said(gateway.post(CHAT, HELLO))


def test_announced_size_is_refused_before_the_body_and_a_slow_body_is_408(gateway):
    head = b"POST /v1/completions HTTP/1.1\r\nhost: a\r\ncontent-length: %d\r\n\r\n{"
    with ThreadPoolExecutor() as pool:
        large, slow = pool.map(lambda size: exchange(gateway, head % size), (1 << 40, 10))
    assert (large[:12], slow[:12]) == (b"HTTP/1.1 413", b"HTTP/1.1 408")


def test_http_1_0_streams_and_http_2_is_not_offered(gateway):
    body = json.dumps(generate(stream=True)).encode()
    reply = exchange(
        gateway,
        b"POST %b HTTP/1.0\r\ncontent-length: %d\r\n\r\n%b" % (GENERATE.encode(), len(body), body),
    )
    assert all(
        event.startswith(b"data: ") for event in reply.partition(b"\r\n\r\n")[2].split(b"\n\n")[:-1]
    )
    upgrade = b"GET /live HTTP/1.1\r\nhost: a\r\nconnection: upgrade, close\r\n"
    upgrade += b"upgrade: h2c\r\nhttp2-settings:\r\n\r\n"
    assert exchange(gateway, upgrade).startswith(b"HTTP/1.1 200")


@pytest.mark.alone
def test_probes_are_answered_while_a_large_body_is_read(fleet):
    gateway = fleet.start().gateway
    began = time.monotonic()
    longest = 0
    with (
        Call(gateway, COMPLETIONS, {"prompt": "a", "padding": [0.5] * 5_000_000}) as call,
        ThreadPoolExecutor() as pool,
    ):
        status = pool.submit(lambda: call.response.status)
        while not status.done():
            asked = time.monotonic()
            gateway.get("/live")
            longest = max(longest, time.monotonic() - asked)
    assert status.result() == 200 and longest < (time.monotonic() - began) / 4


def statuses(server, paths, **options):
    with httpx.Client(base_url=server.url, trust_env=False, verify=False) as client:
        return {client.request(*path.split(), **options).status_code for path in paths}


PROBES = ["GET /live", "GET /health", "GET /ping", "GET /ready", "GET /metrics"]
PROBES += ["GET /health_generate", "GET /liveness", "GET /metrics/totals"]
INFERENCE = ["GET /v1/models", "GET /openapi.json"]
CONTROL = ["GET /status", "POST /resume", "GET /server_info"]


def test_each_key_opens_its_own_routes(fleet):
    fleet.common["worker_key"] = "worker-secret"
    gateway = fleet.start(gateway={"api_key": "api-secret", "admin_key": "admin-secret"}).gateway
    document = gateway.get("/openapi.json").json()
    every = {
        f"{method.upper()} {path}"
        for path, methods in document["paths"].items()
        for method in methods
    }
    disguised = [
        "GET /live/%2e%2e/status",
        "GET /ready/",
        "GET /%73tatus",
        "GET /v1/models/x",
        "GET /nowhere",
    ]
    assert statuses(gateway, PROBES) == {200}
    assert statuses(
        gateway, [*every - {*PROBES, "POST /ping"}, *disguised], headers={"host": "a/live?"}
    ) == {401}
    api = {"headers": {"authorization": "bearer api-secret"}}
    assert (statuses(gateway, INFERENCE, **api), statuses(gateway, CONTROL, **api)) == (
        {200},
        {401},
    )
    assert statuses(gateway, INFERENCE + CONTROL, auth=("anyone", "admin-secret")) == {200}
    links = ["POST /links/a", "POST /links/a/upload"]
    assert statuses(
        fleet.workers[0], ["GET /stats", "GET /tokenizer", "GET /weights/0/a", *links]
    ) == {401}
    assert "secret" not in fleet.logs()


@pytest.mark.parametrize(
    ("settings", "status"),
    [
        ({"api_key": "a"}, 403),
        ({"host": "0.0.0.0", "api_key": "a", "insecure": True}, 403),
        ({"host": "0.0.0.0", "insecure": True}, 200),
    ],
)
def test_control_without_an_admin_key(fleet, settings, status):
    # The inherited socket is on loopback whatever --host says.
    assert fleet.add_gateway(**settings).get("/status").status_code == status


def test_worker_beyond_loopback_needs_its_key(fleet):
    worker = fleet.add_worker(host="0.0.0.0")
    wait_for(lambda: worker.popen.poll())
    assert "needs --worker-key" in worker.output()


def test_keyless_server_refuses_other_sites(gateway):
    rebound = {"host": "tide.example", "origin": "http://tide.example"}
    for headers in (
        {"origin": "https://tide.example"},
        {"origin": "null"},
        {"sec-fetch-site": "cross-site"},
        rebound,
    ):
        assert statuses(gateway, INFERENCE + CONTROL, headers=headers) == {403}
    assert statuses(
        gateway,
        INFERENCE + CONTROL,
        headers={"origin": gateway.url, "sec-fetch-site": "same-origin"},
    ) == {200}
