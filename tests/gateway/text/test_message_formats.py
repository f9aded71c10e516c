"""What DeepSeek V4, Muse and Inkling write beside their templates' own renderings."""

import pytest

from gateway.text.formats import DSML
from tests.gateway.text.test_arguments import WRITE, read
from tests.support.scripted_model import published_model, tool


@pytest.mark.parametrize(
    ("schema", "is_string", "text", "value"),
    [
        ({}, "true", "12", "12"),
        ({}, "false", "12", 12),
        ({"type": ["string", "null"]}, "true", "null", "null"),
        ({"type": ["string", "null"]}, "false", "null", None),
        ({"type": "integer"}, "true", "12", 12),
        ({"type": "string"}, "false", "12", "12"),
        ({"type": "array"}, "false", "many", "many"),
    ],
)
def test_deepseeks_mark_decides_where_the_schema_does_not(schema, is_string, text, value):
    output = (
        f'</think><{DSML} calls><{DSML} invoke name="write">'
        f'<{DSML} parameter name="text" string="{is_string}">{text}</{DSML} parameter>'
        f"</{DSML} invoke></{DSML} calls>"
    )
    offered = tool("write", {"text": schema})
    assert read("deepseekv4_1_flash", output, offered) == ("", [{"text": value}])


def atem(*names):
    argument = '<atem:parameter name="text"> a\n</atem:parameter>'
    calls = "".join(f'<atem:invoke name="{name}">\n{argument}\n</atem:invoke>\n' for name in names)
    return f"<atem:function_calls>\n{calls}</atem:function_calls>"


NEXT = "<|eom|><|start|>assistant"
CALL = {"text": " a\n"}


@pytest.mark.parametrize(
    ("output", "content", "calls"),
    [
        (f" to=commentary<|message|>Wait.{NEXT} to=write<|message|>{atem('write')}", "Wait.", 1),
        (f" to=write<|message|>{atem('write', 'write')}", "", 2),
        (f" to=write.write<|message|>{atem('write.write')}", "", 1),
        (f" to=other<|message|>{atem('other')}", atem("other"), 0),
        (f" to=self<|message|>{atem('write')}{NEXT} to=user<|message|>No.", "No.", 0),
        (f" to=user<|message|>Like {atem('write')}", f"Like {atem('write')}", 0),
        ("<|message|>Yes.", "Yes.", 0),
    ],
)
def test_muse_calls_only_in_a_message_to_a_tool(output, content, calls):
    assert read("muse_spark_v3", output, WRITE) == (content, [CALL] * calls)


@pytest.mark.parametrize(
    ("output", "content", "calls"),
    [
        ('<|content_invoke_tool_json|>{"name":"write","args":{}}<|end_message|>', "", [{}]),
        ('no<|content_invoke_tool_json|>{"name":"no"}<|end_message|>', '{"name":"no"}', []),
        ("<|content_text|>A<|end_message|><|message_model|><|content_text|>B", "AB", []),
        ("No header.", "No header.", []),
        ("Yes", "Yes", []),
    ],
)
def test_inklings_header_need_not_name_the_tool(output, content, calls):
    assert read("inkling", output, WRITE) == (content, calls)


def test_a_header_that_is_cut_off_is_no_answer():
    assert published_model("inkling").says("wri", "length", tools=[WRITE]) == ("", "", [])


def test_an_answer_in_a_format_may_quote_the_end_of_its_message():
    answer = '{"tag": "<|end_message|>"}'
    output = f"<|content_text|>{answer}<|end_message|>"
    body = {"response_format": {"type": "json_object"}}
    assert published_model("inkling").streams(output, **body) == ("", answer, [])
