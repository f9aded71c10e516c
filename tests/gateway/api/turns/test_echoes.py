"""A reply is known again however an agent sends it back, and an edit is not taken for it."""

import copy
import json

import pytest

from gateway.api.dialects import messages as anthropic
from gateway.api.dialects import responses
from tests.gateway.api.dialects.answers import call, thinking
from tests.gateway.api.turns.in_process import Episode
from tests.support.scripted_model import QUESTION, published_model, tool
from tidegate.runtime.errors import ApiError

END = "<|im_end|>"
TOOLS = [tool("tide", {"port": {"type": "string"}, "tidy": {"type": "boolean", "default": False}})]
OUTPUT = thinking("Ask.") + "Let me see.\n" + call("tide", '{"port":"Brést", "day": 1.0}') + END
NEXT = {"role": "user", "content": "And then?"}


@pytest.fixture
def episode():
    return Episode(published_model("qwen3"))


@pytest.fixture
def body(episode):
    """For the second turn, with a faithful echo."""
    system = {"role": "system", "content": "Be brief."}
    first = copy.deepcopy({"messages": [system, QUESTION], "tools": TOOLS})
    message = episode.says(OUTPUT, **first)
    result = {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": "7"}
    del message["reasoning"]
    return first | {"messages": [*first["messages"], message, result]}


def in_reply(**fields):
    return lambda body: body["messages"][2].update(fields)


def in_call(**fields):
    return lambda body: body["messages"][2]["tool_calls"][0]["function"].update(fields)


def ids_rewritten(body):
    body["messages"][2]["tool_calls"][0]["id"] = body["messages"][3]["tool_call_id"] = "1"


def in_two_messages(body):
    reply = body["messages"][2]
    calls = {"role": "assistant", "content": None, "tool_calls": reply.pop("tool_calls")}
    body["messages"].insert(3, calls)


def cache_control_moved(body):
    part = {"type": "text", "text": QUESTION["content"], "cache_control": {"type": "ephemeral"}}
    body["messages"][1]["content"] = [part]


ECHOES = {
    "faithful": lambda body: None,
    "thought dropped": in_reply(reasoning_content=None),
    "thought padded": in_reply(reasoning_content="\nAsk.\n"),
    "thought in text": in_reply(reasoning_content=None, content="<think>Ask.</think>Let me see."),
    "white space": in_reply(content="\n\nLet me see.\n"),
    "named": in_reply(name="pilot"),
    "serialised again": in_call(arguments=json.dumps({"day": 1, "port": "Brést"}, indent=1)),
    "as an object": in_call(arguments={"port": "Brést", "day": 1.0}),
    "defaults filled in": in_call(arguments={"port": "Brést", "day": 1, "tidy": False, "x": None}),
    "ids rewritten": ids_rewritten,
    "in two messages": in_two_messages,
    "cache_control": cache_control_moved,
    "other sampling": lambda body: body.update(temperature=0.1, tool_choice="none"),
}
EDITS = {
    "text": in_reply(content="Let me look."),
    "text dropped": in_reply(content=None),
    "thought": in_reply(reasoning_content="Guess."),
    "argument": in_call(arguments={"port": "Brest", "day": 1}),
    "argument added": in_call(arguments={"port": "Brést", "day": 1, "tidy": True}),
    "nested deeply": in_call(arguments='{"a":' * 600 + "1" + "}" * 600),
    "tool's name": in_call(name="moon"),
    "system": lambda body: body["messages"][0].update(content="Be long."),
    "question": lambda body: body["messages"][1].update(content="What next?"),
    "speaker": lambda body: body["messages"][1].update(name="Ann"),
    "turn dropped": lambda body: body["messages"].pop(0),
    "tools": lambda body: body["tools"].append(tool("moon")),
    "template's option": lambda body: body.update(chat_template_kwargs={"enable_thinking": False}),
}


@pytest.mark.parametrize("how", ECHOES)
def test_an_imperfect_echo_goes_on_from_what_the_model_wrote(episode, body, how):
    ECHOES[how](body)
    kept, new = episode.prompt(**body)
    assert kept.endswith(OUTPUT)
    assert new.startswith("\n<|im_start|>user\n<tool_response>\n7\n")


@pytest.mark.parametrize("what", EDITS)
def test_an_edit_is_rendered_afresh(episode, body, what):
    EDITS[what](body)
    assert episode.prompt(**body) == ("", episode.model.prompt(**body))


def test_an_edit_of_an_older_thought_counts_too(episode, body):
    body["messages"] += [episode.says(thinking() + "High." + END, **body), NEXT]
    assert episode.prompt(**body)[0].count("<think>") == 2
    EDITS["thought"](body)
    assert not episode.prompt(**body)[0]


def test_of_two_replies_that_say_the_same_the_echoed_thought_chooses(episode):
    replies = [episode.says(thinking(each) + "High." + END, messages=[QUESTION]) for each in "AB"]
    for thought, reply in zip("AB", replies, strict=True):
        assert thinking(thought) in episode.prompt(messages=[QUESTION, reply, NEXT])[0]


def test_a_reply_cut_off_in_its_thought_leaves_the_turns_before_it(episode, body):
    body["messages"] += [episode.says("<think>\nSo it", **body), NEXT]
    assert episode.prompt(**body)[0].endswith(OUTPUT)


def test_after_an_edit_it_goes_on_from_the_last_reply_that_is_whole(episode, body):
    episode.says("High." + END, **body)
    body["messages"] += [{"role": "assistant", "content": "Low."}, NEXT]
    kept, new = episode.prompt(**body)
    assert kept.endswith(OUTPUT)
    assert "Low." in new


@pytest.mark.parametrize("content", [None, "", []])
def test_a_reply_without_text_is_known_whatever_stands_for_that(episode, content):
    message = episode.says(call() + END, messages=[QUESTION], tools=TOOLS) | {"content": content}
    assert episode.prompt(messages=[QUESTION, message, NEXT], tools=TOOLS)[0]


def test_messages_goes_on_from_arguments_that_are_no_json(episode):
    body = {"dialect": anthropic, "max_tokens": 99, "messages": [QUESTION]}
    body["tools"] = [{"name": "tide", "input_schema": {"type": "object"}}]
    (block,) = episode.reply(call("tide", '{"port": Brest}') + END, **body)["content"]
    assert list(block["input"]) == ["INVALID_JSON"]
    result = {"type": "tool_result", "tool_use_id": block["id"], "content": "No."}
    body["messages"] += [{"role": "assistant", "content": [block]}, NEXT | {"content": [result]}]
    assert episode.prompt(**body)[0]


def test_responses_goes_on_from_text_around_a_call(episode):
    body = {"dialect": responses, "input": [QUESTION], "store": False}
    body["tools"] = [{"type": "function", "name": "tide"}]
    output = episode.reply(thinking() + "Before.\n" + call() + "\nAfter." + END, **body)["output"]
    assert [item["type"] for item in output] == ["reasoning", "message", "function_call", "message"]
    result = {"type": "function_call_output", "call_id": output[2]["call_id"], "output": "7"}
    body["input"] += [*output, result]
    assert episode.prompt(**body)[0]


@pytest.mark.parametrize("texts", [["It is high."], ["It is", " high."]])
def test_a_reply_joins_the_start_that_its_caller_gave_it(episode, texts):
    begun = [QUESTION, {"role": "assistant", "content": "It is"}]
    episode.says(" high." + END, messages=begun, continue_final_message=True)
    echo = [{"role": "assistant", "content": text} for text in texts]
    assert episode.prompt(messages=[QUESTION, *echo, NEXT])[0].endswith("It is high." + END)


def test_a_turn_that_the_caller_begins_follows_the_earlier_tokens(episode, body):
    body["messages"].append({"role": "assistant", "content": "It is"})
    kept, new = episode.prompt(continue_final_message=True, **body)
    assert kept.endswith(OUTPUT)
    assert new.endswith("It is")


def test_a_reply_that_ran_out_of_room_is_finished_from_its_own_tokens(episode):
    output = thinking() + "It is"
    message = episode.says(output, messages=[QUESTION])
    kept, new = episode.prompt(messages=[QUESTION, message], continue_final_message=True)
    assert kept.endswith(output)
    assert not new


def test_when_kept_thoughts_fill_the_context_it_is_rendered_afresh_without_them():
    episode = Episode(published_model("qwen3"), max_model_len=300)
    message = episode.says(thinking("Hm. " * 60) + "High." + END, messages=[QUESTION])
    kept, new = episode.prompt(messages=[QUESTION, message, NEXT])
    assert not kept
    assert "Hm." not in new
    with pytest.raises(ApiError, match="too long"):
        episode.prompt(messages=[QUESTION, message, NEXT | {"content": "x" * 300}])
