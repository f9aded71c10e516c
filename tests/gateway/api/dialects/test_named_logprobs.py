"""`logprob_token_ids` scores the tokens that a caller names, as a teacher is asked to."""

import pytest
import torch

from loadtest.harness.waiting import wait_for
from tests.support.calls import GENERATE, complete, generate
from tests.support.logprobs import model_of

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
PROMPT = [5, 6, 7]
IDS = [90, 41, 90, 200]
ASK = {
    "max_tokens": 3,
    "temperature": 0,
    "ignore_eos": True,
    "logprob_token_ids": IDS,
    "return_token_ids": True,
    "return_tokens_as_token_ids": True,
}
HELLO = ASK | {"messages": [{"role": "user", "content": "hello"}]}


@pytest.fixture(scope="module")
def gateway(module_fleet):
    return module_fleet.start(engine="torch").gateway


@pytest.fixture(scope="module")
def expected(tiny):
    """For each output token: its logprob, and then that of each named token, by name."""
    model = model_of(tiny)

    def score(prompt, output):
        with torch.no_grad():
            rows = model(torch.tensor([prompt + output])).logits[0, len(prompt) - 1 : -1]
        return [
            {f"token_id:{id}": pytest.approx(row[id].item(), abs=1e-4) for id in (token, *IDS)}
            for token, row in zip(output, rows.log_softmax(-1), strict=True)
        ]

    return score


def assert_lists(choice, expected):
    for position, scores in zip(choice["logprobs"]["content"], expected, strict=True):
        listed = [(each["token"], each["logprob"]) for each in position["top_logprobs"]]
        assert listed == list(scores.items())


def test_on_the_generate_route(gateway, expected):
    choice = complete(gateway, PROMPT, logprob_token_ids=IDS)
    assert_lists(choice, expected(PROMPT, choice["token_ids"]))
    assert choice["logprobs"]["content"][0]["top_logprobs"][1]["rank"] is None


def test_on_chat(gateway, expected):
    reply = gateway.call(CHAT, HELLO | {"logprobs": True, "top_logprobs": 1})
    (choice,) = reply["choices"]
    assert_lists(choice, expected(reply["prompt_token_ids"], choice["token_ids"]))


@pytest.mark.parametrize("prompt_logprobs", [None, 9])
def test_on_completions_where_an_echoed_prompt_keeps_its_likeliest(
    gateway, expected, prompt_logprobs
):
    body = ASK | {"prompt": PROMPT, "echo": True, "logprobs": 5, "prompt_logprobs": prompt_logprobs}
    (choice,) = gateway.call(COMPLETIONS, body)["choices"]
    tops = choice["logprobs"]["top_logprobs"]
    assert tops[3:] == expected(PROMPT, choice["token_ids"])
    assert {len(top) for top in tops[1:3]} <= {5, 6}


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        (CHAT, HELLO, "needs logprobs"),
        (COMPLETIONS, ASK | {"prompt": "a", "logprobs": 0, "max_tokens": 0}, "only output tokens"),
        (GENERATE, generate(logprob_token_ids=[5] * 129), "limit of 128"),
        (GENERATE, generate(logprob_token_ids=[-1]), "outside the vocabulary"),
        (GENERATE, generate(logprob_token_ids=IDS, logprobs=1), "must be the number"),
        ("/skyrl/v1/generate", generate(logprob_token_ids=IDS), "not supported"),
        ("/v1/messages", HELLO, "not supported"),
    ],
)
def test_what_cannot_be_scored_is_refused(gateway, path, body, words):
    reply = gateway.post(path, body)
    assert reply.status_code == 400
    assert words in reply.json()["error"]["message"]


def test_only_a_worker_that_has_the_feature_decodes_it(fleet):
    fleet.start(module="tests.support.featureless_worker")
    refused = fleet.gateway.post(GENERATE, generate(logprob_token_ids=IDS))
    assert (refused.status_code, refused.json()["error"]["param"]) == (400, "logprob_token_ids")

    able = fleet.add_worker()
    prefill = fleet.add_worker(module="tests.support.featureless_worker", role="prefill")
    fleet.wait_ready(3)
    wait_for(lambda: fleet.gateway.post(GENERATE, generate(logprob_token_ids=IDS)).is_success)
    for token in range(10, 14):
        assert complete(fleet.gateway, [token] * 40, logprob_token_ids=IDS)["logprobs"]
    assert able.stats()["generated_tokens"] == fleet.total("generated_tokens")
    assert prefill.stats()["prefilled_tokens"]
