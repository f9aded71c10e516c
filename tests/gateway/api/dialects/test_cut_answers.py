"""With their default retries, the SDKs never return an answer that was cut short."""

import anthropic
import openai
import pytest

from tests.gateway.api.dialects.answers import LONG_ANSWER, LONG_TEXT, in_mid_answer

MESSAGES = [{"role": "user", "content": LONG_ANSWER}]
PROMPT = f"{LONG_ANSWER}<|im_start|>assistant"
CALLS = {
    "chat": {"messages": MESSAGES},
    "completions": {"prompt": PROMPT, "max_tokens": 4000},
    "responses": {"input": MESSAGES},
    "messages": {"messages": MESSAGES, "max_tokens": 4000},
}


@pytest.fixture(params=CALLS)
def ask(request, openai_client, anthropic_client):
    """Gives the whole reply, or all the events of a stream."""
    openai_client.max_retries = anthropic_client.max_retries = 2
    resource = {
        "chat": openai_client.chat.completions,
        "completions": openai_client.completions,
        "responses": openai_client.responses,
        "messages": anthropic_client.messages,
    }[request.param]
    # The SDK's type for a chunk of a completion wants a finish_reason in every one.
    openai_client._strict_response_validation = request.param != "completions"

    def ask(stream):
        reply = resource.create(model="tiny", stream=stream, **CALLS[request.param])
        return list(reply) if stream else reply

    return ask


def test_a_pause_makes_the_sdk_ask_again(gateway, ask):
    before = gateway.metric("tidegate_refusals_total", cause="paused")
    with in_mid_answer(gateway, "/pause", "/resume"):
        assert LONG_TEXT in ask(stream=False).to_json()
    assert gateway.metric("tidegate_refusals_total", cause="paused") > before


def test_a_pause_makes_a_stream_raise(gateway, ask):
    raises = pytest.raises((openai.APIError, anthropic.APIError), match="a pause ended")
    with in_mid_answer(gateway, "/pause", "/resume"), raises:
        ask(stream=True)


@pytest.mark.parametrize("stream", [True, False])
def test_the_sdk_does_not_redo_what_an_operator_has_aborted(gateway, ask, stream):
    raises = pytest.raises((openai.APIError, anthropic.APIError), match="/abort_requests ended")
    with in_mid_answer(gateway, "/abort_requests"), raises:
        ask(stream)
