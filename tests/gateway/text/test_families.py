"""Every family's output is read back exactly. Its published template writes that output."""

import json
import re
from dataclasses import replace
from functools import cache

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers.utils.chat_parsing import parse_response

from gateway.text.codec import Codec
from gateway.text.formats import CALL_FORMATS, DSML, HERMES, THOUGHT_FORMATS
from gateway.text.sandbox import compile_template
from tests.gateway.text.models import NEMO_LIKE
from tests.gateway.text.splits import joined, seeded
from tests.support.published_templates import PUBLISHED, files_for, files_of, source_of
from tests.support.scripted_model import QUESTION, ScriptedModel, published_model, tool
from tidegate.protocol.model import RESPONSE_TEMPLATE
from tidegate.runtime.errors import ApiError

# By template: the tool parser, the reasoning parser, and TRL's response template if it has one.
FAMILIES = {
    "qwen2_5": ("hermes", None, "qwen3_template"),
    "qwen3": ("hermes", "qwen3", "qwen3_template"),
    "qwen3_thinking_2507": ("hermes", "qwen3", "qwen3_template"),
    "qwen3_coder": ("qwen3_xml", None, "qwen3_5_template"),
    "qwen3_coder_v2": ("qwen3_xml", None, None),
    "qwen3_6": ("qwen3_xml", "qwen3", "qwen3_5_template"),
    "nemotron_3_nano": ("qwen3_xml", "qwen3", "nemotron_3_template"),
    "llama3_1": ("llama3_json", None, "llama3_template"),
    "mistral_large_4": ("mistral", "mistral", None),
    "nemo_like": ("mistral", None, None),
    "glm4moe": ("glm45", "qwen3", "glm4moe_template"),
    "glm4_7": ("glm45", "qwen3", "glm4moe_template"),
    "gptoss": ("openai", "openai_gptoss", "gptoss_template"),
    "gemma4": ("gemma4", "gemma4", "gemma4_template"),
    "gemma4_v10": ("gemma4", "gemma4", "gemma4_template"),
    "olmo3_instruct": ("olmo3", None, None),
    "lfm2_2_5_v4": ("lfm2", "qwen3", None),
    "deepseekv4_1_flash": ("deepseek_v41", "deepseek_v41", None),
    "deepseek_v4_like": ("deepseek_v4", "deepseek_v4", None),
    "muse_glimmer": ("muse_glimmer", "muse_glimmer", None),
    "inkling": ("inkling", "inkling", None),
}
ONE_CALL_AND_NO_WORDS = {"llama3_1", "gptoss"}
NO_WORDS_BEFORE_CALLS = ONE_CALL_AND_NO_WORDS | {
    "nemo_like",
    "gemma4",
    "gemma4_v10",
    "muse_glimmer",
}
THINKING = {"enable_thinking": True}

PROPERTIES = {
    "count": {"type": "integer"},
    "flag": {"type": "boolean"},
    "items": {"type": "array"},
    "maybe": {"anyOf": [{"type": "number"}, {"type": "null"}]},
    "nested": {"type": "object"},
    "text": {"type": "string"},
}
TOOLS = [tool("get", PROPERTIES), tool("get_tide", PROPERTIES)]

FRAGMENTS = ["tide", "é🌊", "12", "true", "<b>", "</", "<|", "[T", "\\n", *" \n\t\"'\\{}[](),:=<>"]
strings = joined(FRAGMENTS, 6)
prose = joined(FRAGMENTS, 8).map(lambda text: f"So {text}.")
numbers = st.integers(-(10**12), 10**12) | st.floats(-1e30, 1e30, allow_subnormal=False)
keys = st.sampled_from(["a", "b c", "é", "x-1"])
values = st.recursive(
    st.none() | st.booleans() | numbers | strings,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=3),
    max_leaves=5,
)
arguments = st.fixed_dictionaries(
    {},
    optional={
        "count": st.integers(),
        "flag": st.booleans(),
        "items": st.lists(values, max_size=3),
        "maybe": st.none() | numbers,
        "nested": st.dictionaries(keys, values, max_size=3),
        "text": strings,
    },
)
calls = st.lists(st.tuples(st.sampled_from(["get", "get_tide"]), arguments), max_size=3)
sizes = st.lists(st.integers(1, 9), min_size=1, max_size=5)

_templates = {}

pytestmark = pytest.mark.slow


@cache
def model_of(family):
    if family == "nemo_like":
        return ScriptedModel(files_for(NEMO_LIKE))
    if family == "deepseek_v4_like":  # V4.1's template with V4's tags, whose DSML is plain text
        source = source_of("deepseekv4_1_flash").replace(" calls>", "tool_calls>")
        source = re.sub(" (invoke|parameter)(>| name=)", r"\1\2", source)
        return ScriptedModel(files_for(source, spelled_out=[DSML]))
    return published_model(family)


def rendered_turn(family, thought, content, calls, tools=TOOLS):
    """The prompt, and what a model writes after it for the template to render this turn."""
    files = model_of(family).files
    if family not in _templates:
        _templates[family] = compile_template(files.chat_templates["default"], str)
    turn = {"role": "assistant", "content": content}
    if thought:
        turn |= dict.fromkeys(["reasoning_content", "thinking"], thought)
    if calls:
        functions = [{"name": name, "arguments": given} for name, given in calls]
        turn["tool_calls"] = [{"id": "a1b2c3d4e", "function": each} for each in functions]
    variables = {"tools": tools, **THINKING, **files.special_tokens}
    prompt = _templates[family].render(messages=[QUESTION], add_generation_prompt=True, **variables)
    whole = _templates[family].render(messages=[QUESTION, turn], **variables)
    assert whole.startswith(prompt)
    output = whole.removeprefix(prompt)
    for end in (files.special_tokens["eos_token"], "<|call|>", "<|tool_response>"):
        output = output.removesuffix(end + "\n").removesuffix(end)
    return prompt, output


def possible_turn(family, thought, content, calls):
    """Without what the family's template can't render."""
    if not FAMILIES[family][1] or (family == "gemma4" and not calls):
        thought = ""
    if family in ONE_CALL_AND_NO_WORDS:
        calls = calls[:1]
    if calls and family in NO_WORDS_BEFORE_CALLS:
        content = ""
    return thought, content if content or calls else "So.", calls


def loaded(parts):
    thought, content, calls = parts
    return thought, content, [(name, json.loads(given)) for name, given in calls]


@pytest.mark.parametrize("family", FAMILIES)
@seeded(25)
@given(thought=prose, content=prose | st.just(""), calls=calls, sizes=sizes, spelled=st.booleans())
def test_a_rendered_turn_is_read_back_however_it_is_split(
    family, thought, content, calls, sizes, spelled
):
    model = model_of(family)
    turn = possible_turn(family, thought, content, calls)
    _, output = rendered_turn(family, *turn)
    if spelled:  # so that the tags are split too
        output = [token for char in output for token in model.encode(char)]
    body = {"tools": TOOLS, "chat_template_kwargs": THINKING}
    whole = model.says(output, **body)
    assert loaded(whole) == turn
    assert model.streams(output, sizes=sizes, **body) == whole


def test_the_families_cover_every_format():
    formats = [model_of(family).codec.formats for family in FAMILIES]
    assert {each.calls_for("auto") for each in formats} == set(CALL_FORMATS)
    assert {each.thoughts for each in formats} == {None, *THOUGHT_FORMATS}
    for found, (tool_parser, reasoning_parser, _) in zip(formats, FAMILIES.values(), strict=True):
        assert found.calls_for("auto") == found.calls_for(tool_parser)
        assert found.thoughts == found.thoughts_for(reasoning_parser or "none")


def test_a_thought_is_read_under_a_template_that_renders_none():
    parts = published_model("olmo3_think").streams("Hmm.\n</think>\n\nFour.")
    assert parts == ("Hmm.", "Four.", [])


def response_template(family):
    from trl import chat_template_utils

    return getattr(chat_template_utils, FAMILIES[family][2])


WITH_REFERENCE = [family for family, (_, _, reference) in FAMILIES.items() if reference]
GIVEN = {"count": 3, "flag": True, "items": [1, "a"], "nested": {"a": 1.5}, "text": "75001"}


@pytest.mark.parametrize("family", WITH_REFERENCE)
@pytest.mark.parametrize("calls", [[], [("get", GIVEN), ("get_tide", {"text": 'a "b"\nc'})]])
def test_transformers_reads_the_same(family, calls):
    turn = possible_turn(family, "Hmm, a < b.", "Let me see.", calls)
    prompt, output = rendered_turn(family, *turn)
    end = "<|call|>" if calls and family == "gptoss" else ""
    end = end or model_of(family).files.special_tokens["eos_token"]
    theirs = parse_response(output + end, response_template(family), prefix=prompt, tools=TOOLS)
    functions = [call["function"] for call in theirs.get("tool_calls", ())]
    ours = model_of(family).says(output, tools=TOOLS, chat_template_kwargs=THINKING)
    assert loaded(ours) == (
        theirs.get("reasoning_content") or theirs.get("thinking", ""),
        # It takes the header of Harmony's next message for content.
        theirs.get("content", "").replace("<|start|>assistant", "").strip(),
        [(function["name"], function["arguments"]) for function in functions],
    )


@pytest.mark.parametrize("family", WITH_REFERENCE)
def test_a_response_template_wins_over_the_chat_template(family):
    other = files_of("olmo3_instruct")
    stated = {RESPONSE_TEMPLATE: json.dumps(response_template(family))}
    formats = Codec(replace(other, chat_templates=other.chat_templates | stated)).formats
    own = model_of(family).codec.formats
    assert formats.calls_for("auto") == own.calls_for("auto")
    assert formats.thoughts == own.thoughts or not own.thoughts


@pytest.mark.parametrize(
    "stated",
    [
        "[]",
        '{"fields": 1}',
        '{"fields": {"tool_calls": {"open_pattern": "("}}}',
        "lfm2_2_5_template",
    ],
)
def test_a_response_template_that_fits_no_format_chooses_none(stated):
    from trl import chat_template_utils

    if hasattr(chat_template_utils, stated):
        stated = json.dumps(getattr(chat_template_utils, stated))
    files = files_of("smollm2")
    templates = files.chat_templates | {RESPONSE_TEMPLATE: stated}
    assert Codec(replace(files, chat_templates=templates)).formats.calls == ()


@pytest.mark.parametrize("name", PUBLISHED)
def test_no_published_template_is_misread(name):
    """Either "auto" is refused, or a call is read with nothing left over."""
    model = published_model(name)
    if not model.codec.shows_tools or name in ("lfm2", "lfm2_v3"):  # so it renders no call
        format = model.codec.formats.calls_for("auto") if model.codec.shows_tools else HERMES
        output = format.example
        if model.parse(tools=[tool("name")]).request.text.parsing.start == "thought":
            output = model.codec.formats.thoughts.close + output
        assert model.codec.shows_tools or format.example in model.prompt(tools=[tool("name")])
        _, content, calls = loaded(model.says(output, tools=[tool("name")]))
        assert (content, calls) == ("", [("name", {"key": "value"})])
        return
    if not model.codec.formats.calls:
        with pytest.raises(ApiError, match="work without --tool-call-parser"):
            model.parse(tools=TOOLS)
        return
    template = compile_template(model.files.chat_templates["default"], str)
    call = {"id": "a1b2c3d4e", "function": {"name": "get", "arguments": GIVEN}}
    turn = {"role": "assistant", "content": "", "tool_calls": [call]}
    whole = template.render(messages=[QUESTION, turn], tools=TOOLS, **model.files.special_tokens)
    format = model.codec.formats.calls_for("auto")
    start = format.open if "lfm2" in name or DSML in format.open else format.example[:9].strip()
    if format.framing:
        start = format.framing.call_header.format(name="get")
    output = whole[whole.rindex(start) :]
    output = output.rstrip().removesuffix("</assistant>")  # which is Laguna's end token
    if model.parse(tools=TOOLS).request.text.parsing.start == "thought":
        output = model.codec.formats.thoughts.close + output
    _, content, calls = loaded(model.says(output, tools=TOOLS))
    assert (content, calls) == ("", [("get", GIVEN)])


@pytest.mark.parametrize("name", PUBLISHED)
def test_whatever_we_answer_can_be_sent_back(name):
    model = published_model(name)
    if QUESTION["content"] not in _prompt_or_nothing(model):
        pytest.skip("this template takes a message only as a list of parts")

    def call(id, arguments):
        return {"id": f"call_{id * 24}", "function": {"name": "get", "arguments": arguments}}

    def result(id):
        return {"role": "tool", "tool_call_id": f"call_{id * 24}", "content": f"result-{id}"}

    calls = [call("a", '{"text": "first"}'), call("b", '{"text": "second"}')]
    messages = [
        QUESTION,
        {"role": "assistant", "content": "", "reasoning": "It was cut o"},
        QUESTION,
        {"role": "assistant", "content": "Write <|channel|>final<|message|>."},
        QUESTION,
        {"role": "assistant", "content": "Let me see.", "reasoning": "Hmm.", "tool_calls": calls},
        result("a"),
        result("b"),
    ]
    bare_tools = [{"type": "function", "function": {"name": "get"}}]
    prompt = model.prompt(messages=messages, tools=bare_tools, tool_choice="required")
    assert all(word in prompt for word in ("first", "second", "result-a", "result-b"))

    cut_off = '{"text": "cu'
    half_an_emoji = r'{"text": "\ud83c"}'
    for malformed in (cut_off, half_an_emoji):
        turn = {"role": "assistant", "content": None, "tool_calls": [call("c", malformed)]}
        sent_back = [*messages, turn, result("c")]
        assert "result-c" in model.prompt(messages=sent_back, tools=TOOLS, tool_choice="required")


@pytest.mark.parametrize("name", PUBLISHED)
def test_no_further_system_message_is_refused_or_lost(name):
    model = published_model(name)
    first = {"role": "system", "content": "Be brief."}
    if first["content"] not in _prompt_or_nothing(model, messages=[first, QUESTION]):
        pytest.skip("this template shows no system message that is a string")
    messages = [
        first,
        {"role": "developer", "content": "Use metres."},
        QUESTION,
        {"role": "assistant", "content": "Wait."},
        {"role": "developer", "content": "It is noon."},
        {"role": "user", "content": "And now?"},
        {"role": "system", "content": "Be kind."},
    ]
    prompt = model.prompt(messages=messages)
    assert [prompt.count(message["content"]) for message in messages] == [1] * len(messages)


def test_system_messages_keep_their_role_where_the_template_has_a_place_for_them():
    system = {"role": "system", "content": "Be brief."}
    messages = [system, system, QUESTION, system]
    turn = "<|im_start|>system\nBe brief.<|im_end|>"
    assert published_model("qwen3").prompt(messages=messages).count(turn) == 3
    fitted = published_model("qwen3_6").prompt(messages=messages)
    assert "system\nBe brief.\n\nBe brief.<|im_end|>" in fitted
    assert "user\nWhat now?\n\nBe brief.<|im_end|>" in fitted


def _prompt_or_nothing(model, **body):
    try:
        return model.prompt(**body)
    except ApiError:
        return ""


def test_ids_are_respelled_alike_in_a_call_and_its_result():
    model = model_of("nemo_like")
    message = model.reply('[TOOL_CALLS][{"name": "get", "arguments": {}}]', tools=TOOLS)
    message = message["choices"][0]["message"]
    result = {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": "High."}
    prompt = model.prompt(messages=[QUESTION, message, result], tools=TOOLS)
    id = prompt.partition('"id": "')[2].partition('"')[0]
    assert len(id) == 9 and id.isalnum() and f"[TOOL_RESULTS]{id}" in prompt


@pytest.mark.parametrize(
    ("family", "output", "thought", "content", "calls"),
    [
        (
            "gptoss",
            "<|channel|>commentary<|message|>Asking.<|end|><|start|>assistant"
            '<|channel|>commentary to=functions.get <|constrain|>json<|message|>{"count":1}',
            "",
            "Asking.",
            [("get", {"count": 1})],
        ),
        ("gptoss", "<|channel|>analysis to=python code<|message|>1 + 1", "1 + 1", "", []),
        ("gptoss", "No header.", "", "No header.", []),
        (
            "mistral_large_4",
            "[TOOL_CALLS]get[CALL_ID]a1b2c3d4e[ARGS]{}",
            "",
            "",
            [("get", {})],
        ),
        (
            "mistral_large_4",
            '[TOOL_CALLS] [{"name": "get", "arguments": {}}]',
            "",
            "",
            [("get", {})],
        ),
        ("mistral_large_4", "A [THINK]hmm[/THINK]B", "hmm", "A B", []),
        (
            "olmo3_instruct",
            "<function_calls>get(text='it\\'s \\x41', items=(1, None,), flag=True,)",
            "",
            "",
            [("get", {"text": "it's A", "items": [1, None], "flag": True})],
        ),
        (
            "qwen3_coder",
            "<tool_call><function=get><parameter=count>many</parameter>"
            "<parameter=other>[1]</parameter>",
            "",
            "",
            [("get", {"count": "many", "other": [1]})],
        ),
        ("glm4moe", "<tool_call>other\n</tool_call>", "", "<tool_call>other\n</tool_call>", []),
    ],
)
def test_what_models_write_beside_their_templates_is_read(family, output, thought, content, calls):
    assert loaded(model_of(family).streams(output, tools=TOOLS)) == (thought, content, calls)


@pytest.mark.parametrize("family", FAMILIES)
def test_arguments_stream_and_never_look_whole_if_cut_off(family):
    model = model_of(family)
    given = {"count": 12, "text": "high tide"}
    _, output = rendered_turn(family, *possible_turn(family, "Hmm.", "", [("get", given)]))
    body = {"tools": TOOLS, "chat_template_kwargs": THINKING}
    whole = model.says(output, **body)[2][0][1]
    seen = set()
    for end in range(output.index("get"), len(output)):
        for _, partial in model.says(output[:end], "length", **body)[2]:
            assert whole.startswith(partial)
            seen.add(partial)
    assert any(partial.endswith("high t") for partial in seen)


MARKUP = [piece for format in CALL_FORMATS for piece in (format.example, format.open, format.close)]
MARKUP += [tag for format in THOUGHT_FORMATS for tag in (format.open, format.close)]
MARKUP += [format.example[:-20] for format in CALL_FORMATS]


@pytest.mark.parametrize(
    "family", ["qwen3_6", "mistral_large_4", "gptoss", "gemma4", "olmo3_instruct", "inkling"]
)
@seeded(60)
@given(output=joined([*MARKUP, *FRAGMENTS], 8), sizes=sizes)
def test_any_output_gives_the_same_reply_streamed_or_not(family, output, sizes):
    body = {"tools": [tool("name")], "stop": ["12<", "e t"]}
    model = model_of(family)
    assert model.streams(output, sizes=sizes, **body) == model.says(output, **body)
