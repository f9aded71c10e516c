"""A call in Python's syntax has Python's meaning in JSON, or is not reported as finished."""

import json
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.api.dialects import messages, responses
from tests.gateway.text.splits import joined, seeded
from tests.gateway.text.test_arguments import WRITE, qwen_call, read
from tests.support.scripted_model import QUESTION, published_model, tool


def olmo_call(arguments):
    return f"<function_calls>write({arguments})</function_calls>"


def outcome(output, family="olmo3_instruct"):
    """The arguments of a finished call, or None."""
    model = published_model(family)
    (choice,) = model.reply(output, tools=[WRITE])["choices"]
    arguments = choice["message"]["tool_calls"][0]["function"]["arguments"]
    chunks = [chunk["choices"][0] for chunk in model.chunks(output, tools=[WRITE])]
    pieces = [piece for chunk in chunks for piece in chunk["delta"].get("tool_calls", ())]
    assert "".join(piece["function"]["arguments"] for piece in pieces) == arguments
    assert chunks[-1]["finish_reason"] == choice["finish_reason"]
    if choice["finish_reason"] == "tool_calls":
        return json.loads(arguments, parse_constant=pytest.fail)
    assert choice["finish_reason"] == "stop"
    with pytest.raises(json.JSONDecodeError):
        json.loads(arguments)
    return None


@pytest.mark.parametrize(
    ("source", "value"),
    [
        ("{'b', 'a', 'b', (1, 2),}", ["b", "a", [1, 2]]),
        ("[set(), dict(a={1}), {}]", [[], {"a": [1]}, {}]),
        ("{0x10: 1, None: 2, False: 3, .5: 4}", {"16": 1, "null": 2, "false": 3, "0.5": 4}),
        (r"b'a\x41\u0041' Rb'\n'", r"aA\u0041\n"),
        ("f'{{a}}'", "{a}"),
        ("[1_0e1, - 2, 0o7, 1E3, 00]", [100.0, -2, 7, 1000.0, 0]),
        ("[60 * 60, 1 / 4, 2 ** 10 - 1, 7 // 2, 7 % 2]", [3600, 0.25, 1023, 3, 1]),
        ("[2024 - 10, 2**10-1, 2.5-1, 2 ** 128]", [2014, 1023, 1.5, 2**128]),
        ("[100 - 20 - 5, 100 / 4 / 5, 1/4]", [75, 5, 0.25]),
        ("[1] + [2]", [1, 2]),
        ("['a' 'b', 'c' + 'd', '#', '<)']", ["ab", "cd", "#", "<)"]),
        ("[ # it's (a < b\n 1, # one\n]", [1]),
        ("# first\n 'a' # then\n 'b' \\\n 'c' # last\n", "abc"),
        (r"('\ud83c\udf0a', true, null)", ["🌊", True, None]),
    ],
)
def test_a_value_has_pythons_meaning(source, value):
    assert outcome(olmo_call(f"text={source}, path='a',")) == {"text": value, "path": "a"}


@pytest.mark.parametrize(
    "arguments",
    [
        *(f"text={number}" for number in ("1e999", "-1e999", "2j", "1 / 0", "007", "2024-10-15")),
        *(f"text={number}" for number in ("2024-10", "[555-1234]", "10/15/2024", "(9**40)**99")),
        *(f"text={source}" for source in ("name", "len('a')", "...", "[n for n in 'a']", "")),
        *(f"text={source}" for source in ("'a'.upper()", "'a' * 2", "'a' +", "f'{a}'", r"b'\xff'")),
        *(f"text={source}" for source in ("{(1, 2): 3}", "{**a}", "[1 2]", "[1}", "'a")),
        *(
            f"text={source}"
            for source in ("9 ** 9 ** 9", "[0] * 10 ** 12", "[" * 250 + "()]" * 250)
        ),
        *("'a'", "1", "**{'text': 1}", "text=1, text=2", "text='a' path='b'", "text=1,,"),
    ],
    ids=lambda arguments: arguments[:30],
)
def test_what_has_no_meaning_in_json_is_no_finished_call(arguments):
    assert outcome(olmo_call(arguments)) is None


@pytest.mark.parametrize("arguments", ["{text:}", "{text}", "{,text:1}", "{text:[1,2"])
def test_nor_is_gemmas_malformed_call(arguments):
    assert outcome(f"<|tool_call>call:write{arguments}<tool_call|>", "gemma4") is None


def test_no_dialect_reports_it_as_finished():
    model = published_model("olmo3_instruct")
    output = "<function_calls>write(text='a')\nwrite(text=2j)\nwrite()</function_calls>"
    tools = [{"type": "function", "name": "write"}]
    items = model.reply(output, dialect=responses.DIALECT, input="Go.", tools=tools)["output"]
    assert [item["status"] for item in items] == ["completed", "incomplete"]
    tools = [{"name": "write", "input_schema": {"type": "object"}}]
    message = model.reply(output, dialect=messages.DIALECT, messages=[QUESTION], tools=tools)
    assert message["stop_reason"] == "end_turn"
    assert "INVALID_JSON" in message["content"][-1]["input"]


def test_comments_may_stand_between_calls():
    calls = "[ # both\n write(text=1), # one\n write(text=2) # two\n]"
    output = f"<|tool_call_start|>{calls}<|tool_call_end|>"
    assert read("lfm2_2_5_v4", output, WRITE) == ("", [{"text": 1}, {"text": 2}])


def test_a_bare_value_may_be_in_python_too():
    offered = tool("write", {"text": {"type": "array"}})
    output = qwen_call(text="{'a', (1, 2)}")
    assert read("qwen3_coder", output, offered) == ("", [{"text": ["a", [1, 2]]}])


def test_pythons_warnings_about_a_call_stay_out_of_the_log():
    """In a process of its own, since pytest replaces the filters for warnings."""
    program = "from gateway.text.parsing.python_values import *; python_as_json('1if 1 else 2')"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, check=True)
    assert done.stderr == b""


FRAGMENTS = [*"()[]{},:'\"#\n\\ +-*.=", "1", "e999", "j", "b", "f", "r", "'a'", "None", "path="]


@seeded(100)
@given(source=joined(FRAGMENTS, 6), wrapped=st.sampled_from(["{}", "[{}]", "{{{}}}", "({})"]))
def test_any_source_gives_json_or_no_finished_call(source, wrapped):
    arguments = outcome(olmo_call(f"text={wrapped.format(source)}"))
    assert arguments is None or "text" in arguments
