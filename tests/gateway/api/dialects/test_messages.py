"""/v1/messages, through Anthropic's SDK with strict validation."""

import itertools
import re

import anthropic
import pytest
from anthropic.types import ErrorResponse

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

PATH = "/v1/messages"
SCHEMA = Port.model_json_schema()
TOOLS = [{"name": "tide", "description": "Metres", "input_schema": SCHEMA}]
EVERYTHING = thinking() + "100% é🌊\n" + call() + "\n" + call(arguments='{"port": "Cork"}')


def asking(*answers, **options):
    messages = [{"role": "user", "content": script(*answers)}]
    return {"model": "claude-tide", "max_tokens": 1000, "messages": messages, **options}


@pytest.fixture(params=["create", "stream"])
def send(request, anthropic_client):
    def streamed(**options):
        with anthropic_client.messages.stream(**options) as stream:
            return stream.get_final_message()

    return streamed if request.param == "stream" else anthropic_client.messages.create


def test_thinking_text_and_calls_are_blocks_in_order(send):
    message = send(**asking(EVERYTHING, tools=TOOLS, thinking={"type": "adaptive"}))
    thought, text, *calls = message.content
    assert (thought.thinking, bool(thought.signature)) == (THOUGHT, True)
    assert text.text.strip() == "100% é🌊"
    assert [each.input for each in calls] == [{"port": "Brest"}, {"port": "Cork"}]
    assert len({each.id for each in calls}) == 2
    assert message.stop_reason == "tool_use"
    assert len(THOUGHT) < message.usage.output_tokens_details.thinking_tokens <= len(thinking())


def test_a_stream_opens_and_closes_each_block_in_turn(anthropic_client):
    events = anthropic_client.messages.create(**asking(EVERYTHING, tools=TOOLS), stream=True)
    types = [e.delta.type if e.type == "content_block_delta" else e.type for e in events]

    def block(*deltas):
        return ["content_block_start", *deltas, "content_block_stop"]

    assert [name for name, _ in itertools.groupby(types)] == [
        "message_start",
        *block("thinking_delta", "signature_delta"),
        *block("text_delta"),
        *block("input_json_delta") * 2,
        "message_delta",
        "message_stop",
    ]


def test_stream_and_parse_complete_a_tool_loop_with_a_typed_result(anthropic_client):
    messages = [{"role": "user", "content": TWO_TURNS}]
    options = asking(messages=messages, tools=TOOLS, output_format=Report)
    with anthropic_client.messages.stream(**options) as stream:
        content = stream.get_final_message().content
    result = {"type": "tool_result", "tool_use_id": content[-1].id, "content": "7"}
    messages += [{"role": "assistant", "content": content}, {"role": "user", "content": [result]}]
    message = anthropic_client.messages.parse(**options)
    assert message.parsed_output == Report.model_validate_json(REPORT)
    assert message.stop_reason == "end_turn"


@pytest.mark.parametrize("streaming", [True, False])
def test_the_sdks_tool_runner_completes_its_loop_without_a_thread(anthropic_client, streaming):
    ports = []

    @anthropic.beta_tool
    def tide(port: str) -> str:
        """The height of the tide, in metres."""
        ports.append(port)
        return "7"

    options = asking(thinking() + call(), "Seven.", tools=[tide], stream=streaming)
    message = anthropic_client.beta.messages.tool_runner(**options).until_done()
    assert (ports, message.content[0].text) == (["Brest"], "Seven.")


def test_the_models_are_listed(anthropic_client):
    models = list(anthropic_client.models.list())
    assert [model.display_name for model in models] == ["tiny", "gpt-5", "claude-tide"]
    assert anthropic_client.models.retrieve("claude-tide").max_input_tokens == 32_768


def test_content_that_is_sent_back_makes_the_same_prompt_as_chat(gateway, prompt_of):
    body = asking(thinking() + call(), "Seven.", tools=TOOLS)
    (question,) = body["messages"]
    content = gateway.call(PATH, body)["content"]
    id = content[-1]["id"]
    result = {"type": "tool_result", "tool_use_id": id, "content": [{"type": "text", "text": "7"}]}
    body["messages"] += [
        {"role": "assistant", "content": content},
        {"role": "user", "content": [result]},
    ]
    body["system"] = [
        {"type": "text", "text": "x-anthropic-billing-header: cch=1;"},
        {"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}},
    ]
    called = {"id": id, "function": {"name": "tide", "arguments": ARGUMENTS}}
    messages = [
        {"role": "system", "content": "Be brief."},
        question,
        {"role": "assistant", "reasoning": THOUGHT, "tool_calls": [called]},
        {"role": "tool", "tool_call_id": id, "content": "7"},
    ]
    function = {"name": "tide", "description": "Metres", "parameters": SCHEMA}
    chat = {"messages": messages, "tools": [{"type": "function", "function": function}]}
    prompt = prompt_of(PATH, body)
    assert prompt == prompt_of("/v1/chat/completions", chat)
    assert thinking() + call() in prompt


def test_count_tokens_gives_the_sum_of_a_replys_input_tokens(anthropic_client, send):
    options = asking("Four.", tools=TOOLS, system="Count.")
    send(**options)
    usage = send(**options).usage
    del options["max_tokens"]
    counted = anthropic_client.messages.count_tokens(**options).input_tokens
    assert usage.cache_read_input_tokens
    assert counted == usage.input_tokens + usage.cache_read_input_tokens


def test_count_tokens_counts_past_the_context(anthropic_client):
    messages = [{"role": "user", "content": "x" * 40_000}]
    counted = anthropic_client.messages.count_tokens(model="claude-tide", messages=messages)
    assert 40_000 < counted.input_tokens < 40_100


def test_each_ending_has_its_stop_reason(send):
    stopped = send(**asking("High tide", stop_sequences=[" t"]))
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", " t")
    assert stopped.content[0].text == "High"
    assert send(**asking("High tide", max_tokens=4)).stop_reason == "max_tokens"
    crowded = asking("High tide " * 20, system="x" * 32_250)
    assert send(**crowded).stop_reason == "model_context_window_exceeded"


@pytest.mark.parametrize("type", ["disabled", "between_tools"])
def test_thinking_can_be_turned_off_whatever_the_effort(prompt_of, type):
    body = asking("Four.", thinking={"type": type}, output_config={"effort": "high"})
    assert prompt_of(PATH, body).endswith(thinking(""))


@pytest.mark.parametrize("display", ["omitted", "updates"])
def test_a_hidden_thought_comes_back_to_the_model_in_its_signature(send, prompt_of, display):
    turn = thinking("100% é🌊\nsure") + call()
    body = asking(turn, "Seven.", tools=TOOLS, thinking={"type": "adaptive", "display": display})
    thought, called = send(**body).content
    assert (thought.type, thought.thinking) == ("thinking", "")
    result = {"type": "tool_result", "tool_use_id": called.id, "content": "7"}
    body["messages"] += [
        {"role": "assistant", "content": [thought.to_dict(), called.to_dict()]},
        {"role": "user", "content": [result]},
    ]
    assert turn in prompt_of(PATH, body)


def test_any_of_claudes_names_needs_no_alias(anthropic_client, gateway):
    options = asking("Four.", model="claude-haiku-4-5-20251001")
    assert anthropic_client.messages.create(**options).model == "tiny"
    assert gateway.call(f"{PATH}/count_tokens", options)["input_tokens"]
    assert gateway.post("/v1/chat/completions", options).status_code == 404


@pytest.mark.parametrize("length", [32_768, 40_000, 300_000])
def test_a_prompt_past_the_context_has_the_numbers_that_claude_code_compacts_by(gateway, length):
    def body_of(text):
        return asking(messages=[{"role": "user", "content": text}])

    markup = gateway.call(f"{PATH}/count_tokens", body_of("x"))["input_tokens"] - 1
    message = gateway.post(PATH, body_of("x" * (length - markup))).json()["error"]["message"]
    tokens, limit = map(
        int, re.search(r"prompt is too long\D*(\d+) tokens > (\d+)", message).groups()
    )
    assert tokens == pytest.approx(length, rel=0.01)
    assert tokens > limit == 32_768


def test_a_paused_stream_gets_pings_after_its_start(fleet):
    gateway = fleet.start(gateway={"keepalive_interval": 0.05}).gateway
    body = asking(model="tiny", max_tokens=5, ignore_eos=True, stream=True)
    gateway.call("/pause", mode="keep")
    with gateway.http.stream("POST", PATH, json=body) as reply:
        names = (line[7:] for line in reply.iter_lines() if line.startswith("event: "))
        assert list(itertools.islice(names, 3)) == ["message_start", "ping", "ping"]
        gateway.call("/resume")
        rest = list(names)
    assert "message_start" not in rest
    assert rest[-1] == "message_stop"


def test_a_last_message_of_the_assistants_is_continued(send, prompt_of):
    options = asking(" tide")
    fresh_prompt = prompt_of(PATH, options)
    only_thinking = [{"type": "thinking", "thinking": "Hm", "signature": "a"}]
    options["messages"].append({"role": "assistant", "content": only_thinking})
    assert prompt_of(PATH, options) == fresh_prompt
    options["messages"][-1]["content"] = "High"
    assert prompt_of(PATH, options).endswith("High")
    assert send(**options).content[0].text == " tide"


def test_only_one_call_is_given_where_parallel_use_is_off(send):
    choice = {"type": "auto", "disable_parallel_tool_use": True}
    message = send(**asking(EVERYTHING, tools=TOOLS, tool_choice=choice))
    assert [block.type for block in message.content].count("tool_use") == 1


def test_arguments_that_are_cut_short_are_not_passed_off_as_whole(anthropic_client):
    options = asking(call(), tools=TOOLS, max_tokens=call().index("est"))
    message = anthropic_client.messages.create(**options)
    assert message.stop_reason == "max_tokens"
    assert message.content[0].input == {"INVALID_JSON": '{"port": "Br'}


def test_an_engines_failure_raises(send):
    with pytest.raises(anthropic.APIStatusError, match="NaN") as failure:
        send(**asking("High" + FAILURE))
    assert failure.value.body["error"]["type"] == "api_error"


@pytest.mark.parametrize("route", ["create", "count_tokens"])
@pytest.mark.parametrize(
    ("key", "fields", "status", "type"),
    [
        ("wrong", {}, 401, "authentication_error"),
        (None, {"model": "other"}, 404, "not_found_error"),
        (None, {"messages": []}, 400, "invalid_request_error"),
    ],
)
def test_errors_have_anthropics_shape(anthropic_client, route, key, fields, status, type):
    client = anthropic_client.with_options(api_key=key)
    options = asking("a", **fields)
    if route == "count_tokens":
        del options["max_tokens"]
    with pytest.raises(anthropic.APIStatusError) as refusal:
        getattr(client.messages, route)(**options)
    body = ErrorResponse.model_validate(refusal.value.body)
    assert (refusal.value.status_code, body.error.type) == (status, type)
    assert body.request_id == refusal.value.request_id is not None


def user_says(block):
    return {"messages": [{"role": "user", "content": [block]}]}


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        (user_says({"type": "audio"}), "messages[0].content[0].type: not supported"),
        (user_says({"type": "tool_use"}), "messages[0].content[0]: tool_use blocks belong"),
        (user_says({"type": "tool_result"}), "messages[0].content[0].tool_use_id"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "tools[0].type"),
        ({"tools": [{"name": "tide"}]}, "tools[0].input_schema"),
        ({"tools": TOOLS * 2}, "tools[1].name: an earlier tool has this name"),
        ({"tools": TOOLS, "tool_choice": {"type": "tool", "name": "f"}}, "not among the tools"),
        ({"mcp_servers": [{"name": "a"}]}, "mcp_servers: not supported"),
        ({"thread": {"type": "create"}}, "thread: not supported; nothing is stored"),
        ({"context_management": {"edits": [{"type": "compact_20260112"}]}}, "not supported"),
        ({"compaction": {"type": "summarize"}}, "compaction: not supported"),
        ({"stop": ["a"]}, "use stop_sequences"),
        (
            {
                "messages": [
                    {"role": "user", "content": "a"},
                    {"role": "assistant", "content": "{"},
                ],
                "output_config": {"format": {"type": "json_schema", "schema": SCHEMA}},
            },
            "output_config.format: holds for a whole answer",
        ),
    ],
)
def test_what_cannot_be_done_is_a_400_that_names_it(anthropic_client, fields, words):
    with pytest.raises(anthropic.BadRequestError) as refusal:
        anthropic_client.messages.create(**asking("a"), stream=True, extra_body=fields)
    assert words in refusal.value.body["error"]["message"]


def test_every_optional_field_may_be_null(gateway):
    schemas = gateway.get("/openapi.json").json()["components"]["schemas"]
    body = dict.fromkeys(schemas["MessagesRequest"]["properties"]) | asking("Four.")
    assert gateway.call(PATH, body)["content"] == [{"type": "text", "text": "Four."}]
