"""Thoughts, stop strings and usage in a chat's reply."""

import json
import time

import pytest

from gateway.api.dialects import messages
from gateway.text.event_buffer import EventBuffer
from gateway.text.parsing.parser import OutputParser
from tests.support.published_templates import files_of
from tests.support.scripted_model import QUESTION, ScriptedModel, published_model, tool

TOOLS = [tool("delete", {"text": {"type": "string"}})]
CALL = '<tool_call>{"name": "delete", "arguments": {"text": "no"}}</tool_call>'


@pytest.fixture
def qwen():
    return published_model("qwen3")


def both_ways(model, output, finish="stop", **body):
    parts = model.says(output, finish, **body)
    assert model.streams(output, finish, **body) == parts
    return parts


def test_a_call_within_a_thought_is_no_call(qwen):
    output = f"<think>I could {CALL} but no.</think>Done."
    assert both_ways(qwen, output, tools=TOOLS) == (f"I could {CALL} but no.", "Done.", [])
    assert qwen.reply(output, tools=TOOLS)["choices"][0]["finish_reason"] == "stop"
    assert both_ways(qwen, f"<think>I could {CALL}", "length", tools=TOOLS)[1:] == ("", [])


def test_a_stop_string_ends_the_answer_but_no_thought_or_call(qwen):
    output = f"<think>Oh no.</think>A n{CALL} Yes and no. {CALL}"
    calls = [("delete", '{"text": "no"}')]
    assert both_ways(qwen, output, tools=TOOLS, stop="no") == ("Oh no.", "A n Yes and ", calls)


@pytest.mark.parametrize(
    ("family", "thought"),
    [
        ("qwen3", "<think>\nHmm.\n</think>"),
        ("qwen3_thinking_2507", "Hmm.</think>"),
        ("qwen3_thinking_2507", "<think>Hmm.</think>"),
        ("deepseek_r1_distill", "Hmm.</think>"),
        ("olmo3_think", "Hmm.</think>"),
        ("gptoss", "<|channel|>analysis<|message|>Hmm.<|end|>"),
    ],
)
def test_a_thought_is_reasoning_and_is_counted(family, thought):
    model = published_model(family)
    between = "<|start|>assistant<|channel|>final<|message|>" if family == "gptoss" else "\n\n"
    output = thought + between + "Four."
    assert both_ways(model, output) == ("Hmm.", "Four.", [])
    details = model.reply(output)["usage"]["completion_tokens_details"]
    assert details == {"reasoning_tokens": len(model.encode(thought))}


def test_an_answer_may_quote_the_tags(qwen):
    answer = " Write <think> and </think>.\n"
    assert both_ways(qwen, answer) == ("", answer, [])


@pytest.mark.parametrize("key", ["reasoning", "reasoning_content"])
@pytest.mark.parametrize("family", ["qwen3", "gptoss", "gemma4", "glm4_7", "mistral_large_4"])
def test_past_reasoning_reaches_the_template(family, key):
    call = {"id": "a", "function": {"name": "delete", "arguments": "{}"}}
    messages = [
        QUESTION,
        {"role": "assistant", key: "A past thought.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": "Gone."},
    ]
    assert "A past thought." in published_model(family).prompt(messages=messages, tools=TOOLS)


def test_an_effort_of_none_turns_thinking_off_and_any_other_turns_it_on():
    model = published_model("qwen3_5_nothink")
    assert model.prompt(reasoning_effort="none").endswith("</think>\n\n")
    assert model.prompt(reasoning_effort="low").endswith("<think>\n")
    overruled = {"reasoning_effort": "low", "chat_template_kwargs": {"enable_thinking": False}}
    assert model.prompt(**overruled).endswith("</think>\n\n")
    assert both_ways(model, "Four.", reasoning_effort="none") == ("", "Four.", [])


@pytest.mark.parametrize(
    ("family", "on", "off"),
    [
        ("qwen3_8", {"enable_thinking": True}, {"enable_thinking": False}),
        ("deepseekv3_v5", {"thinking": True}, {"thinking": False}),
        ("deepseekv4_1_flash", {"thinking_mode": "thinking"}, {"thinking_mode": "chat"}),
        ("mistral_medium_3_5", {"reasoning_effort": "high"}, {"reasoning_effort": "none"}),
    ],
)
def test_thinking_is_switched_by_the_templates_own_variable(family, on, off):
    model = published_model(family)
    thinking = model.prompt(chat_template_kwargs=on)
    not_thinking = model.prompt(chat_template_kwargs=off)
    assert thinking != not_thinking
    assert model.prompt(reasoning_effort="none") == not_thinking
    body = {"dialect": messages.DIALECT, "messages": [QUESTION]}
    assert model.prompt(**body, thinking={"type": "adaptive"}) == thinking
    body["output_config"] = {"effort": "high"}
    assert model.prompt(**body, thinking={"type": "disabled"}) == not_thinking


@pytest.mark.parametrize("family", ["gptoss", "glm5_3", "mistral_large_4"])
def test_a_template_without_a_switch_keeps_its_default_effort(family):
    model = published_model(family)
    body = {"dialect": messages.DIALECT, "messages": [QUESTION]}
    assert model.prompt(**body, thinking={"type": "adaptive"}) == model.prompt()
    assert model.prompt(**body, output_config={"effort": "low"}) != model.prompt()


def test_reasoning_that_is_not_included_is_counted_but_never_shown(qwen):
    body = {"include_reasoning": False, "logprobs": True, "return_token_ids": True}
    assert both_ways(qwen, "<think>Hmm.</think>Four.", **body) == ("", "Four.", [])
    reply = qwen.reply("<think>Hmm.</think>Four.", **body)
    assert reply["usage"]["completion_tokens_details"]["reasoning_tokens"] == 6
    assert reply["choices"][0]["logprobs"] is None and "token_ids" not in reply["choices"][0]


@pytest.mark.parametrize(
    ("begun", "parts"),
    [("<think>So", ("it is.", "Four.", [])), ("So", ("", " it is.</think>Four.", []))],
)
def test_a_continued_turn_goes_on_in_its_thought_or_its_answer(qwen, begun, parts):
    messages = [QUESTION, {"role": "assistant", "content": begun}]
    body = {"messages": messages, "continue_final_message": True}
    assert both_ways(qwen, " it is.</think>Four.", **body) == parts


def test_the_flags_override_the_template():
    output = "<think>Hmm.</think><tool_call>delete</tool_call>"
    flags = {"tool_call_parser": "glm45", "reasoning_parser": "deepseek_r1"}
    for family in ("qwen2_5", "smollm2"):
        model = ScriptedModel(files_of(family), **flags)
        assert both_ways(model, output, tools=TOOLS) == ("Hmm.", "", [("delete", "{}")])
        assert "A tool." in model.prompt(tools=TOOLS)
    unparsed = ScriptedModel(files_of("qwen3"), reasoning_parser="none")
    assert both_ways(unparsed, output) == ("", output, [])


@pytest.mark.parametrize("system", [[], [{"role": "system", "content": "Be brief."}]])
def test_a_forced_tool_is_described_if_the_template_shows_none(system):
    body = {"messages": [*system, QUESTION], "tools": TOOLS}
    assert "A tool." in published_model("smollm2").prompt(tool_choice="required", **body)
    assert "A tool." not in published_model("smollm2").prompt(tool_choice="none", **body)
    assert published_model("qwen3").prompt(tool_choice="required", **body).count("A tool.") == 1


@pytest.mark.parametrize(
    ("options", "content", "stop_reason"),
    [
        ({"stop": "<|im_start|>"}, "A\n", "<|im_start|>"),
        ({"stop": "<|im_start|>", "include_stop_str_in_output": True}, "A\n<|im_start|>", None),
        ({"stop": "<|im_start|>", "skip_special_tokens": False}, "A\n", None),
        ({"stop": "\n<|im_start|>user"}, "A\ntool", "\n<|im_start|>user"),
        ({"stop": "<|im_start|>system"}, "A\ntool\nuser B", None),
    ],
)
@pytest.mark.parametrize("family", ["smollm2", "qwen3"])
def test_a_stop_string_may_name_a_hidden_token(family, options, content, stop_reason):
    model = published_model(family)
    output = "A\n<|im_start|>tool\n<|im_start|>user B"
    assert both_ways(model, output, **options)[1] == content
    if stop_reason:
        assert model.reply(output, **options)["choices"][0]["stop_reason"] == stop_reason


def test_continuous_usage_gives_running_totals_on_each_chunk(qwen):
    options = {"include_usage": True, "continuous_usage_stats": True}
    chunks = qwen.chunks("<think>ab</think>cd", stream_options=options)
    usages = [chunk["usage"] for chunk in chunks]
    assert [usage["completion_tokens"] for usage in usages] == [1, 2, 3, 5, 6, 7, 7]
    reasoning = [usage["completion_tokens_details"]["reasoning_tokens"] for usage in usages]
    assert reasoning == [1, 2, 3, 4, 4, 4, 4]
    assert usages[-2] == usages[-1] and not chunks[-1]["choices"]


@pytest.mark.parametrize(
    ("family", "before", "repeated"),
    [
        ("qwen3", "<think>", " \n"),
        ("qwen3", "", " "),
        ("qwen3", "", "<tool_call>"),
        ("qwen3", '<tool_call>{"arguments": {"', "a"),
        ("qwen3", '<tool_call>{"', "\\\\"),
        ("llama3_1", "", '{"name": "delete", "parameters": {}};'),
        ("qwen3_coder", "<tool_call><function=delete><parameter=other>", "[a,"),
        ("gemma4", "<|tool_call>call:delete{text:", "[a,"),
        ("gptoss", "<|channel|>", "a "),
    ],
)
def test_parsing_takes_linear_time(family, before, repeated):
    model = published_model(family)

    def seconds(length):
        tokens = model.encode(repeated)
        output = model.encode(before) + tokens * (length // len(tokens))
        started = time.process_time()
        model.reply(output, tools=TOOLS)
        return time.process_time() - started

    assert seconds(32_000) < 16 * seconds(4000) + 0.1


def test_a_list_of_many_strings_in_pythons_spelling_takes_linear_time():
    options = published_model("qwen3_coder").parse(tools=TOOLS).request.text.parsing
    end = "</parameter></function></tool_call>"

    def seconds(count):
        rows = ["high tide " * 10] * count
        buffer = EventBuffer()
        parser = OutputParser(options, buffer, ())
        started = time.process_time()
        parser.push(f"<tool_call><function=delete><parameter=rows>{rows}{end}")
        elapsed = time.process_time() - started
        (call,) = buffer.take()
        assert json.loads(call.arguments) == {"rows": rows}
        return elapsed

    assert seconds(20_000) < 16 * seconds(2500) + 0.1
