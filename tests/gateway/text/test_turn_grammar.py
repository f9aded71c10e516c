"""What a worker's grammar lets a model write, and what the gateway then makes of it."""

import json
import random
import re
import uuid
from enum import Enum
from pathlib import Path

import jsonschema
import pytest
from pydantic import UUID4, create_model
from tokenizers import Tokenizer, decoders

from gateway.text.formats import TaggedCalls
from tests.gateway.text.models import sentencepiece
from tests.gateway.text.test_families import (
    FAMILIES,
    THINKING,
    loaded,
    model_of,
    possible_turn,
    rendered_turn,
)
from tests.support.scripted_model import GrammarRefused, ScriptedModel, published_model, tool
from tidegate.protocol.model import TokenizerFiles
from tidegate.runtime.errors import ApiError

PROPERTIES = {
    "at": {"$ref": "#/$defs/Place"},
    "code": {"type": "string", "pattern": "^[0-9]{2}$"},
    "count": {"type": "integer"},
    "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "port": {"$ref": "#/$defs/Port"},
    "text": {"type": "string", "description": "Any."},
}
DEFINITIONS = {
    "Port": {"enum": ["Brest", "Cork"], "type": "string"},
    "Place": {"type": "object", "properties": {"x": {"type": "boolean"}}, "required": ["x"]},
}
STRICT = tool("get", PROPERTIES, ["count", "port"], strict=True, **{"$defs": DEFINITIONS})
TOOLS = [STRICT, tool("get_tide", {"text": {"type": "string"}})]
AUTO = {"tools": TOOLS, "chat_template_kwargs": THINKING}
ANSWER = {"type": "object", "properties": {"sum": {"type": "integer"}}, "required": ["sum"]}
ANSWER["additionalProperties"] = False

pytestmark = pytest.mark.slow


def in_schema(schema, **more):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema, **more}}


def turn(family, content="", calls=()):
    parts = possible_turn(family, "Hmm, {no}.", content, list(calls))
    _, output = rendered_turn(family, *parts, tools=TOOLS)
    if family == "lfm2_2_5_v4":  # its template writes Python's values, and a grammar JSON's
        for value in (value for _, given in calls for value in given.values()):
            output = output.replace(f"={value!r}", f"={json.dumps(value)}")
    # Inkling's template writes a message even for no words.
    return output.replace("<|content_text|><|end_message|><|message_model|>", "")


@pytest.mark.parametrize("family", FAMILIES)
def test_strict_holds_under_auto(family):
    model = model_of(family)
    good = {"count": 3, "note": None, "port": "Cork", "text": 'a "b"\n<c>'}
    if family == "gemma4":
        del good["note"]  # its template writes Python's None
    calls = [("get", good), ("get_tide", {"text": "a"})]
    assert model.may_write(turn(family, "Let me see.", calls), **AUTO)
    assert model.may_write(turn(family, calls=calls[1:]), **AUTO)
    assert model.may_write(turn(family, "No call, as a < b."), **AUTO)
    for bad in (good | {"count": "many"}, good | {"port": "Rome"}, good | {"z": 1}, {"count": 3}):
        assert not model.may_write(turn(family, calls=[("get", bad)]), **AUTO)


@pytest.mark.parametrize("family", FAMILIES)
def test_beside_a_format_the_model_calls_or_answers_in_the_schema(family):
    model = model_of(family)
    body = AUTO | {"tools": TOOLS[1:], "response_format": in_schema(ANSWER)}
    calls = [("get_tide", {"text": "a"})]
    assert model.may_write(turn(family, calls=calls), **body)
    assert loaded(model.streams(turn(family, calls=calls), **body))[1:] == ("", calls)
    assert model.may_write(turn(family, '{"sum": 4}'), **body)
    assert model.streams(turn(family, '{"sum": 4}'), **body)[1:] == ('{"sum": 4}', [])
    assert not model.may_write(turn(family, "Four."), **body)


def wander(model, rng, start="", **body):
    """Random output within the grammar. It favours tags, and now and then spells one out."""
    allowed = model.allowed_after(**body)
    output = model.encode(start)
    tags = [*model.codec.control_tokens.values(), *model.encode('"]})')]
    words = ["<tool_call>", "</think>", "<think>", "</parameter>", "</arg_value>", '<|"|>', "null"]
    if "</parameter>" in model.files.chat_templates.get("default", ""):
        words += ["\n</parameter>", "</parameter>\n"]
    format = model.codec.formats.calls_for("auto")
    if isinstance(format, TaggedCalls) and format.after_value not in words:
        words += [format.after_value] * 3
    spelling = []
    while len(output) < 3000:
        tokens = allowed(output)
        if not spelling and rng.random() < 0.1:
            spelling = [token for char in rng.choice(words) for token in model.encode(char)]
        if spelling and spelling[0] in tokens:
            token = spelling.pop(0)
        else:
            spelling = []
            favoured = [token for token in tags if token in tokens]
            token = rng.choice(favoured if favoured and rng.random() < 0.2 else tokens)
        if token == model.end or (len(output) > 1000 and model.end in tokens):
            return output
        output.append(token)
    raise AssertionError(f"it never ended: {model.tokenizer.decode(output)!r}")


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("demand", ["strict", "schema", "regex", "forced"])
def test_whatever_the_grammar_allows_satisfies_the_request(family, demand):
    model = model_of(family)
    mixed = [STRICT, tool("other", {"a": {"type": "array", "uniqueItems": True, "maxItems": 0}})]
    body = (
        AUTO
        | {
            "strict": {"tools": [STRICT]},
            "schema": {"tools": [STRICT], "response_format": in_schema(ANSWER)},
            "regex": {"tools": None, "structured_outputs": {"regex": r" \n?[a-z<>/]{2,9} "}},
            "forced": {"tools": mixed, "tool_choice": "required"},
        }[demand]
    )
    rng = random.Random(family)
    for _ in range(6):
        _, content, calls = loaded(model.streams(wander(model, rng, **body), stop=["a"], **body))
        for name, given in calls:
            schema = mixed[name == "other"]["function"]["parameters"]
            jsonschema.validate(given, schema | {"additionalProperties": False})
        if demand == "regex":
            assert re.fullmatch(body["structured_outputs"]["regex"], content)
        elif demand == "forced":
            assert calls and not content
        elif demand == "schema" and not calls:
            jsonschema.validate(json.loads(content), ANSWER)


@pytest.mark.parametrize(
    ("family", "thought"),
    [
        ("qwen3", "<think>\nIs it {4}?\n</think>\n\n"),
        ("qwen3", ""),
        ("qwen3_6", "Is it {4}?\n</think>\n\n"),
        ("olmo3_think", "Is it {4}?</think>"),
    ],
)
def test_a_grammar_applies_after_the_thought(family, thought):
    model = published_model(family)
    body = {"response_format": in_schema(ANSWER)}
    assert model.may_write(thought + '{"sum": 4}', **body)
    assert not model.may_write(thought + "Four.", **body)
    assert not model.may_write(thought, **body)
    reasoning = "Is it {4}?" if thought else ""
    assert model.streams(thought + '{"sum": 4}', **body) == (reasoning, '{"sum": 4}', [])


def test_a_tag_within_a_constrained_answer_is_text():
    answer = '{"a": "<think>b</think><tool_call>{\\"name\\": \\"get\\"}"}'
    body = {"tools": TOOLS, "response_format": {"type": "json_object"}}
    assert published_model("qwen3").streams(answer, **body) == ("", answer, [])


def test_without_a_thought_the_grammar_is_one_that_any_worker_takes():
    body = {"response_format": in_schema(ANSWER), "reasoning_effort": "none"}
    assert published_model("qwen3").parse(**body).request.sampling.grammar[0] == "json"


class Port(Enum):
    BREST = "Brest"


def schema_of(kind):
    return create_model("Answer", value=(kind, ...)).model_json_schema()


def with_value(schema):
    return {"type": "object", "properties": {"value": schema}, "required": ["value"]}


ZOD_RECORD = {"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": {}}


@pytest.mark.parametrize(
    ("schema", "value", "keyword"),
    [
        (schema_of(set[int]), [1], "uniqueItems"),
        (schema_of(UUID4), str(uuid.UUID(int=1)), "uuid4"),
        (schema_of(Path), "a/b", "path"),
        (schema_of(dict[Port, int]), {"Brest": 1}, "propertyNames"),
        (with_value(ZOD_RECORD), {"a": 1}, "propertyNames"),
        (with_value({"oneOf": [{"type": "integer"}, {"type": "number"}]}), 1, "oneOf"),
    ],
)
@pytest.mark.parametrize("family", ["smollm2", "qwen3"])
def test_a_keyword_that_cannot_be_enforced_is_refused_only_if_strict(
    family, schema, value, keyword
):
    model = published_model(family)
    answer = json.dumps({"value": value})
    function = {"name": "f", "parameters": schema}
    assert model.may_write(answer, response_format=in_schema(schema))
    call = f'[{{"name": "f", "arguments": {answer}}}]'
    assert model.may_write(call, tools=[{"function": function}], tool_choice="required")
    strict_tools = [{"function": function | {"strict": True}}, tool("other")]
    for body in (
        {"response_format": in_schema(schema, strict=True)},
        {"tools": strict_tools, "tool_choice": "required"},
    ):
        with pytest.raises(GrammarRefused, match=keyword):
            model.allowed_after(**body)


def test_a_strict_schema_that_a_format_cannot_hold_is_refused_by_keyword():
    with pytest.raises(ApiError, match="minProperties"):
        published_model("glm4_7").parse(tools=[tool("f", PROPERTIES, strict=True, minProperties=1)])


def test_a_grammar_that_repeats_large_definitions_is_refused_before_it_is_built():
    properties = {f"p{n}": {"$ref": "#/$defs/Large", "title": str(n)} for n in range(5000)}
    large = {"Large": {"type": "object", "description": "a" * 100_000}}
    tools = [tool("f", properties, strict=True, **{"$defs": large})]
    with pytest.raises(ApiError, match="longer than the limit"):
        published_model("glm4_7").parse(tools=tools)


def test_a_forced_call_invents_no_keys():
    model = published_model("smollm2")
    body = {"tools": [tool("f", {"city": {}, "warm": {}})], "tool_choice": "required"}
    assert model.may_write('[{"name": "f", "arguments": {"city": 1, "warm": 1}}]', **body)
    assert not model.may_write('[{"name": "f", "arguments": {"city": 1, "cold": 1}}]', **body)


@pytest.mark.parametrize("as_end_token", [True, False])
def test_a_stop_token_that_is_ordinary_text_waits_for_the_grammars_end(as_end_token):
    files = published_model("smollm2").files
    tokenizer = Tokenizer.from_str(files.tokenizer_json)
    tokenizer.add_tokens(["END"])
    special = files.special_tokens | ({"eos_token": "END"} if as_end_token else {})
    model = ScriptedModel(TokenizerFiles(tokenizer.to_str(), files.chat_templates, special))
    stop = tokenizer.token_to_id("END")
    body = {"response_format": {"type": "json_object"}, "stop_token_ids": [stop]}
    allowed = model.allowed_after(**body)
    assert stop not in allowed(model.encode('{"port":"'))
    assert stop in allowed(model.encode('{"port":"a"}'))
    assert model.says('{"port":"a"}', include_stop_str_in_output=True, **body)[1] == '{"port":"a"}'


@pytest.mark.parametrize(
    "decoder",
    [
        "usual",
        decoders.Metaspace(),
        decoders.Sequence([decoders.Metaspace(), decoders.ByteFallback()]),
        decoders.Sequence([decoders.Replace("▁", " "), decoders.Fuse()]),
    ],
    ids=["usual", "metaspace", "metaspace and bytes", "replace"],
)
def test_grammars_hold_character_for_character_under_any_decoder(decoder):
    files = sentencepiece(metaspace=True)
    tokenizer = Tokenizer.from_str(files.tokenizer_json)
    if decoder != "usual":
        tokenizer.decoder = decoder
    model = ScriptedModel(
        TokenizerFiles(tokenizer.to_str(), files.chat_templates, files.special_tokens)
    )
    options = [" the end", "the end", "é a"]
    body = {"structured_outputs": {"choice": options}}
    rng = random.Random(0)
    assert {model.says(wander(model, rng, **body), **body)[1] for _ in range(20)} == set(options)
