"""The kinds of tool that Codex sends, shown to a model as functions and translated back."""

import json

import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from gateway.api.dialects import responses
from tests.gateway.api.dialects.answers import call
from tests.support.scripted_model import QUESTION, published_model
from tidegate.runtime.errors import ApiError

EVENT = TypeAdapter(ResponseStreamEvent)
PATCH = '*** Begin Patch\n+print("é\\n")\n*** End Patch'
GRAMMAR = {"type": "grammar", "syntax": "lark", "definition": "start: hunk+"}
CUSTOM = {"type": "custom", "name": "apply_patch", "description": "Edits", "format": GRAMMAR}
SEARCH = {"type": "tool_search", "execution": "client", "parameters": {"type": "object"}}


def function(name, **fields):
    return {"type": "function", "name": name, "parameters": {"type": "object"}, **fields}


def namespace(name, *tools):
    return {"type": "namespace", "name": name, "description": f"All about {name}.", "tools": tools}


@pytest.fixture(scope="module")
def model():
    return published_model("qwen3")


def body(tools, *items, **fields):
    return {"dialect": responses, "input": [QUESTION, *items], "tools": tools, **fields}


def only_call(model, output, request, finish="stop"):
    """Its stream must fit the SDK's types, and end with the same item."""
    reply = model.reply(output, finish, **request)
    Response.model_validate(reply)
    events = model.chunks(output, finish, **request)
    assert [EVENT.validate_python(each).sequence_number for each in events] == [*range(len(events))]
    (item,) = reply["output"]
    ids = {"id": None, "call_id": None}
    assert events[-2]["item"] | ids == item | ids
    return item


def test_a_namespaces_call_comes_back_with_it_and_is_shown_as_it_was_written(model):
    tools = [function("get"), namespace("sea", function("get")), namespace("sky", function("get"))]
    written = call("sky__get")
    item = only_call(model, written, body(tools))
    assert (item["type"], item["namespace"], item["name"]) == ("function_call", "sky", "get")
    assert "namespace" not in only_call(model, call("get"), body(tools))
    result = {"type": "function_call_output", "call_id": item["call_id"], "output": "7"}
    prompt = model.prompt(**body(tools, item, result))
    assert written in prompt and prompt.count("All about sea.") == 1


@pytest.mark.parametrize("within", [None, "files"])
def test_a_custom_tool_is_a_function_of_one_string(model, within):
    tools = [namespace(within, CUSTOM) if within else CUSTOM]
    name = "files__apply_patch" if within else "apply_patch"
    written = call(name, json.dumps({"input": PATCH}, ensure_ascii=False))
    item = only_call(model, written, body(tools))
    assert (item["type"], item["name"], item["input"]) == ("custom_tool_call", "apply_patch", PATCH)
    assert item.get("namespace") == within
    deltas = [each.get("delta", "") for each in model.chunks(written, **body(tools))]
    assert "".join(deltas) == PATCH
    result = {"type": "custom_tool_call_output", "call_id": item["call_id"], "output": "Done"}
    prompt = model.prompt(**body(tools, item, result))
    assert written in prompt and "start: hunk+" in prompt


def test_a_custom_call_that_is_cut_short_is_not_passed_off_as_a_shorter_input(model):
    written = call("apply_patch", '{"input": "rm -r /tmp/build"}').partition("/build")[0]
    item = only_call(model, written, body([CUSTOM]), "length")
    assert (item["status"], item["input"]) == ("incomplete", '{"input": "rm -r /tmp')


def test_a_clients_search_loads_the_tools_that_it_finds(model):
    hidden = function("anchor", defer_loading=True)
    tools = [SEARCH, hidden]
    assert "anchor" not in model.prompt(**body(tools))
    item = only_call(model, call("tool_search", '{"query": "ships"}'), body(tools))
    assert (item["type"], item["arguments"]) == ("tool_search_call", {"query": "ships"})
    found = [hidden, namespace("sea", hidden)]
    result = {"type": "tool_search_output", "call_id": item["call_id"], "tools": found}
    request = body(tools, item, result)
    assert "can now be called: anchor, sea__anchor" in model.prompt(**request)
    assert only_call(model, call("sea__anchor"), request)["namespace"] == "sea"
    assert only_call(model, call("anchor"), request)["name"] == "anchor"


def test_an_item_may_bring_tools(model):
    more = {"type": "additional_tools", "role": "developer", "tools": [function("anchor")]}
    assert only_call(model, call("anchor"), body([], more))["name"] == "anchor"


def test_a_message_between_agents_is_a_users_turn(model):
    parts = [
        {"type": "input_text", "text": "From /root:"},
        {"type": "encrypted_content", "encrypted_content": "Find the tide."},
    ]
    between = {"type": "agent_message", "author": "/root", "content": parts}
    as_user = {"role": "user", "content": "From /root:\nFind the tide."}
    assert model.prompt(**body([], between)) == model.prompt(**body([], as_user))


def test_hosted_tools_are_left_out_and_named(model):
    own = function("anchor", defer_loading=True)  # which no search of ours could find
    hosted = [{"type": "web_search"}, {"type": "tool_search"}, {"type": "mcp", "headers": "secret"}]
    request = body([*hosted, own])
    assert model.prompt(**request) == model.prompt(**body([function("anchor")]))
    named = model.parse(**request).ignored_fields
    assert named[:3] == ["tools[].web_search", "tools[].tool_search", "tools[].mcp"]
    assert "secret" not in json.dumps(model.reply("No.", **request))


def test_allowed_tools_limits_the_calls_and_leaves_the_prompt_alone(model):
    tools = [function("anchor"), namespace("sea", function("get")), CUSTOM]
    allowed = [{"type": "namespace", "name": "sea"}, {"type": "custom", "name": "apply_patch"}]
    request = body(tools, tool_choice={"type": "allowed_tools", "mode": "auto", "tools": allowed})
    assert model.prompt(**request) == model.prompt(**body(tools))
    assert only_call(model, call("sea__get"), request)["name"] == "get"
    assert model.reply(call("anchor"), **request)["output"][0]["type"] == "message"


def test_a_custom_tool_can_be_forced(model):
    request = body([function("anchor"), CUSTOM], tool_choice=CUSTOM)
    assert model.may_write('[{"name": "apply_patch", "arguments": {"input": "a"}}]', **request)
    assert not model.may_write('[{"name": "anchor", "arguments": {}}]', **request)


@pytest.mark.parametrize(
    ("tools", "param"),
    [
        ([function("sea__get"), namespace("sea", function("get"))], "tools[1].tools[0]"),
        ([function("tool_search"), SEARCH], "tools[1]"),
        ([namespace("sea", namespace("sky"))], "tools[0].tools[0].type"),
        ([namespace("a" * 257)], "tools[0].name"),
        ([{"type": "functoin", "name": "get"}], "tools[0].type"),
    ],
)
def test_tools_that_cannot_be_shown_are_refused(model, tools, param):
    with pytest.raises(ApiError) as refusal:
        model.parse(**body(tools))
    assert (refusal.value.status, refusal.value.param) == (400, param)


@pytest.mark.parametrize("kind", ["input_image", "input_file"])
def test_what_a_text_model_cannot_read_is_left_out_of_a_result_but_refused_from_a_user(model, kind):
    parts = [{"type": "input_text", "text": "A chart"}, {"type": kind, "file_id": "file_1"}]
    called = {"type": "function_call", "call_id": "a", "name": "get"}
    result = {"type": "function_call_output", "call_id": "a", "output": parts}
    prompt = model.prompt(**body([function("get")], called, result))
    assert "A chart" in prompt and "left out" in prompt
    with pytest.raises(ApiError, match=r"input\[1\].content\[1\]"):
        model.parse(**body([], {"role": "user", "content": parts}))
