"""/v1/responses, through OpenAI's SDK with strict validation."""

import itertools
import json

import openai
import pytest

from tests.gateway.api.dialects.answers import (
    ARGUMENTS,
    REPORT,
    THOUGHT,
    TWO_TURNS,
    Port,
    Report,
    call,
    thinking,
)
from tests.gateway.api.dialects.scripted_worker import FAILURE, script

PATH = "/v1/responses"
FUNCTION = {"name": "tide", "description": "Metres", "parameters": Port.model_json_schema()}
TOOLS = [{"type": "function", **FUNCTION}]
EVERYTHING = script(thinking() + "100% é🌊\n" + call() + "\n" + call(arguments='{"port": "Cork"}'))


@pytest.fixture(params=["create", "stream"])
def respond(request, openai_client):
    def streamed(**options):
        with openai_client.responses.create(model="gpt-5", stream=True, **options) as events:
            return list(events)[-1].response

    def whole(**options):
        return openai_client.responses.create(model="gpt-5", **options)

    return streamed if request.param == "stream" else whole


def test_thinking_text_and_calls_are_items_in_order(respond):
    response = respond(input=EVERYTHING, tools=TOOLS, instructions="Be brief.", metadata={"a": "b"})
    reasoning, message, *calls = response.output
    assert reasoning.content[0].text == reasoning.summary[0].text == THOUGHT
    assert message.content[0].text.strip() == "100% é🌊"
    assert [json.loads(each.arguments)["port"] for each in calls] == ["Brest", "Cork"]
    assert len({each.call_id for each in calls}) == 2
    assert {item.status for item in response.output} == {response.status} == {"completed"}
    assert (response.instructions, response.metadata) == ("Be brief.", {"a": "b"})
    assert response.tools[0].parameters == FUNCTION["parameters"]
    usage = response.usage
    assert len(THOUGHT) < usage.output_tokens_details.reasoning_tokens <= len(thinking())
    assert usage.total_tokens == usage.input_tokens + usage.output_tokens


def test_a_streams_events_are_numbered_and_add_up_to_its_items(openai_client):
    with openai_client.responses.stream(model="gpt-5", input=EVERYTHING, tools=TOOLS) as stream:
        events = list(stream)
        reasoning, message, *calls = stream.get_final_response().output
    assert [event.sequence_number for event in events] == list(range(len(events)))

    def item(*inside):
        return ["output_item.added", *inside, "output_item.done"]

    def part(name):
        return ["content_part.added", f"{name}.delta", f"{name}.done", "content_part.done"]

    summary = [event for event in events if "summary" in event.type]
    assert [name for name, _ in itertools.groupby(event.type for event in summary)] == [
        f"response.reasoning_summary_{name}"
        for name in ("part.added", "text.delta", "text.done", "part.done")
    ]
    assert "".join(event.delta for event in summary[1:-2]) == THOUGHT
    events = [event for event in events if "summary" not in event.type]
    types = [event.type.removeprefix("response.") for event in events]
    assert [name for name, _ in itertools.groupby(types)] == [
        "created",
        "in_progress",
        *item(*part("reasoning_text")),
        *item(*part("output_text")),
        *item("function_call_arguments.delta", "function_call_arguments.done") * 2,
        "completed",
    ]
    texts = {each.id: each.content[0].text for each in (reasoning, message)}
    texts |= {each.id: each.arguments for each in calls}
    deltas = [event for event in events if event.type.endswith(".delta")]
    for id, text in texts.items():
        assert "".join(event.delta for event in deltas if event.item_id == id) == text


def test_stream_and_parse_complete_a_tool_loop_with_a_typed_result(openai_client):
    tools = [openai.pydantic_function_tool(Port, name="tide")]
    options = {"model": "gpt-5", "tools": tools, "text_format": Report}
    items = [{"role": "user", "content": TWO_TURNS}]
    with openai_client.responses.stream(input=items, **options) as stream:
        items += stream.get_final_response().output
    assert items[-1].parsed_arguments == Port(port="Brest")
    items.append({"type": "function_call_output", "call_id": items[-1].call_id, "output": "7"})
    response = openai_client.responses.parse(input=items, **options)
    assert response.output_parsed == Report.model_validate_json(REPORT)


def test_output_that_is_sent_back_makes_the_same_prompt_as_chat(gateway, prompt_of):
    question = {"role": "user", "content": script(thinking() + call(), "Seven.")}
    output = gateway.call(PATH, {"input": [question], "tools": TOOLS})["output"]
    id = output[-1]["call_id"]
    seven = [{"type": "input_text", "text": "7"}]
    result = {"type": "function_call_output", "call_id": id, "output": seven}
    items = [{"role": "developer", "content": "In metres."}, question, *output, result]
    prompt = prompt_of(PATH, {"instructions": "Be brief.", "input": items, "tools": TOOLS})
    called = {"id": id, "function": {"name": "tide", "arguments": ARGUMENTS}}
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "developer", "content": "In metres."},
        question,
        {"role": "assistant", "reasoning": THOUGHT, "tool_calls": [called]},
        {"role": "tool", "tool_call_id": id, "content": "7"},
    ]
    chat = {"messages": messages, "tools": [{"type": "function", "function": FUNCTION}]}
    assert prompt == prompt_of("/v1/chat/completions", chat)
    assert thinking() + call() in prompt


def test_a_last_thought_with_no_answer_is_left_out(prompt_of):
    question = {"role": "user", "content": script("Four.")}
    thought = {"type": "reasoning", "summary": [{"type": "summary_text", "text": THOUGHT}]}
    assert prompt_of(PATH, {"input": [question, thought]}) == prompt_of(PATH, {"input": [question]})


def test_an_effort_of_none_turns_thinking_off(prompt_of):
    body = {"input": script("Four."), "reasoning": {"effort": "none"}}
    assert prompt_of(PATH, body).endswith(thinking(""))


def test_a_thought_survives_a_client_that_keeps_only_the_summary_of_an_encrypted_one(
    gateway, prompt_of
):
    question = {"role": "user", "content": script(thinking() + call(), "Seven.")}
    body = {"input": [question], "tools": TOOLS, "store": False}
    reasoning, called = gateway.call(PATH, body)["output"]
    kept = {name: reasoning[name] for name in ("type", "summary", "encrypted_content")}
    result = {"type": "function_call_output", "call_id": called["call_id"], "output": "7"}
    assert thinking() in prompt_of(PATH, body | {"input": [question, kept, called, result]})


@pytest.mark.parametrize("header", [{"originator": "editor"}, {"user-agent": "codex_exec/0.1"}])
def test_codex_hears_of_a_full_context_in_a_stream(gateway, header):
    headers = {"accept": "text/event-stream"} | header
    reply = gateway.post(PATH, {"input": "x" * 100_000, "stream": True}, headers=headers)
    last = json.loads(reply.text.rpartition("data: ")[2])
    assert (reply.status_code, last["type"]) == (200, "response.failed")
    assert last["response"]["error"]["code"] == "context_length_exceeded"
    assert gateway.post(PATH, {"input": 7, "stream": True}, headers=headers).status_code == 400


@pytest.mark.parametrize(
    ("version", "last_role", "status"),
    [
        ("0.177.4", "developer", "completed"),
        ("1.0.0", "developer", "completed"),
        ("0.98.0", "developer", "failed"),
        ("0.177.4", "user", "failed"),  # its request for a summary
    ],
)
def test_codex_is_told_to_compact_and_go_on_only_within_a_tool_loop(
    gateway, version, last_role, status
):
    items = [
        {"role": "user", "content": "Look."},
        {"type": "function_call", "call_id": "a", "name": "tide"},
        {"type": "function_call_output", "call_id": "a", "output": "x" * 100_000},
        {"role": last_role, "content": "And now?"},
    ]
    headers = {"accept": "text/event-stream", "user-agent": f"codex_exec/{version} (Linux)"}
    reply = gateway.post(PATH, {"input": items, "stream": True}, headers=headers)
    response = json.loads(reply.text.rpartition("data: ")[2])["response"]
    assert (response["status"], response["output"]) == (status, [])
    if status == "completed":
        assert response["end_turn"] is False and response["usage"]["total_tokens"] > 10**8


def test_input_tokens_counts_a_prompt_even_past_the_context(openai_client, respond):
    count = openai_client.responses.input_tokens.count
    body = {"input": script("Four."), "tools": TOOLS, "instructions": "Be brief."}
    assert count(**body).input_tokens == respond(**body).usage.input_tokens
    assert count(input="x" * 100_000).input_tokens > 100_000


def test_a_call_that_is_cut_short_is_incomplete(respond):
    response = respond(input=script(call()), tools=TOOLS, max_output_tokens=len(call()) - 20)
    assert response.incomplete_details.reason == "max_output_tokens"
    assert response.status == response.output[0].status == "incomplete"


def test_an_answer_outside_text_format_is_not_allowed(respond):
    format = {"type": "json_schema", "name": "report", "schema": Report.model_json_schema()}
    with pytest.raises(openai.APIError, match="the grammar forbids"):
        respond(input=script(thinking() + '{"port": 7}'), text={"format": format})


def test_a_failure_in_a_stream_raises_and_ends_in_a_failed_response(openai_client, gateway):
    body = {"model": "gpt-5", "input": script("High" + FAILURE), "stream": True}
    with pytest.raises(openai.APIError, match="NaN"):
        list(openai_client.responses.create(**body))
    last_data = gateway.post(PATH, body).text.rpartition("data: ")[2]
    failed = openai.types.responses.ResponseFailedEvent.model_validate_json(last_data).response
    assert (failed.status, failed.output_text) == ("failed", "High")


@pytest.mark.parametrize(
    ("fields", "param", "advice"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "no stored"),
        ({"conversation": {"id": "conv_1"}}, "conversation", "whole conversation"),
        ({"background": True}, "background", "use stream"),
        ({"prompt": {"id": "pmpt_1"}}, "prompt", "instructions"),
        ({"tools": [*TOOLS, {"type": "local_shell"}]}, "tools[1].type", "type function"),
        ({"tools": [{"type": "function", "function": FUNCTION}]}, "tools[0].name", "required"),
        ({"tool_choice": {"type": "file_search"}}, "tool_choice", "a function"),
        ({"tool_choice": {"type": "function", "name": "f"}}, "tool_choice", "not among"),
        ({"input": [{"id": "msg_1"}]}, "input[0]", "no stored"),
        ({"input": [{"type": "web_search_call"}]}, "input[0].type", "function_call"),
        ({"input": [{"type": "function_call_output"}]}, "input[0].call_id", "required"),
        ({"input": [{"role": "user"}]}, "input[0].content", "required"),
        ({"input": None}, "input", "required"),
        ({"input": []}, "input", "at least one"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema", "required"),
        ({"include": ["message.output_text.logprobs"]}, "include", "chat/completions"),
        ({"max_output_tokens": 0}, "max_output_tokens", "greater"),
        ({"max_tokens": 5}, "max_tokens", "max_output_tokens"),
        ({"response_format": {"type": "json_object"}}, "response_format", "text.format"),
        ({"n": 2}, "n", "chat/completions"),
    ],
)
def test_what_cannot_be_done_is_a_400_that_says_what_to_send(openai_client, fields, param, advice):
    with pytest.raises(openai.BadRequestError, match=advice) as refusal:
        openai_client.responses.create(model="gpt-5", input="a", stream=True, extra_body=fields)
    assert refusal.value.param == param


def test_every_optional_field_may_be_null(gateway):
    schemas = gateway.get("/openapi.json").json()["components"]["schemas"]
    names = [*schemas["ResponsesRequest"]["properties"], "background"]
    reply = gateway.call(PATH, dict.fromkeys(names) | {"input": script("Four.")})
    assert reply["output"][0]["content"][0]["text"] == "Four."
