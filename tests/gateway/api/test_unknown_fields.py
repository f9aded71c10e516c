"""A field is honoured, refused, or named in a header of the reply."""

from urllib.parse import unquote

import pytest

from tests.support.calls import GENERATE, generate

CHAT = "/v1/chat/completions"
RESPONSES = "/v1/responses"
MESSAGES = "/v1/messages"
SGLANG = "/generate"
HELLO = [{"role": "user", "content": "hello"}]
BODIES = {
    CHAT: {"messages": HELLO, "max_tokens": 2},
    "/v1/completions": {"prompt": "hello", "max_tokens": 2},
    RESPONSES: {"input": HELLO, "max_output_tokens": 2},
    MESSAGES: {"messages": HELLO, "max_tokens": 2},
    GENERATE: generate(max_tokens=2),
    "/skyrl/v1/generate": generate(max_tokens=2),
    SGLANG: {"input_ids": [5, 6, 7], "sampling_params": {"max_new_tokens": 2}},
}
# A value that changes the answer elsewhere, and one that doesn't.
FOREIGN = {
    "lora_name": ("adapter", None),
    "lora": ([{"id": 0, "scale": 1}], []),
    "prompt_token_ids": ([5], None),
    "moderation": ({"model": "any"}, None),
    "prompt_logprob_start": (0, None),
    "return_hidden_states": (True, False),
    "typical_p": (0.5, 1.0),
    "repeat_penalty": (1.1, 1),
    "n_predict": (0, -1),
    "thinking_token_budget": (0, None),
    "mirostat": (2, 0),
    "do_sample": (False, True),
    "guided_json": ({}, None),
    "best_of": (3, 1),
}
every_route = pytest.mark.parametrize("path", BODIES)


@pytest.fixture
def gateway(shared_fleet):
    return shared_fleet.gateway


def placements(path, fields):
    """The body with these fields in each place that takes settings, and that place's prefix."""
    body = BODIES[path]
    yield body | fields, ""
    if "sampling_params" in body:
        yield body | {"sampling_params": body["sampling_params"] | fields}, "sampling_params."


def refused(reply):
    assert reply.status_code == 400, reply.text
    return reply.json()["error"]["param"]


def ignored(reply):
    assert reply.status_code == 200, reply.text
    header = reply.headers.get("x-tidegate-ignored-fields")
    return set(map(unquote, header.split(", "))) if header else set()


@every_route
def test_what_changes_another_servers_answer_is_refused(gateway, path):
    for name, (value, _) in FOREIGN.items():
        for body, prefix in placements(path, {name: value}):
            assert refused(gateway.post(path, body)) == prefix + name


@every_route
def test_neutral_values_pass_unremarked(gateway, path):
    for body, _ in placements(path, {name: value for name, (_, value) in FOREIGN.items()}):
        assert ignored(gateway.post(path, body)) == set()


@pytest.mark.parametrize(
    ("path", "fields", "param"),
    [
        (CHAT, {"regex": "a+"}, "regex"),
        (CHAT, {"max_new_tokens": 0}, "max_new_tokens"),
        (CHAT, {"return_sampling_mask": True}, "return_sampling_mask"),
        (CHAT, {"thinking": {"type": "disabled"}}, "thinking"),
        (CHAT, {"separate_reasoning": False}, "separate_reasoning"),
        (CHAT, {"messages": [HELLO[0] | {"prefix": True}]}, "messages[].prefix"),
        (
            CHAT,
            {"response_format": {"type": "json_object", "value": {"type": "object"}}},
            "response_format.value",
        ),
        (RESPONSES, {"reasoning": {"mode": "pro"}}, "reasoning.mode"),
        (RESPONSES, {"add_generation_prompt": False}, "add_generation_prompt"),
        (MESSAGES, {"parallel_tool_calls": False}, "parallel_tool_calls"),
        (MESSAGES, {"output_config": {"task_budget": {"total": 9}}}, "output_config.task_budget"),
        (GENERATE, generate(weight_version="v1"), "sampling_params.weight_version"),
        (SGLANG, {"sampling_params": {"seed": 0}}, "sampling_params.seed"),
        (SGLANG, {"sampling_params": {"prompt_logprobs": 0}}, "sampling_params.prompt_logprobs"),
        (SGLANG, {"temperature": 0}, "temperature"),
    ],
)
def test_a_routes_own_siblings_are_refused(gateway, path, fields, param):
    assert refused(gateway.post(path, BODIES[path] | fields)) == param


@every_route
def test_any_other_field_is_named(gateway, path):
    for streaming in (False, path != "/skyrl/v1/generate"):
        for body, prefix in placements(path, {"tide": False}):
            body |= {"stream": streaming, "stream_options": {"ebb": 1}}
            assert ignored(gateway.post(path, body)) == {f"{prefix}tide", "stream_options.ebb"}


def test_the_fields_of_responses_and_messages_that_have_no_effect_are_named(gateway):
    fields = {"truncation": "auto", "include": ["reasoning.encrypted_content"]}
    nested = {"reasoning": {"summary": "auto"}, "text": {"verbosity": "low"}}
    reply = gateway.post(RESPONSES, BODIES[RESPONSES] | fields | nested)
    assert ignored(reply) == {*fields, "reasoning.summary", "text.verbosity"}
    sent_back = {"input": [*HELLO, *reply.json()["output"], *HELLO]}
    assert ignored(gateway.post(RESPONSES, BODIES[RESPONSES] | sent_back)) == set()

    call = {"type": "tool_use", "id": "a", "name": "tide", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "a", "content": "none", "is_error": True}
    turns = [{"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
    fields = {
        "messages": HELLO + turns,
        "thinking": {"type": "enabled", "budget_tokens": 1024},
        "context_management": {"edits": []},
    }
    assert ignored(gateway.post(MESSAGES, BODIES[MESSAGES] | fields)) == {"context_management"}


def test_the_fields_that_choose_a_routes_side_are_not_named(gateway):
    fields = {"safety_identifier": "u", "prompt_cache_key": "u", "metadata": {"user_id": "u"}}
    for path in (CHAT, RESPONSES, MESSAGES):
        assert ignored(gateway.post(path, BODIES[path] | fields)) == set()
    unread = {"metadata": {"team": "a"}, "prompt_cache_key": 5}
    assert ignored(gateway.post(CHAT, BODIES[CHAT] | unread)) == set(unread)


def test_the_header_holds_any_name_and_stays_small(gateway):
    names = {"a\r\nset-cookie: b", "a, b", "marée", "100%", "\0", " "}
    reply = gateway.post(CHAT, BODIES[CHAT] | dict.fromkeys(names, 1))
    assert ignored(reply) == names
    assert "set-cookie" not in reply.headers

    many = {f"{number}{'🌊' * 100}": 1 for number in range(2000)}
    header = gateway.post(CHAT, BODIES[CHAT] | many).headers["x-tidegate-ignored-fields"]
    assert len(header) < 2000
    assert header.endswith(", (more)")
    assert refused(gateway.post(CHAT, BODIES[CHAT] | many | {"regex": "a"})) == "regex"
