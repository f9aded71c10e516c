"""Arguments that aren't written as JSON get the values that the model meant."""

import ast
import json
import time

import pytest

from tests.support.scripted_model import GrammarRefused, published_model, tool

STRING = {"type": "string"}
WRITE = tool("write", {"path": STRING, "text": STRING})
STRICT_WRITE = tool("write", {"path": STRING, "text": STRING}, strict=True)


def read(family, output, *tools):
    """The answer and the calls, which are the same whole and streamed by the character."""
    model = published_model(family)
    whole = model.says(output, tools=tools)
    spelled = [token for char in output for token in model.encode(char)]
    assert model.streams(spelled, tools=tools) == whole
    _, content, calls = whole
    return content, [json.loads(given) for _, given in calls]


def qwen_call(**values):
    given = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function=write>\n{given}</function>\n</tool_call>"


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": ["string", "null"], "enum": ["none", "all", None]}, "none", "none"),
        ({"type": ["string", "null"], "enum": ["None", None]}, "None", "None"),
        ({"type": ["string", "null"], "enum": ["none", None]}, "None", None),
        ({"anyOf": [{"enum": ["all"]}, {"type": "null"}]}, "none", None),
        ({"type": ["string", "null"]}, "none", "none"),
        ({"type": ["string", "null"]}, "null", None),
        ({"type": ["string", "boolean"]}, "True", True),
        ({"allOf": [{"$ref": "#/$defs/zip"}]}, "29200", "29200"),
        ({"allOf": [{"$ref": "#/$defs/zip"}, {"minLength": 5}]}, "29200", "29200"),
        ({"$ref": "#/$defs/zip", "maxLength": 5}, "29200", "29200"),
        ({"$ref": "#/$defs/zip", "maxLength": 5}, '{"a": 1}', {"a": 1}),  # it fits neither way
        ({"oneOf": [{"type": "integer", "maximum": 9}, STRING]}, "10", "10"),
        ({"oneOf": [{"type": "integer", "maximum": 9}, STRING]}, "9", 9),
        ({"enum": ["1", 2]}, "1", "1"),
        ({"oneOf": [{"const": str(number)} for number in range(120)]}, "119", "119"),
        ({"enum": ["1", 2]}, "2", 2),
        ({"type": "number"}, "1e999", "1e999"),
        ({}, "12", 12),
        ({"$ref": "#/properties/text"}, "12", 12),
        ({"$ref": "https://schemas.invalid/text"}, "12", 12),
        ({"allOf": 1, "type": ["string", "integer"]}, "12", 12),
    ],
)
def test_a_bare_value_is_the_one_that_its_schema_accepts(schema, text, value):
    offered = tool("write", {"text": schema}, **{"$defs": {"zip": STRING}})
    assert read("qwen3_coder", qwen_call(text=text), offered) == ("", [{"text": value}])


@pytest.mark.parametrize(
    "keywords",
    [{"allOf": [{"properties": {"text": STRING}}]}, {"additionalProperties": STRING}],
)
def test_a_value_is_typed_by_any_part_of_its_tools_schema(keywords):
    offered = tool("write", **keywords)
    assert read("qwen3_coder", qwen_call(text="12"), offered) == ("", [{"text": "12"}])


@pytest.mark.parametrize("dialect", [{}, {"$schema": "http://json-schema.org/draft-07/schema#"}])
def test_no_schema_makes_a_value_slow_to_read(dialect):
    doubling = {f"n{n}": {"allOf": [{"$ref": f"#/$defs/n{n + 1}"}] * 2} for n in range(40)}
    backtracking = {"type": ["string", "integer"], "pattern": "^(1+)+2$"}
    properties = {"path": {"$ref": "#/$defs/n0"} | dialect, "text": backtracking | dialect}
    offered = tool("write", properties, **{"$defs": doubling | {"n40": {}}}, **dialect)
    published_model("qwen3_coder")
    began = time.process_time()
    _, calls = read("qwen3_coder", qwen_call(path="1", text="1" * 60), offered)
    assert calls == [{"path": 1, "text": int("1" * 60)}]
    assert time.process_time() - began < 5


XML = "<f>\n  <function>\n    <parameter>a</parameter>\n  </function>\n</f>"
QUOTING = [
    "end it with </parameter> and go on",
    "like </parameter><parameter=other> so",
    "like </parameter></function> so",
    "<parameter=path>\nx",
    "a\n<parameter=other>\nb",
    "<function>\n</function>",
]


@pytest.mark.parametrize(
    "text",
    [*QUOTING, "a\n</parameter>\nb", "a </parameter>", XML, "a\n</parameter>\n</function>\n</f>"],
)
def test_a_value_may_quote_the_formats_tags(text):
    calls = [{"path": "a", "text": text}]
    assert read("qwen3_coder", qwen_call(path="a", text=text), WRITE) == ("", calls)


@pytest.mark.parametrize("text", QUOTING)
def test_a_strict_value_may_quote_them_too(text):
    output = qwen_call(text=text)
    assert published_model("qwen3_coder").may_write(output, tools=[STRICT_WRITE])
    assert read("qwen3_coder", output, STRICT_WRITE) == ("", [{"text": text}])


BOTH = qwen_call(path="a", text="b")
GLM_BOTH = (
    "<tool_call>write<arg_key>path</arg_key><arg_value>a</arg_value>"
    "<arg_key>text</arg_key><arg_value>b</arg_value></tool_call>"
)


@pytest.mark.parametrize(
    ("family", "output"),
    [
        ("qwen3_coder", BOTH.replace("a\n</parameter>", "a")),
        ("qwen3_coder", BOTH.replace("b\n</parameter>", "b")),
        ("qwen3_coder", BOTH.replace("\n</parameter>", "")),
        ("qwen3_coder", BOTH.replace("\n</parameter>", "</parameter>")),
        ("qwen3_coder", BOTH.replace("\n", "").replace("a</parameter>", "a")),
        ("qwen3_coder", BOTH.replace("</function>\n", "")),
        ("qwen3_coder", BOTH.removeprefix("<tool_call>\n")),
        ("qwen3_coder", BOTH.removeprefix("<tool_call>\n").removesuffix("\n</tool_call>")),
        ("glm4moe", GLM_BOTH.replace("a</arg_value>", "a")),
        ("glm4moe", GLM_BOTH.replace("b</arg_value>", "b")),
    ],
)
def test_a_forgotten_tag_loses_nothing(family, output):
    both = {"path": "a", "text": "b"}
    assert read(family, output, WRITE) == ("", [both])
    assert read(family, f"Writing.\n{output}\n{output}", WRITE) == ("Writing.", [both, both])


BARE = BOTH.removeprefix("<tool_call>\n").removesuffix("\n</tool_call>")


@pytest.mark.parametrize(
    "output",
    [
        BOTH.replace("\n</parameter>\n</function>\n", "</parameter></function>"),
        BOTH.replace("b\n</parameter>", "b"),
        BARE,
    ],
)
def test_words_after_a_call_stay_out_of_its_last_value(output):
    content, calls = read("qwen3_coder", f"{output}\nDone.", WRITE)
    assert (content.strip(), calls) == ("Done.", [{"path": "a", "text": "b"}])


@pytest.mark.parametrize(
    "text",
    [
        "Use <function=write> for it.",
        "A\n<function=other>\n<b>",
        f"I will not run `{BARE}` here.",
        f"Such as:\n```xml\n{BARE}\n```\nSo.",
    ],
)
def test_text_that_only_names_the_inner_tag_stays_text(text):
    assert read("qwen3_coder", text, WRITE) == (text, [])


def test_a_call_without_its_opening_tag_is_still_held_to_a_strict_schema():
    model = published_model("qwen3_coder")
    assert model.may_write("So.\n" + BOTH.removeprefix("<tool_call>\n"), tools=[STRICT_WRITE])
    wrong = qwen_call(other="a").removeprefix("<tool_call>\n")
    for before in ("", "   ", "So.\n", "So.\n\t"):
        assert not model.may_write(before + wrong, tools=[STRICT_WRITE])
    assert model.may_write("Use <function=other> for it.", tools=[STRICT_WRITE])


@pytest.mark.filterwarnings("ignore:invalid escape")
@pytest.mark.parametrize(
    "source",
    [
        '"""a "b"\n""c"" \'d\'"""',
        "'''a\\'''\\\nb'''",
        '""',
        '""""""',
        r'r"\d+\"\n"',
        r'"\a\v\0\101\x41\u00e9\U0001f30a\N{WATER WAVE}"',
        r'"a\/b\d"',
        "'a' r'\\n' \"b\"",
        "[1_000, 0x1f, .5, 2., +3, -0b11, 'r']",
        "{'r': True, 'f': None}",
        '("a"\n "b")',
        "[(1), (1,), (), ((2, 3)), ([4, 5])]",
    ],
)
def test_a_literal_is_read_as_python_reads_it(source):
    output = f"<function_calls>write(text={source}, path='a')</function_calls>"
    calls = [{"text": json.loads(json.dumps(ast.literal_eval(source))), "path": "a"}]
    assert read("olmo3_instruct", output, WRITE) == ("", calls)


@pytest.mark.parametrize(
    ("source", "text"),
    [('"a" + "b"', "ab"), (r'"C:\users\x\N"', r"C:\users\x\N"), (r'"\ud83c\udf0a"', "🌊")],
)
def test_a_string_that_is_no_plain_literal_still_gives_json(source, text):
    output = f"<function_calls>write(text={source})</function_calls>"
    assert read("olmo3_instruct", output, WRITE) == ("", [{"text": text}])


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"type": "string", "pattern": "^(?!-)[a-z-]+$"}, "a"),
        ({"type": "array", "items": {"type": "string", "pattern": r"\b(a)\1"}}, ["a"]),
        ({"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}, 7),
        ({"type": "number", "maximum": 1.7976931348623157e308, "multipleOf": 1e-12}, 0.5),
        ({"type": "string", "maxLength": 2**53}, "a"),
        ({"patternProperties": {"^(?!x)": STRING}, "additionalProperties": False}, {"a": "b"}),
    ],
)
def test_a_keyword_that_cannot_be_enforced_is_ignored_unless_strict(schema, value):
    model = published_model("qwen3")
    properties = {"pattern": schema, "size": {"type": "integer", "maximum": 9}}

    def forced(size, strict=False):
        output = json.dumps([{"name": "f", "arguments": {"pattern": value, "size": size}}])
        offered = tool("f", properties, strict=strict)
        return model.may_write(output, tools=[offered], tool_choice="required")

    assert forced(9)
    assert not forced(10)
    with pytest.raises(GrammarRefused):
        forced(9, strict=True)
