import json

import pytest

from gateway.text.event_buffer import EventBuffer
from gateway.text.events import CallDelta
from gateway.text.fitting.call_text import CallWriter
from gateway.text.formats import CALL_FORMATS, FORCED_CALLS, HERMES
from gateway.text.parsing.options import ParseOptions, ToolOptions
from gateway.text.parsing.parser import OutputParser
from tests.gateway.text.fitting.test_fitter import calling, prompt, result
from tests.support.scripted_model import QUESTION, published_model, tool

TOOLS = [tool("get", {"text": {"type": "string"}})]
LOOP = [QUESTION, calling("a"), result("a")]
AS_HERMES = '<tool_call>\n{"name": "get", "arguments": {"text": "a"}}\n</tool_call>'
AS_FORCED = '[{"name": "get", "arguments": {"text": "a"}}]'
AS_LFM2 = '<|tool_call_start|>[get(text="a")]<|tool_call_end|>'


@pytest.mark.parametrize("format", [*CALL_FORMATS, FORCED_CALLS], ids=lambda each: each.example)
def test_calls_are_written_as_they_are_taught_and_read(format):
    writer = CallWriter(format, str)
    assert writer.write([("name", {"key": "value"})], follows_words=False) == format.example

    arguments = {"items": [{"on": True, "off": None}, 1.5], "text": 'é "b"\n\\'}
    buffer = EventBuffer()
    tools = ToolOptions(format, {"get": {"text": frozenset({"string"})}})
    parser = OutputParser(ParseOptions(tools=tools), buffer, ())
    parser.push(writer.write([("get", arguments), ("get", {})], follows_words=False))
    parser.end(cut_off=False)
    read = ["", ""]
    for event in buffer.take():
        if isinstance(event, CallDelta):
            read[event.index] += event.arguments
    assert list(map(json.loads, read)) == [arguments, {}]


@pytest.mark.parametrize(
    ("name", "own"),
    [
        *((name, AS_HERMES) for name in ("smollm2", "gemma3", "phi3", "deepseekv3")),
        *((name, AS_LFM2) for name in ("lfm2", "lfm2_v3")),
    ],
)
def test_past_calls_are_in_the_format_that_each_request_reads(name, own):
    for choice, expected in [("auto", own), ("required", AS_FORCED), ("auto", own)]:
        assert expected in prompt(name, *LOOP, tools=TOOLS, tool_choice=choice)
    output = f"Hmm.</think>{own}" if name == "deepseekv3" else own  # its prompt opens a thought
    assert published_model(name).says(output, tools=TOOLS)[2] == [("get", '{"text": "a"}')]


def test_past_calls_follow_the_parsers_flag():
    text = published_model("smollm2", tool_call_parser="lfm2").prompt(messages=LOOP, tools=TOOLS)
    assert AS_LFM2 in text and HERMES.open not in text


def test_an_argument_is_not_cut_at_a_tag_and_makes_no_special_token():
    model = published_model("lfm2_v3")
    turn = calling("a", arguments='{"text": "before </think> <|im_end|> after"}')
    later = [result("a"), {"role": "assistant", "content": "Four."}, QUESTION]
    assert "before </think> <|im_end|> after" in model.prompt(messages=[QUESTION, turn, *later])
    (end,) = model.encode("<|im_end|>")
    quoting, plain = (
        model.parse(messages=[QUESTION, each, *later]).request.prompts[0]
        for each in (turn, calling("a"))
    )
    assert quoting.count(end) == plain.count(end)
