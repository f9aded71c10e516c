"""A rollout is a sample of the model that its trainer takes it for, and says from which tokens."""

import json
import shutil

import pytest
import renderers
import torch
from openai import AsyncOpenAI
from renderers.client import generate as collect_rollout
from transformers import AutoTokenizer

from loadtest.harness.simulation import expected_tokens
from tests.support.calls import GENERATE, generate, stream
from tests.support.logprobs import model_of
from tests.support.settings import FOR_TRAINERS

PROMPT = [5, 6, 7]


@pytest.fixture(scope="module")
def started(module_fleet, tiny):
    module_fleet.model = shutil.copytree(tiny, module_fleet.folder / "model")
    defaults = {"top_k": 3, "temperature": 0.5, "repetition_penalty": 1.3}
    (module_fleet.model / "generation_config.json").write_text(json.dumps(defaults))
    module_fleet.add_gateway(return_sampling_mask=True, max_mask_ids=20_000)
    module_fleet.add_gateway(generation_config="vllm")
    return module_fleet.start(gateways=0, **FOR_TRAINERS)


def logits_of(checkpoint, prompt, tokens):
    with torch.no_grad():
        return model_of(checkpoint)(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1]


def assert_on_policy(checkpoint, prompt, tokens, logprobs):
    expected = logits_of(checkpoint, prompt, tokens).log_softmax(-1)[range(len(tokens)), tokens]
    assert logprobs == pytest.approx(expected.tolist(), abs=1e-4)


def test_the_generate_route_ignores_the_models_sampling_defaults(started, tiny):
    body = {"token_ids": PROMPT, "sampling_params": {"max_tokens": 20, "logprobs": 0}}
    reply = started.gateway.call(GENERATE, body | {"return_token_ids": True})
    (choice,) = reply["choices"]
    logprobs = [entry["logprob"] for entry in choice["logprobs"]["content"]]
    assert_on_policy(tiny, PROMPT, choice["token_ids"], logprobs)
    assert (choice["sampling_mask"], reply["prompt_token_ids"]) == (None, PROMPT)


def test_the_other_routes_ignore_them_only_when_told_to(started, tiny):
    body = {"prompt": PROMPT, "logprobs": 0, "return_token_ids": True}
    usual, neutral = (each.call("/v1/completions", body)["choices"][0] for each in started.gateways)
    assert_on_policy(tiny, PROMPT, neutral["token_ids"], neutral["logprobs"]["token_logprobs"])
    with pytest.raises(AssertionError):
        assert_on_policy(tiny, PROMPT, usual["token_ids"], usual["logprobs"]["token_logprobs"])


@pytest.mark.parametrize(
    "fields",
    [
        {"top_p": 0.5},
        {"top_k": 4},
        {"top_k": 10_000},
        {"min_p": 0.3},
        {"structured_outputs": {"regex": "[a-f]{30}"}},
    ],
    ids=str,
)
def test_logprobs_are_the_models_within_each_mask(started, tiny, fields):
    fields = {"max_tokens": 12, "temperature": 0.8, "logprobs": 0, "seed": 1, **fields}
    (choice,) = started.gateway.call(GENERATE, generate(PROMPT, **fields))["choices"]
    tokens = choice["token_ids"]
    rows = logits_of(tiny, PROMPT, tokens) / 0.8
    entries = choice["logprobs"]["content"]
    for token, row, mask, entry in zip(tokens, rows, choice["sampling_mask"], entries, strict=True):
        expected = row[mask].log_softmax(-1)[mask.index(token)]
        assert entry["logprob"] == pytest.approx(float(expected), abs=1e-4)

    events = stream(started.gateway, PROMPT, **fields).finish().events
    streamed = [mask for event in events for mask in event["choices"][0]["sampling_mask"]]
    assert streamed == choice["sampling_mask"]


def test_masks_past_their_limit_fail_only_an_unstreamed_reply(started):
    fields = {"max_tokens": 100, "temperature": 1, "top_k": 250}
    refused = started.gateway.post(GENERATE, generate(**fields))
    assert refused.status_code == 400 and "--max-mask-ids" in refused.text
    assert len(stream(started.gateway, **fields).finish().tokens()) == 100
    started.wait_clean()


def test_masks_need_processed_logprobs(fleet):
    gateway = fleet.start(gateway={"return_sampling_mask": True}).gateway
    refused = gateway.post(GENERATE, generate(temperature=1, top_k=3))
    assert refused.status_code == 400 and "processed_logprobs" in refused.text


@pytest.mark.parametrize("alternatives", [0, 2])
def test_alternatives_begin_with_the_sampled_token(started, alternatives):
    body = generate(max_tokens=30, temperature=1, logprobs=alternatives, seed=0)
    (choice,) = started.gateway.call(GENERATE, body)["choices"]
    for token, entry in zip(choice["token_ids"], choice["logprobs"]["content"], strict=True):
        first, *others = entry.pop("top_logprobs")
        assert first == entry and entry["token"] == f"token_id:{token}"
        ranks = [rank for rank in range(1, alternatives + 1) if rank != entry["rank"]]
        assert [other["rank"] for other in others] == ranks


def test_a_prompts_scores_begin_with_its_own_token(started, tiny):
    """prime-rl takes the first entry of each position for a teacher's score."""
    reply = started.gateway.call(GENERATE, generate(PROMPT, max_tokens=1, prompt_logprobs=1))
    firsts = [next(iter(position.items())) for position in reply["prompt_logprobs"][1:]]
    assert [int(token) for token, _ in firsts] == PROMPT[1:]
    assert all(entry["rank"] > 1 for _, entry in firsts)
    assert_on_policy(tiny, PROMPT[:1], PROMPT[1:], [entry["logprob"] for _, entry in firsts])


def test_a_seed_of_minus_one_is_random(started):
    body = generate(max_tokens=20, temperature=1, seed=-1)
    first, second = (started.gateway.call(GENERATE, body)["choices"][0] for _ in range(2))
    assert first["token_ids"] != second["token_ids"]


@pytest.mark.parametrize("field", [{"output_mode": "text"}, {"content_parts": [{"url": "x"}]}])
def test_a_field_that_cannot_be_honoured_is_named(started, field):
    refused = started.gateway.post(GENERATE, generate() | field)
    assert (refused.status_code, refused.json()["error"]["param"]) == (400, *field)


async def test_the_client_that_verifiers_uses_collects_a_rollout(started, tiny):
    renderer = renderers.create_renderer(AutoTokenizer.from_pretrained(tiny))
    async with AsyncOpenAI(base_url=f"{started.gateway.url}/v1", api_key="none") as client:
        rollout = await collect_rollout(
            client=client,
            renderer=renderer,
            messages=[{"role": "user", "content": "hi"}],
            model="tiny",
            sampling_params={"max_tokens": 10, "min_tokens": 10},
        )
    assert len(rollout["completion_ids"]) == len(rollout["completion_logprobs"]) == 10
    assert rollout["finish_reason"] == "length"


def test_a_weight_dir_is_a_whole_update(fleet, checkpoints):
    gateway = fleet.start().gateway
    gateway.call("/pause", mode="keep", clear_cache="false")
    label = gateway.call("/update_weights", {"weight_dir": str(checkpoints["v1"])})[
        "weight_version"
    ]
    gateway.call("/resume")
    (choice,) = gateway.call(GENERATE, generate())["choices"]
    spans = [{"version": "v1", "start": 0, "end": 8}]
    assert choice["token_ids"] == expected_tokens(PROMPT, spans, checkpoints)
    assert choice["weight_versions"][0]["version"] == label
