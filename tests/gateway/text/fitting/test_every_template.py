"""Random conversations under every template that TRL ships."""

import re
from contextlib import suppress
from dataclasses import replace
from random import Random

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from tests.gateway.text.fitting import conversations
from tests.gateway.text.fitting.conversations import calls_of, chat_body, texts_of
from tests.support.published_templates import FOLDER, PUBLISHED
from tests.support.scripted_model import QUESTION, published_model

pytestmark = pytest.mark.slow

SHIPPED = sorted(path.stem for path in FOLDER.glob("*.jinja"))


@pytest.mark.parametrize("name", SHIPPED)
def test_any_conversation_is_whole_and_the_same_in_every_dialect(name):
    random = Random(name)
    for _ in range(10 if name in PUBLISHED else 2):
        check(published_model(name), conversations.random_turns(random))


def check(model, turns):
    prompt = model.prompt(**chat_body(turns))
    assert [text for text in texts_of(turns) if text not in prompt] == []
    assert results_are_paired(prompt, turns)

    theirs = prompt_of_transformers(model, turns)
    assert theirs is None or prompt == theirs

    if conversations.responses_can_say(turns):
        assert model.prompt(**conversations.responses_body(turns)) == prompt
    if any(turn.role == "developer" for turn in turns):  # which Messages doesn't have
        turns = [replace(turn, role=turn.role.replace("developer", "system")) for turn in turns]
        prompt = model.prompt(**chat_body(turns))
    assert model.prompt(**conversations.messages_body(turns)) == prompt


@pytest.mark.parametrize("name", PUBLISHED)
def test_any_conversation_shows_who_spoke(name):
    random = Random(f"{name} with names")
    turns = conversations.with_names(conversations.random_turns(random)[:8], random)
    prompt = published_model(name).prompt(**chat_body(turns))
    assert [text for text in texts_of(turns) if text not in prompt] == []
    assert results_are_paired(prompt, turns)
    for turn in turns:
        if turn.name and turn.role != "assistant":
            assert f"{turn.name}: {turn.text}" in prompt
        elif turn.name and turn.text:
            speakers = re.findall(r"Next speaker: (\w+)", prompt.partition(turn.text)[0])
            assert speakers[-1] == turn.name


def results_are_paired(prompt, turns):
    """Results are in the order of their calls, and none is labelled with another's tool."""
    calls = [call for call in calls_of(turns) if call.result]
    results = [prompt.index(call.result) for call in calls]
    values = [prompt.index(call.value) for call in calls]
    for call, value, result in zip(calls, values, results, strict=True):
        label = re.split(r"(?:value|result)\d{4}", prompt[value:result])[-1]
        names = re.findall(r"tool\d{4}", label)
        if value > result or names[-1:] not in ([], [call.name]):
            return False
    return results == sorted(results) and values == sorted(values)


def prompt_of_transformers(model, turns):
    """None if it refuses the conversation, or leaves something out."""
    source = model.files.chat_templates["default"]
    developer = "developer" if re.search("['\"]developer['\"]", source) else "system"
    for no_text in ({}, {"content": ""}):
        with suppress(Exception):  # a template can raise anything
            (prompt,), _ = render_jinja_template(
                [conversations.transformers_messages(turns, no_text, developer)],
                tools=chat_body(turns)["tools"] or None,
                chat_template=source,
                add_generation_prompt=True,
                **model.files.special_tokens,
            )
            if all(text in prompt for text in texts_of(turns)):
                return prompt
    return None


@pytest.mark.parametrize("name", PUBLISHED)
def test_an_answer_that_quotes_a_thoughts_tag_is_whole(name):
    for tag in ("</think>", "<think> and </think>", "<|channel>", "<channel|>", "[/THINK]"):
        answer = {"role": "assistant", "content": f"word_before {tag} word_after"}
        prompt = published_model(name).prompt(messages=[QUESTION, answer, QUESTION])
        assert "word_before" in prompt and "word_after" in prompt


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_continued_turn_is_whole(name):
    model = published_model(name)
    thoughts = model.codec.formats.thoughts
    begun = [{"content": "begun_answer", "reasoning": "begun_thought"}]
    if thoughts:
        begun.append({"content": f"{thoughts.open}\nbegun_thought\n{thoughts.close}begun_answer"})
        begun.append({"content": f"{thoughts.open}\nbegun_thought begun_answer"})
    random = Random(name)
    for turn in begun:
        turns = conversations.random_turns(random)
        body = chat_body(turns)
        body["messages"].append({"role": "assistant", **turn})
        prompt = model.prompt(**body, continue_final_message=True)
        assert [text for text in [*texts_of(turns), "begun_thought"] if text not in prompt] == []
        assert prompt.endswith("begun_answer")
