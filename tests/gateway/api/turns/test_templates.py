"""Under every published template, a conversation goes on from the very tokens of its last reply."""

from dataclasses import replace
from random import Random

import pytest
from tokenizers import Tokenizer

from tests.gateway.api.turns.in_process import Episode
from tests.gateway.text import models
from tests.gateway.text.fitting.conversations import chat_body, random_turns, texts_of
from tests.gateway.text.test_families import (
    FAMILIES,
    THINKING,
    TOOLS,
    model_of,
    possible_turn,
    rendered_turn,
)
from tests.support.published_templates import files_for, files_of
from tests.support.scripted_model import QUESTION, ScriptedModel

BODY = {"tools": TOOLS, "chat_template_kwargs": THINKING}
CALLS = [("get", {"text": "a"}), ("get_tide", {"text": "b"})]
NEXT = {"role": "user", "content": "And then?"}
END_OF_CALLS = {
    "gptoss": "<|call|>",
    **dict.fromkeys(["gemma4", "gemma4_v10"], "<|tool_response>"),
    **dict.fromkeys(["glm4moe", "glm4_7"], "<|observation|>"),
}


def output_of(family, calls=(), end=None):
    _, output = rendered_turn(family, *possible_turn(family, "Hmm.", "Words.", list(calls)))
    usual = model_of(family).files.special_tokens["eos_token"]
    return output + (end or (END_OF_CALLS.get(family, usual) if calls else usual))


def after(message):
    """The results of its calls, or else a question."""
    ids = [call["id"] for call in message.get("tool_calls", ())]
    return [{"role": "tool", "tool_call_id": id, "content": "Seven."} for id in ids] or [NEXT]


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_each_turn_is_the_last_one_and_what_the_template_writes_after_it(family):
    episode = Episode(model_of(family))
    messages = [QUESTION]
    for calls in (CALLS[:1], CALLS, (), CALLS[1:], ()):
        prompt = "".join(episode.prompt(messages=messages, **BODY))
        output = output_of(family, calls)
        message = episode.says(output, messages=messages, **BODY)
        without_thought = {key: value for key, value in message.items() if "reasoning" not in key}
        messages += [without_thought, *after(message)]

        kept, new = episode.prompt(messages=messages, **BODY)
        assert kept == prompt + output
        last_token = episode.text(episode.model.encode(output)[-1:])
        afresh = episode.model.prompt(messages=messages, **BODY)
        assert afresh.endswith(last_token.replace("<|return|>", "<|end|>") + new)
        assert new.count("Seven.") == len(message.get("tool_calls", ()))
        assert new.count(NEXT["content"]) == (not calls)
        assert "Words." not in new


# Templates without a format of calls of ours, each with its model's own end token.
OTHERS = {
    "gemma3": "<end_of_turn>",
    "deepseekv3": "<\uff5cend▁of▁sentence\uff5c>",
    "phi3": "<|end|>",
    "cohere2": "<|END_OF_TURN_TOKEN|>",
    "smolvlm": "<end_of_utterance>",
    "laguna": "</assistant>",
}


def with_end_token(name, end):
    files = files_of(name)
    tokenizer = Tokenizer.from_str(files.tokenizer_json)
    tokenizer.add_special_tokens([end])
    named = files.special_tokens | {"eos_token": end}
    return ScriptedModel(replace(files, tokenizer_json=tokenizer.to_str(), special_tokens=named))


@pytest.mark.slow
@pytest.mark.parametrize("name", [*FAMILIES, *OTHERS])
def test_whatever_follows_a_reply_is_all_shown_and_nothing_before_it_twice(name):
    random = Random(name)
    model = with_end_token(name, OTHERS[name]) if name in OTHERS else model_of(name)
    output = f"Words.{OTHERS[name]}" if name in OTHERS else output_of(name)
    for _ in range(5):
        episode = Episode(model)
        before, later = random_turns(random)[:4], random_turns(random)[:4]
        body = chat_body(before) | {"tools": None, "tool_choice": "none"}
        body["messages"].append(QUESTION)
        body["messages"] += [episode.says(output, **body), NEXT, *chat_body(later)["messages"]]

        kept, new = episode.prompt(**body)
        afresh = model.prompt(**body)
        texts = [text for text in texts_of(later) if not text.startswith("about")]
        assert [text for text in [NEXT["content"], *texts] if text not in new] == []
        if kept:
            assert afresh.endswith(new)
            assert QUESTION["content"] not in new
        else:
            assert new == afresh
            assert {"system", "developer"} & {turn.role for turn in later}


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_the_template_ends_an_answer_that_ran_out_of_room(family):
    episode = Episode(model_of(family))
    output = output_of(family).partition("Words.")[0] + "Words"
    message = episode.says(output, messages=[QUESTION], **BODY)
    kept, new = episode.prompt(messages=[QUESTION, message, NEXT], **BODY)
    assert kept.endswith(output)
    assert episode.model.prompt(messages=[QUESTION, message, NEXT], **BODY).endswith("Words" + new)


@pytest.mark.parametrize("cut_after", ["Hm", '{"text": "'])
def test_a_reply_cut_off_in_a_thought_or_a_call_is_not_gone_on_from(cut_after):
    episode = Episode(model_of("qwen3"))
    output = output_of("qwen3", CALLS[:1]).partition(cut_after)[0] + cut_after
    message = episode.says(output, messages=[QUESTION], **BODY)
    kept, _ = episode.prompt(messages=[QUESTION, message, *after(message)], **BODY)
    assert not kept


def test_a_stop_string_stays_among_the_tokens():
    episode = Episode(model_of("qwen2_5"))
    message = episode.says("Act. Observation: high", messages=[QUESTION], stop="Observation:")
    kept, new = episode.prompt(messages=[QUESTION, message, NEXT])
    assert kept.endswith("Act. Observation:")
    assert new.startswith("<|im_end|>\n<|im_start|>user")


@pytest.mark.parametrize(
    ("family", "calls", "end", "goes_on"),
    [
        ("qwen3", CALLS, "<|endoftext|>", True),
        ("llama3_1", CALLS[:1], "<|eom_id|>", True),
        # These say what comes next, and something else does.
        ("glm4_7", CALLS, "<|user|>", False),
        ("glm4_7", (), "<|observation|>", False),
        ("gemma4", CALLS, "<turn|>", False),
        ("gemma4", (), "<|tool_response>", False),
    ],
)
def test_another_end_token_will_do_if_it_only_ends_the_turn(family, calls, end, goes_on):
    episode = Episode(model_of(family))
    message = episode.says(output_of(family, calls, end), messages=[QUESTION], **BODY)
    kept, new = episode.prompt(messages=[QUESTION, message, *after(message)], **BODY)
    assert kept.endswith(end) == goes_on
    afresh = episode.model.prompt(messages=[QUESTION, message, *after(message)], **BODY)
    assert afresh.endswith(episode.text([episode.model.end]) + new) if goes_on else new == afresh


def test_a_base_model_goes_on_though_it_lacks_its_templates_end_token():
    episode = Episode(model_of("qwen2_5"), end_tokens=["<|endoftext|>"])
    message = episode.says(
        output_of("qwen2_5", CALLS, "<|endoftext|>"), messages=[QUESTION], **BODY
    )
    _, new = episode.prompt(messages=[QUESTION, message, *after(message)], **BODY)
    assert new.startswith("\n<|im_start|>user\n<tool_response>")


def test_two_calls_under_a_template_that_shows_one_a_turn_start_a_new_trajectory():
    episode = Episode(model_of("llama3_1"))
    output = '{"name": "get", "parameters": {}}; {"name": "get_tide", "parameters": {}}<|eot_id|>'
    message = episode.says(output, messages=[QUESTION], **BODY)
    assert len(message["tool_calls"]) == 2
    kept, _ = episode.prompt(messages=[QUESTION, message, *after(message)], **BODY)
    assert not kept


def test_a_system_message_that_the_template_moves_to_the_top_is_not_lost():
    template = (
        "{% for m in messages if m.role == 'system' %}{{ m.content }}{% endfor %}"
        "{% for m in messages if m.role != 'system' %}{{ m.content }}<|im_end|>{% endfor %}"
    )
    episode = Episode(ScriptedModel(files_for(template)))
    messages = [QUESTION, episode.says("Words.<|im_end|>", messages=[QUESTION]), NEXT]
    assert episode.prompt(messages=messages)[0]
    kept, new = episode.prompt(messages=[*messages, {"role": "system", "content": "Be brief."}])
    assert not kept
    assert new.startswith("Be brief.")


@pytest.mark.parametrize("tokenizer", ["qwen", "llama3", "metaspace", "prepend"])
def test_new_text_is_tokenised_as_in_the_whole_and_makes_no_special_token(tokenizer):
    episode = Episode(ScriptedModel(models.files_of(tokenizer)))
    end = episode.model.files.special_tokens["eos_token"]
    messages = [QUESTION, episode.says(f"the{end}", messages=[QUESTION])]
    messages.append({"role": "user", "content": f"a {end} the"})
    request = episode.parse(messages=messages).request
    kept = request.turn_start.kept_tokens
    new = request.prompts[0][kept:]
    assert kept
    assert new.count(episode.model.end) == 1
    assert episode.model.parse(messages=messages).request.prompts[0][-len(new) :] == new
