"""A thought ends at its budget, and the answer follows it."""

import anthropic
import pytest

BUDGET = 1024
OPEN = "<think>"
CLOSE = "</think>"


@pytest.fixture(scope="module")
def gateway(module_fleet):
    parrot = {"module": "tests.support.parrot_worker", "step_ms": 0}
    return module_fleet.start(gateway={"reasoning_parser": "qwen3"}, **parrot).gateway


def ask(gateway, script, max_tokens=1500):
    """The parrot goes by position, so the tag that the gateway writes takes a part of `script`."""
    with anthropic.Anthropic(base_url=gateway.url, api_key="none") as client:
        request = {
            "model": client.models.list().data[0].id,
            "max_tokens": max_tokens,
            "thinking": {"type": "enabled", "budget_tokens": BUDGET},
            "messages": [{"role": "user", "content": f"^{script}$"}],
        }
        whole = client.messages.create(**request)
        with client.messages.stream(**request) as stream:
            assert texts(stream.get_final_message()) == texts(whole)
    return whole


def texts(message):
    return [block.thinking if block.type == "thinking" else block.text for block in message.content]


def test_a_long_thought_is_closed_at_its_budget(gateway):
    thought = "a" * (BUDGET - len(OPEN))
    message = ask(gateway, OPEN + thought + "." * len(CLOSE) + "Four.")
    assert texts(message) == [thought, "Four."]
    assert message.stop_reason == "end_turn"
    assert message.usage.output_tokens == BUDGET + len(CLOSE + "Four.") + 1


def test_a_thought_is_not_closed_within_a_character(gateway):
    thought = "a" * (BUDGET - len(OPEN) - 1) + "🌊"
    assert texts(ask(gateway, OPEN + thought + "." * len(CLOSE) + "Four.")) == [thought, "Four."]


def test_a_long_answer_is_left_alone(gateway):
    answer = "a" * (BUDGET + 50)
    assert texts(ask(gateway, f"{OPEN}Hmm.{CLOSE}{answer}")) == ["Hmm.", answer]


def test_a_thought_runs_to_max_tokens_if_no_answer_would_fit(gateway):
    message = ask(gateway, OPEN + "a" * 1100, max_tokens=BUDGET + 4)
    assert (message.stop_reason, message.usage.output_tokens) == ("max_tokens", BUDGET + 4)
