import json

import pytest

from tests.support.published_templates import PUBLISHED
from tests.support.scripted_model import published_model, tool

ITEM = {"type": "object", "properties": {"word_key": {"type": "string", "description": "word_a"}}}
# Every name and text that begins with "word_" must be in the prompt.
PARAMETERS = [
    {"properties": {"word_days": {"type": "integer", "enum": [1, 7], "default": 1}}},
    {"properties": {"word_mode": {"enum": ["word_on", None], "default": None}}},
    {"properties": {"word_id": {"oneOf": [{"type": "integer"}, ITEM], "default": 0}}},
    {"properties": {"word_any": True, "word_list": {"type": "array", "items": True}}},
    {"properties": {"word_pair": {"type": "array", "prefixItems": [ITEM, {"const": "word_b"}]}}},
    {"properties": {"word_maybe": {"type": ["string", "null"], "enum": ["word_c", None]}}},
    {"properties": {"word_items": {"type": "array", "items": ITEM}}},
    {"properties": {"word_item": {"$ref": "#/$defs/item"}}, "$defs": {"item": ITEM}},
    {"properties": {"type": {"type": "string", "description": "word_d"}, "items": ITEM}},
    {"properties": {"word_map": {"type": "object", "additionalProperties": ITEM}}},
    {"anyOf": [ITEM, {"properties": {"word_other": {}}}]},
]


def prompt_with(name, tools):
    return published_model(name).prompt(tools=tools, tool_choice="required")


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.slow] * (name != "gptoss")) for name in PUBLISHED],
)
def test_any_schema_is_shown(name):
    for parameters in PARAMETERS:
        function = {"name": "word_tool", "parameters": {"type": "object", **parameters}}
        prompt = prompt_with(name, [{"type": "function", "function": function}])
        words = [word for word in json.dumps(function).split('"') if word.startswith("word_")]
        assert [word for word in words if word not in prompt] == []


@pytest.mark.parametrize("name", ["gemma4", "gptoss", "qwen3_coder"])
@pytest.mark.parametrize(
    "schema",
    [
        {"type": "integer", "enum": [1, 4711], "default": 1},
        {"type": "number", "const": 4711.5},
        {"type": "integer", "maximum": 4711},
        {"type": "string", "pattern": "^4711"},
        {"type": "array", "items": {"type": "string", "minLength": 4711}},
    ],
)
def test_a_constraint_is_shown(name, schema):
    assert "4711" in prompt_with(name, [tool("get", {"key": schema})])


def test_constraints_that_the_template_shows_are_not_repeated():
    schema = {"type": "integer", "enum": [1, 4711], "minimum": 0}
    assert prompt_with("qwen3_coder", [tool("get", {"key": schema})]).count("4711") == 1


def test_only_a_tool_that_the_template_cannot_show_gets_its_schema_in_its_description():
    days = {"type": "integer", "enum": [1, 7], "default": 1}
    place = {"type": "string", "enum": ["port", "bay"], "description": "Where. "}
    tools = [tool("odd", {"days": days}), tool("plain", {"type": place}, required=["type"])]
    prompt = prompt_with("gptoss", tools)
    assert json.dumps(days) in prompt and "days?: number" in prompt
    assert '// A tool.\ntype plain = (_: {\n// Where. \ntype: "port" | "bay",' in prompt
