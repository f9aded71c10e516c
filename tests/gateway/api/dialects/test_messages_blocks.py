"""The prompts that Anthropic's blocks and deferred tools make."""

import base64
import json
import re

import pytest

from gateway.api.dialects import messages, responses
from gateway.api.validation.conversation import Conversation, conversation_prompt
from tests.support import published_templates
from tests.support.images import SightedModel, picture
from tests.support.scripted_model import ScriptedModel
from tidegate.runtime.errors import ApiError

QUESTION = {"role": "user", "content": "When is high tide?"}
PNG = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(picture()).decode()}
IMAGE = {"type": "image", "source": PNG}
PDF = {"type": "document", "source": PNG | {"media_type": "application/pdf"}}
ILLUSTRATED = {"type": "document", "source": {"type": "content", "content": [IMAGE]}}


def tool(name, **fields):
    return {"name": name, "input_schema": {"type": "object"}, **fields}


TOOLS = [tool("moon", defer_loading=True), tool("tide", defer_loading=True), tool("search")]


@pytest.fixture(scope="module")
def model():
    return ScriptedModel(published_templates.files_of("qwen3"))


def parse(model, turns, **fields):
    return messages.parse(json.dumps({"messages": turns, **fields}).encode(), model.catalog)


def prompt(model, turns, **fields):
    (ids,) = parse(model, turns, **fields).request.prompts
    return model.tokenizer.decode(ids, skip_special_tokens=False)


def shown_tools(model, turns, tools=TOOLS, **fields):
    return re.findall(r'"function": {"name": "(\w+)"', prompt(model, turns, tools=tools, **fields))


def saying(role, *blocks, **fields):
    return {"role": role, "content": list(blocks), **fields}


def with_result(*blocks, name="search", **fields):
    result = {"type": "tool_result", "tool_use_id": "a", "content": list(blocks), **fields}
    called = {"type": "tool_use", "id": "a", "name": name, "input": {}}
    return [QUESTION, saying("assistant", called), saying("user", result)]


def change(type, name):
    return saying("system", {"type": type, "tool": {"type": "tool_reference", "name": name}})


def test_a_deferred_tool_is_shown_once_a_result_refers_to_it(model):
    assert shown_tools(model, [QUESTION]) == ["search"]
    found = with_result({"type": "tool_reference", "tool_name": "tide"})
    assert shown_tools(model, found) == ["search", "tide"]
    assert "The tool tide can now be called." in prompt(model, found, tools=TOOLS)


def test_a_deferred_tool_that_was_called_or_must_be_is_shown(model):
    assert shown_tools(model, with_result(name="moon")) == ["search", "moon"]
    choice = {"type": "tool", "name": "tide"}
    assert shown_tools(model, [QUESTION], tool_choice=choice) == ["search", "tide"]


def test_in_place_of_anthropics_own_search_every_tool_is_shown(model):
    tools = [{"type": "tool_search_tool_bm25_20251119", "name": "tool_search_tool_bm25"}, *TOOLS]
    assert shown_tools(model, [QUESTION], tools) == ["moon", "tide", "search"]
    assert parse(model, [QUESTION], tools=tools).ignored_fields == ["tools[].defer_loading"]


def test_a_system_message_adds_defines_and_withdraws_tools(model):
    inline = {"type": "tool_definition", "definition": tool("wind")}
    turns = [QUESTION, change("tool_addition", "moon"), change("tool_removal", "search")]
    turns.append(saying("system", {"type": "tool_addition", "tool": inline}))
    assert shown_tools(model, turns) == ["moon", "wind"]


def test_a_system_message_may_last_until_the_users_next(model):
    turns = [QUESTION, {"role": "system", "content": "Hurry.", "clear_at": "next_user_message"}]
    assert "Hurry." in prompt(model, turns)
    turns += [{"role": "assistant", "content": "Noon."}, QUESTION]
    assert "Hurry." not in prompt(model, turns)


def test_the_last_effort_holds_and_becomes_the_templates_nearest():
    gptoss = ScriptedModel(published_templates.files_of("gptoss"))
    low = {"output_config": {"effort": "low"}}
    assert "Reasoning: low" in prompt(gptoss, [QUESTION], **low)
    raised = saying("system", output_config={"effort": "max"})
    assert "Reasoning: high" in prompt(gptoss, [QUESTION, raised], **low)


@pytest.mark.parametrize("fields", [{"is_error": True}, {"status": "failed"}])
def test_the_model_is_told_that_a_call_failed(model, fields):
    text = {"type": "text", "text": "No such port"}
    assert "Error: No such port" in prompt(model, with_result(text, **fields))
    assert "Error" not in prompt(model, with_result(text, is_error=False))


@pytest.mark.parametrize(
    "block", [IMAGE, PDF, ILLUSTRATED, IMAGE | {"source": {"type": "file", "file_id": "a"}}]
)
def test_what_the_model_cannot_read_is_a_line_in_a_result_and_a_400_from_the_user(model, block):
    turns = with_result({"type": "text", "text": "The chart:"}, block)
    assert re.search(r"The chart:\n\[(An image|The document) was left out", prompt(model, turns))
    with pytest.raises(ApiError, match=r"messages\[0\].content\[0\].*not supported"):
        parse(model, [saying("user", block)])


def test_a_model_that_takes_images_is_given_the_users_and_a_results():
    turns = [saying("user", IMAGE), *with_result(IMAGE)[1:]]
    (images,) = SightedModel().parse(messages, messages=turns).request.images
    assert [(image.width, image.height) for image in images] == [(32, 32)] * 2


def test_a_model_that_takes_images_is_given_a_documents():
    turns = [saying("user", ILLUSTRATED), *with_result(ILLUSTRATED)[1:]]
    (images,) = SightedModel().parse(messages, messages=turns).request.images
    assert len(images) == 2


@pytest.mark.parametrize(
    ("block", "line"),
    [
        ({"type": "tool_reference", "tool_name": "sun"}, "The tool sun is no longer available."),
        ({"type": "search_result", "source": "a", "content": [IMAGE]}, "An image was left out"),
        ({"type": "audio", "data": "AAAA"}, "The audio was left out"),
    ],
)
def test_no_kind_of_block_in_a_result_ends_a_conversation(model, block, line):
    assert line in prompt(model, with_result(block), tools=TOOLS)


def test_an_unreadable_part_of_a_result_makes_the_same_prompt_in_every_dialect(model):
    parts = [{"type": "video"}]
    expected = prompt(model, with_result(*parts))
    called = {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "search"}}]}
    result = {"role": "tool", "tool_call_id": "a", "content": parts}
    assert model.prompt(messages=[QUESTION, called, result]) == expected
    called = {"type": "function_call", "call_id": "a", "name": "search"}
    result = {"type": "function_call_output", "call_id": "a", "output": parts}
    assert model.prompt(dialect=responses, input=[QUESTION, called, result]) == expected


def test_only_the_billing_line_is_dropped_from_the_system_prompt(model):
    system = "x-anthropic-billing-header: cch=1;\nBe a pirate"
    assert prompt(model, [QUESTION], system=system) == prompt(
        model, [QUESTION], system="Be a pirate"
    )


def test_an_answers_texts_get_a_line_each_unless_the_model_wrote_something_between(model):
    first, second = ({"type": "text", "text": text} for text in ("High", "tide"))
    turns = [QUESTION, saying("assistant", first, second), QUESTION]
    assert prompt(model, turns) == model.prompt(messages=turns)
    called = {"type": "tool_use", "id": "a", "name": "search", "input": {}}
    for between in (called, {"type": "thinking", "thinking": "Hm"}):
        turns[1] = saying("assistant", first, between, second)
        assert "Hightide" in prompt(model, turns)


def test_tokens_are_counted_with_the_tools_that_a_template_does_not_show():
    smol = ScriptedModel(published_templates.files_of("smollm2"))
    conversation = Conversation(turns=[QUESTION], tools=[{"function": {"name": "search"}}])
    counted = conversation_prompt(conversation, smol.catalog.validator_for(None), 10_000)
    assert [counted] == smol.parse(messages=[QUESTION], tools=conversation.tools).request.prompts


def test_documents_and_search_results_of_text_are_read(model):
    document = {"type": "document", "title": "Table", "source": {"type": "text", "data": "Noon"}}
    found = {"type": "search_result", "title": "Brest", "source": "https://example.com"}
    found["content"] = [{"type": "text", "text": "7 m"}]
    for turns in ([saying("user", document, found)], with_result(document, found)):
        assert "Table\nNoon\nBrest\nhttps://example.com\n7 m" in prompt(model, turns)


def test_another_servers_signature_adds_nothing(model):
    turns = with_result()
    expected = prompt(model, turns)
    turns[1]["content"].insert(0, {"type": "thinking", "thinking": "", "signature": "EqQBCgIYAh"})
    assert prompt(model, turns) == expected


def hidden_thought(signature):
    block = {"type": "thinking", "thinking": "", "signature": signature}
    return [QUESTION, saying("assistant", block)]


@pytest.mark.parametrize(
    ("turns", "words"),
    [
        (hidden_thought("tidegate.1.é"), "content[0].signature: Invalid `signature`"),
        (hidden_thought("tidegate.1./w=="), "content[0].signature: Invalid `signature`"),
        (with_result({"type": "image"}), "content[0].content[0].source: Field required"),
        (with_result(status="running"), "content[0].status: not supported"),
        ([QUESTION, change("tool_addition", "sun")], "'sun' is not among"),
        ([QUESTION | {"clear_at": "next_user_message"}], "only a system message"),
        ([QUESTION, saying("assistant", IMAGE)], "image blocks belong in a message of the user"),
    ],
)
def test_a_bad_block_is_a_400_that_names_it(model, turns, words):
    with pytest.raises(ApiError) as refusal:
        parse(model, turns, tools=TOOLS)
    assert refusal.value.status == 400
    assert words in refusal.value.message
