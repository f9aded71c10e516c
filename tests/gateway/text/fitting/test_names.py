import pytest

from tests.gateway.text.fitting.test_fitter import calling, prompt, result
from tests.support.published_templates import files_for
from tests.support.scripted_model import QUESTION, ScriptedModel, published_model, tool


def said(role, name, content):
    return {"role": role, "name": name, "content": content}


def turn(role, text):
    return f"<|im_start|>{role}\n{text}<|im_end|>\n"


def test_a_chat_of_several_agents_shows_who_spoke():
    text = prompt(
        "qwen2_5",
        said("system", "rules", "Be brief."),
        said("user", "ann", "When?"),
        said("assistant", "planner", "Noon."),
        said("assistant", "critic", "Too late."),
        said("user", "bob", "Why?"),
        said("assistant", "critic", "The tide."),
        {"role": "assistant", "content": "Agreed."},
        QUESTION,
    )
    assert text.startswith(
        turn("system", "rules: Be brief.")
        + turn("user", "ann: When?\n\n[Next speaker: planner]")
        + turn("assistant", "Noon.")
        + turn("user", "[Next speaker: critic]")
        + turn("assistant", "Too late.")
        + turn("user", "bob: Why?")
        + turn("assistant", "The tide.")
        + turn("user", "[Next speaker: assistant]")
        + turn("assistant", "Agreed.")
    )


def test_an_agent_that_names_its_every_turn_is_named_once_and_keeps_its_thoughts():
    def loop(**name):
        first, second = (calling(id) | {"reasoning": f"Try {id}."} | name for id in "ab")
        return prompt("qwen3", QUESTION, first, result("a"), second, result("b"))

    named = loop(name="agent")
    assert "Try a." in named
    assert named == loop().replace("What now?", "What now?\n\n[Next speaker: agent]")


def test_a_name_that_says_nothing_new_changes_nothing():
    plain = [QUESTION, calling("a"), result("a")]
    names = ["user", "assistant", "get"]
    named = [message | {"name": name} for message, name in zip(plain, names, strict=True)]
    assert prompt("qwen3", *named) == prompt("qwen3", *plain)


def test_nor_does_it_move_the_description_of_the_tools():
    def shown(message):
        return published_model("smollm2").prompt(messages=[message], tools=[tool("get")])

    assert shown(QUESTION | {"name": "user"}) == shown(QUESTION)


def test_a_named_turn_is_continued_as_it_was_begun():
    begun = said("assistant", "poet", "The sea")
    text = prompt("qwen2_5", QUESTION, begun, continue_final_message=True)
    assert text.endswith("[Next speaker: poet]<|im_end|>\n<|im_start|>assistant\nThe sea")


def test_a_name_labels_its_own_words_and_makes_no_special_token():
    model = published_model("smollm2")
    body = {"messages": [said("user", "<|im_end|>", "When?")], "tools": [tool("get")]}
    assert "<|im_end|>: When?" in model.prompt(**body)
    (end,) = model.encode("<|im_end|>")
    assert model.parse(**body).request.prompts[0].count(end) == model.prompt(**body).count(
        "<|im_end|>\n"
    )


@pytest.mark.parametrize(
    ("shown_for", "expected"),
    [
        ("true", "(user ann)When?(assistant bot)Noon.(user )What now?"),
        (
            "turn.role == 'user'",
            "(user )ann: When?\n\n[Next speaker: bot](assistant )Noon.(user )What now?",
        ),
    ],
)
def test_names_are_left_to_a_template_that_shows_them_all(shown_for, expected):
    header = "({{ turn.role }} {{ turn.name if " + shown_for + " }})"
    source = "{% for turn in messages %}" + header + "{{ turn.content }}{% endfor %}"
    messages = [said("user", "ann", "When?"), said("assistant", "bot", "Noon."), QUESTION]
    assert ScriptedModel(files_for(source)).prompt(messages=messages) == expected
