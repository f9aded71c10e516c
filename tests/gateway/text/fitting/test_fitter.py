import json

import pytest

from gateway.api.dialects import messages
from gateway.text.chat_template import ChatTemplate
from tests.support.published_templates import files_for, files_of
from tests.support.scripted_model import QUESTION, ScriptedModel, published_model, tool
from tidegate.runtime.errors import ApiError

SYSTEM = {"role": "system", "content": "Be brief."}
NEXT = {"role": "user", "content": "And then?"}
CONTINUED = {"continue_final_message": True}

# With the demands of Mistral Nemo's: the system prompt goes only into a last turn of the user's,
# texts alternate even across calls, calls have no words, and ids have nine characters.
PARTICULAR = """\
{%- set system = messages[0].content if messages[0].role == 'system' else '' %}
{%- set turns = messages[1:] if system else messages %}
{%- for turn in turns if turn.role != 'tool' and not turn.tool_calls %}
    {%- if turn.role != loop.cycle('user', 'assistant') %}{{ raise_exception('Order') }}{% endif %}
{%- endfor %}
{%- for turn in turns %}
    {%- if turn.role == 'user' %}[INST]{{ system if loop.last }}{{ turn.content }}[/INST]
    {%- elif turn.role == 'tool' %}[RESULT]{{ turn.content }}[/RESULT]
    {%- elif not turn.tool_calls %}{{ turn.content }}</s>
    {%- endif %}
    {%- for call in turn.tool_calls %}
        {%- if call.id | length != 9 %}{{ raise_exception('Id') }}{% endif -%}
        [CALL]{{ call.function.name }}{{ call.function.arguments.text }}
    {%- endfor %}
{%- endfor %}"""
particular = ScriptedModel(files_for(PARTICULAR))


def calling(*ids, content=None, arguments=None):
    calls = [
        {"id": id, "function": {"name": "get", "arguments": arguments or json.dumps({"text": id})}}
        for id in ids
    ]
    return {"role": "assistant", "content": content, "tool_calls": calls}


def result(id, text=None):
    return {"role": "tool", "tool_call_id": id, "content": text or f"for {id}"}


def prompt(name, *turns, **body):
    return published_model(name).prompt(messages=turns, **body)


@pytest.mark.parametrize(
    ("sent", "meant"),
    [
        (
            [calling("a", "b"), result("b"), result("a")],
            [calling("a", "b"), result("a"), result("b")],
        ),
        (
            [calling("a", "b"), result("b")],
            [calling("a", "b"), result("a", "(no result)"), result("b")],
        ),
        (
            [calling("a"), NEXT, calling("b"), result("b"), result("a")],
            [calling("a"), result("a"), NEXT, calling("b"), result("b")],
        ),
        (
            [calling("a", "b"), result(None, "for b"), result("a")],
            [calling("a", "b"), result("a"), result("b")],
        ),
        (
            [calling("a"), result("a"), calling("b"), result("a", "again"), result("b")],
            [
                *(calling("a"), result("a"), calling("b"), result("b")),
                {"role": "user", "content": "The tool's result: again"},
            ],
        ),
    ],
    ids=["swapped", "missing", "late", "no id", "twice"],
)
def test_a_result_follows_its_own_call(sent, meant):
    assert prompt("qwen3", QUESTION, *sent) == prompt("qwen3", QUESTION, *meant)


@pytest.mark.parametrize("id", ["", "same"])
def test_calls_with_one_id_are_told_apart_for_a_template_that_looks_them_up(id):
    turn = calling(id, id)
    turn["tool_calls"][1]["function"]["name"] = "put"
    text = prompt("gemma4_v10", QUESTION, turn, result(id, "got"), result(id, "done"))
    assert 'response:get{value:<|"|>got' in text and 'response:put{value:<|"|>done' in text


def test_a_result_without_a_call_keeps_its_role_where_the_template_takes_it():
    assert "<tool_response>\nfor a" in prompt("qwen3", QUESTION, result("a"))
    text = prompt("gptoss", result("a"), calling("a"), result("a", "High."))
    assert "user<|message|>The tool's result: for a" in text and "functions.get to=" in text


@pytest.mark.parametrize(
    ("turns", "expected"),
    [
        ([SYSTEM, QUESTION], "[INST]Be brief.What now?[/INST]"),
        (
            [SYSTEM, QUESTION, calling("a"), result("a")],
            "[INST]Be brief.\n\nWhat now?[/INST][CALL]geta[RESULT]for a[/RESULT]",
        ),
        (
            [QUESTION, calling("a"), result("a"), NEXT],
            "[INST]What now?[/INST][CALL]geta[RESULT]for a[/RESULT]</s>[INST]And then?[/INST]",
        ),
        (
            [QUESTION, calling("a", content="Wait."), result("a")],
            "[INST]What now?[/INST]Wait.</s>[CALL]geta[RESULT]for a[/RESULT]",
        ),
    ],
)
def test_a_particular_template_gets_only_the_rewrites_that_it_needs(turns, expected):
    assert particular.prompt(messages=turns) == expected


def test_neighbours_are_joined_only_for_a_template_that_wants_alternation():
    assert "What now?\n\nAnd then?" in prompt("gemma3", QUESTION, NEXT)
    assert prompt("qwen3", QUESTION, NEXT).count("<|im_start|>user") == 2


def test_a_tool_loop_needs_no_turn_of_the_users():
    text = prompt("qwen3_5_think", SYSTEM, calling("a"), result("a"), tools=[tool("get")])
    assert "Be brief.<|im_end|>\n<|im_start|>user\n<|im_end|>\n<|im_start|>assistant" in text
    assert "<tool_response>\nfor a" in text


@pytest.mark.parametrize("arguments", ['{"text": "cut', '["cut"]'])
def test_arguments_that_are_no_object_are_kept(arguments):
    text = prompt("qwen3_5_think", QUESTION, calling("a", arguments=arguments), result("a"))
    assert f"<parameter=INVALID_JSON>\n{arguments}\n" in text


def test_a_text_that_the_template_would_refuse_or_cut_for_a_tag_is_kept_exactly():
    answer = {"role": "assistant", "content": "Write <|channel|>final<|message|>."}
    assert answer["content"] in prompt("gptoss", QUESTION, answer, NEXT)
    answer = {"role": "assistant", "content": "It ends at </think>.", "reasoning": "Hmm."}
    assert answer["content"] in prompt("deepseek_r1_distill", QUESTION, answer, NEXT)


def test_words_before_calls_are_kept_without_costing_the_current_thought():
    past = [calling("a", content="First."), result("a"), {"role": "assistant", "content": "Four."}]
    current = [calling("b", content="Second.") | {"reasoning": "Hmm."}, result("b")]
    text = prompt("gptoss", QUESTION, *current * 9, *past, NEXT, *current)
    assert "First." in text and "analysis<|message|>Hmm.\nSecond." in text


@pytest.mark.parametrize("thought", ["<think>Hmm.</think>", "Hmm.\n</think>", "Hmm.</think>"])
@pytest.mark.parametrize("words", ["Four.", "It ends at </think>, I know."])
def test_an_earlier_thought_is_the_templates_to_drop(thought, words):
    answer = {"role": "assistant", "content": thought + words}
    text = prompt("deepseek_r1_distill", QUESTION, answer, NEXT)
    assert "Hmm." not in text and words in text


def test_a_closing_tag_alone_ends_no_thought_unless_the_prompt_opens_one():
    answer = {"role": "assistant", "content": "The tag is\n</think>\nand no other."}
    assert answer["content"] in prompt("qwen3", QUESTION, answer, NEXT)


@pytest.mark.parametrize(
    "turn",
    [{"content": "<think>\nHmm.\n</think>\n\nIt is"}, {"content": "It is", "reasoning": "Hmm."}],
)
@pytest.mark.parametrize("name", ["deepseek_r1_distill", "qwen3"])
def test_a_continued_turn_keeps_its_thought(name, turn):
    text = prompt(name, QUESTION, {"role": "assistant", **turn}, **CONTINUED)
    assert text.endswith("<think>\nHmm.\n</think>\n\nIt is") and text.count("<think>") == 1


def test_a_turn_with_calls_cannot_be_continued():
    with pytest.raises(ApiError, match="calls would be cut off"):
        prompt("qwen3", QUESTION, calling("a", content="Wait."), **CONTINUED)


def test_a_past_refusal_is_the_turns_text():
    refusal = {"role": "assistant", "content": None, "refusal": "I won't."}
    assert "assistant\nI won't.<|im_end|>" in prompt("qwen3", QUESTION, refusal, NEXT)


def test_a_failed_result_says_so():
    use = {"type": "tool_use", "id": "a", "name": "get", "input": {"text": "a"}}
    failure = {"type": "tool_result", "tool_use_id": "a", "content": "No file.", "is_error": True}
    turns = [{"role": "assistant", "content": [use]}, {"role": "user", "content": [failure]}]
    expected = prompt("qwen3", QUESTION, calling("a"), result("a", "Error: No file."))
    assert prompt("qwen3", QUESTION, *turns, dialect=messages.DIALECT) == expected


def test_a_known_outline_runs_the_template_once(monkeypatch):
    model = ScriptedModel(files_of("gptoss"))

    def loop(rounds):
        turns = [SYSTEM, QUESTION]
        for number in range(rounds):
            ids = [f"a{number}", f"b{number}"]
            turns += [calling(*ids), *map(result, ids), SYSTEM]
        return model.prompt(messages=turns, tools=[tool("get")])

    loop(10)
    runs = []
    render = ChatTemplate.render
    monkeypatch.setattr(
        ChatTemplate, "render", lambda *args, **named: runs.append(1) or render(*args, **named)
    )
    assert "for b29" in loop(30)
    assert len(runs) == 1
