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
        ({"type": "string"}, "false", r'"a\nb"', "a\nb"),
        ({}, "false", '"No," she said', '"No," she said'),
        ({}, "True", "12", "12"),
        ({}, "False", "12", 12),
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


def test_a_forgotten_mark_leaves_the_type_to_the_schema():
    output = (
        f'</think><{DSML} calls><{DSML} invoke name="write">'
        f'<{DSML} parameter name="text">12</{DSML} parameter>'
        f'<{DSML} parameter name="line">12</{DSML} parameter>'
        f'<{DSML} parameter name="path" string="true">a</{DSML} parameter>'
        f"</{DSML} invoke></{DSML} calls>"
    )
    offered = tool("write", {"text": {"type": "string"}, "line": {"type": "integer"}})
    arguments = {"text": "12", "line": 12, "path": "a"}
    assert read("deepseekv4_1_flash", output, offered) == ("", [arguments])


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
        ('write<|content_invoke_tool_json|>{"name":"write"}<|end_message|>', "", [{}]),
    ],
)
def test_inklings_header_need_not_name_the_tool(output, content, calls):
    assert read("inkling", output, WRITE) == (content, calls)


@pytest.mark.parametrize("name", ["user", "self", "commentary"])
def test_a_tool_may_share_its_name_with_a_recipient_of_muses(name):
    output = f" to=self<|message|>Hm.{NEXT} to={name}<|message|>{atem(name)}"
    assert read("muse_spark_v3", output, tool(name)) == ("", [CALL])
    assert read("muse_spark_v3", " to=user<|message|>No.", tool(name)) == ("No.", [])


INKLING_NEXT = "<|end_message|><|message_model|>"
INKLING_CALL = 'fs/write<|content_invoke_tool_json|>{"name":"fs/write","args":{}}<|end_message|>'


@pytest.mark.parametrize("words", ["Yes.", "Yes, it is."])
@pytest.mark.parametrize(
    ("family", "output", "calls"),
    [
        ("inkling", "WORDS<|end_message|>", []),
        ("inkling", f"WORDS{INKLING_NEXT}{INKLING_CALL}", [{}]),
        ("inkling", f"<|content_thinking|>Hm.{INKLING_NEXT}WORDS<|end_message|>", []),
        ("muse_spark_v3", f" to=self<|message|>Hm.{NEXT} WORDS", []),
        ("gptoss", "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant WORDS", []),
    ],
)
def test_words_with_no_header_are_not_lost(family, output, calls, words):
    assert read(family, output.replace("WORDS", words), tool("fs/write")) == (words, calls)


@pytest.mark.parametrize(
    ("output", "content"),
    [
        ("wri", ""),
        (f"<|content_text|>A{INKLING_NEXT}wri", "A"),
        ("<|message_model|>It is", "It is"),
    ],
)
def test_a_header_that_is_cut_off_is_no_answer(output, content):
    assert published_model("inkling").says(output, "length", tools=[WRITE]) == ("", content, [])


def test_an_answer_in_a_format_may_quote_the_end_of_its_message():
    answer = '{"tag": "<|end_message|>"}'
    output = f"<|content_text|>{answer}<|end_message|>"
    body = {"response_format": {"type": "json_object"}}
    assert published_model("inkling").streams(output, **body) == ("", answer, [])
