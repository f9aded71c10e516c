import pytest

from gateway.api.dialects import messages, responses
from tests.support.published_templates import files_for
from tests.support.scripted_model import QUESTION, ScriptedModel, published_model
from tidegate.runtime.errors import ApiError


@pytest.mark.parametrize(
    ("name", "asked", "given"),
    [
        ("qwen3_8", "high", "xhigh"),
        ("qwen3_8", "medium", "medium"),
        ("qwen3_8", "minimal", "low"),
        ("glm5_3", "minimal", "low"),
        ("glm5_3", "medium", "high"),
        ("gptoss", "max", "high"),
        ("gptoss", "none", "low"),
        ("mistral_medium_3_5", "low", "high"),
    ],
)
def test_an_effort_becomes_the_nearest_that_the_template_has(name, asked, given):
    model = published_model(name)
    expected = model.prompt(chat_template_kwargs={"reasoning_effort": given})
    assert model.prompt(reasoning_effort=asked) == expected
    body = {"dialect": responses.DIALECT, "input": [QUESTION], "reasoning": {"effort": asked}}
    assert model.prompt(**body) == expected
    body = {"dialect": messages.DIALECT, "messages": [QUESTION], "output_config": {"effort": asked}}
    assert model.prompt(**body) == expected


def test_an_effort_reaches_a_template_that_calls_it_a_strength():
    assert "Reasoning strength: low." in published_model("muse_glimmer").prompt(
        reasoning_effort="low"
    )


def test_a_template_that_names_only_one_effort_keeps_its_default_for_the_others():
    source = "{{ messages[0].content }}{{ ' Be quick.' if reasoning_effort == 'low' }}"
    model = ScriptedModel(files_for(source))
    assert model.prompt(reasoning_effort="low") == "What now? Be quick."
    assert model.prompt(reasoning_effort="high") == "What now?"


@pytest.mark.parametrize(
    "body", [{"reasoning_effort": "huge"}, {"chat_template_kwargs": {"reasoning_effort": "high"}}]
)
def test_an_unknown_word_or_the_templates_own_variable_is_passed_as_it_is(body):
    with pytest.raises(ApiError, match="Unexpected reasoning effort"):
        published_model("qwen3_8").prompt(**body)
