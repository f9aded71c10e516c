"""A request for a prompt's scores gets all of them or an error, whoever sends it."""

import pytest

from loadtest.harness.waiting import wait_for
from tests.support.calls import GENERATE, Call, generate

PROMPT = [5] * 200
ECHO = {"prompt": PROMPT, "max_tokens": 0, "echo": True, "logprobs": 1}
SGLANG = {"input_ids": PROMPT, "return_logprob": True, "logprob_start_len": 0}
REQUESTS = [
    ("/v1/completions", ECHO),
    ("/v1/completions", ECHO | {"return_token_ids": True}),
    (GENERATE, generate(PROMPT, prompt_logprobs=0)),
    ("/skyrl/v1/generate", generate(PROMPT, prompt_logprobs=0)),
    ("/generate", SGLANG),
]


@pytest.mark.parametrize(("path", "status"), [("/pause", 503), ("/abort_requests", 410)])
def test_a_half_scored_or_queued_prompt_is_an_error(fleet, gates, path, status):
    gates.allow("step", 1)
    fleet.start(max_num_batched_tokens=64, **gates.settings)
    calls = [Call(fleet.gateway, *request) for request in REQUESTS]
    wait_for(lambda: fleet.total("running") + fleet.total("waiting") == len(calls))
    wait_for(lambda: gates.arrivals("step") == 2)
    with Call(fleet.gateway, path) as control:
        for call in calls:
            assert call.response.status == status
            assert "ended the request" in call.json()["error"]["message"]
        gates.open("step")
        assert control.response.status == 200
    fleet.wait_clean()
