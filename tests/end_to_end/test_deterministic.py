"""SmolLM2 through the whole stack, with no flag. Every comparison is to the bit."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from loadtest.harness.checkpoints import REAL_MODEL
from tests.support.calls import GENERATE, complete, generate, stream

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]  # the first run downloads the model

WORKER = {"engine": "torch", "device": "cpu", "max_model_len": 1024}
PROMPTS = [list(range(1000 + 100 * seed, 1003 + 109 * seed)) for seed in range(8)]


def sampling(seed):
    return {"seed": seed, "temperature": 0.9, "top_p": 0.95, "max_tokens": 12, "logprobs": 2}


def answer(gateway, seed):
    choice = complete(gateway, PROMPTS[seed], **sampling(seed))
    return choice["token_ids"], choice["logprobs"]["content"]


def crowd(gateway):
    with ThreadPoolExecutor(len(PROMPTS)) as threads:
        return list(threads.map(lambda seed: answer(gateway, seed), range(len(PROMPTS))))


@pytest.fixture(scope="module")
def smol(module_fleet):
    module_fleet.model = REAL_MODEL
    return module_fleet.start(**WORKER)


@pytest.fixture(scope="module")
def alone(smol):
    return [answer(smol.gateway, seed) for seed in range(len(PROMPTS))]


def test_in_a_crowd_with_a_cold_cache_and_a_warm_one(smol, alone):
    smol.gateway.call("/reset_prefix_cache")
    prefilled = []
    for _ in ("cold", "warm"):
        before = smol.total("prefilled_tokens")
        assert crowd(smol.gateway) == alone
        prefilled.append(smol.total("prefilled_tokens") - before)
    assert prefilled[1] < prefilled[0]


def test_scoring_a_rollout_gives_the_logprobs_that_it_was_sampled_with(smol, alone):
    for prompt, (tokens, content) in zip(PROMPTS, alone, strict=True):
        body = {"prompt": prompt + tokens, "echo": True, "logprobs": 0, "max_tokens": 0}
        (choice,) = smol.gateway.call("/v1/completions", body)["choices"]
        scored = choice["logprobs"]["token_logprobs"][len(prompt) :]
        assert scored == [entry["logprob"] for entry in content]


def test_a_stream_whose_worker_dies_is_the_stream_that_it_would_have_been(smol):
    settings = sampling(7) | {"max_tokens": 40, "ignore_eos": True}
    undisturbed = complete(smol.gateway, PROMPTS[7], **settings)
    smol.add_worker(**WORKER)
    smol.wait_ready(2)
    call = stream(smol.gateway, PROMPTS[7], **settings).read_tokens(3)
    smol.busy_worker().kill()
    choices = [choice for choice in call.finish().choices() if choice["token_ids"]]
    assert smol.total("generated_tokens") > 0
    assert call.tokens() == undisturbed["token_ids"]
    content = [entry for choice in choices for entry in choice["logprobs"]["content"]]
    assert content == undisturbed["logprobs"]["content"]


def test_handed_off_in_chunks_to_a_worker_with_other_threads(alone, fleet):
    fleet.model = REAL_MODEL
    prefill = fleet.add_worker(role="prefill", max_num_batched_tokens=23, **WORKER)
    decode = fleet.add_worker(role="decode", threads=2, **WORKER)
    fleet.add_gateway()
    fleet.wait_ready(2)
    assert crowd(fleet.gateway) == alone
    assert decode.stats()["prefilled_tokens"] < prefill.stats()["prefilled_tokens"] / 2


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"dtype": "bfloat16"}, "--deterministic needs --dtype auto or float32"),
        ({"model_impl": "transformers"}, "--deterministic needs native model code"),
        ({"engine": "vllm"}, "--deterministic needs --engine torch"),
    ],
)
def test_a_worker_that_can_not_keep_it_exits(fleet, settings, cause):
    worker = fleet.add_worker(deterministic=True, **WORKER | settings)
    assert worker.popen.wait(60) != 0
    assert cause in worker.output()


def test_a_worker_with_other_arithmetic_does_not_join(fleet):
    fleet.start(deterministic=True)
    strangers = {
        "--deterministic off, not on": fleet.add_worker(),
        "on cpu, not auto on cpu": fleet.add_worker(deterministic=True, dtype="float32"),
    }
    for difference, stranger in strangers.items():
        assert stranger.popen.wait(60) != 0
        assert difference in stranger.output()
    assert fleet.gateway.call(GENERATE, generate(max_tokens=1))["choices"]
