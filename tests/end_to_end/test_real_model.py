"""SmolLM2 through the whole stack, against transformers and against undisturbed runs."""

import json
import subprocess

import openai
import pytest
import torch
from pydantic import BaseModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from loadtest.harness.checkpoints import REAL_BASE_MODEL, REAL_MODEL
from tests.support.calls import GENERATE, complete, generate, stream
from tidegate import TrainerClient

pytestmark = pytest.mark.timeout(900)  # the first run downloads two models

MESSAGES = [{"role": "user", "content": "Why are there tides?"}]
# The engine stores weights in 16 bits and computes in float32; transformers does both in float32.
TOLERANCE = 2e-3
WORKER = {"engine": "torch", "device": "cpu", "served_model_name": "smol", "max_model_len": 1024}


@pytest.fixture(scope="module")
def smol(module_fleet):
    module_fleet.model = REAL_MODEL
    return module_fleet.start(workers=2, overlap="on", **WORKER)  # as on a GPU


@pytest.fixture(scope="module")
def client(smol):
    with openai.OpenAI(base_url=f"{smol.gateway.url}/v1", api_key="none", max_retries=0) as client:
        yield client


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(REAL_MODEL)


@pytest.fixture(scope="module")
def reference():
    return AutoModelForCausalLM.from_pretrained(REAL_MODEL, dtype=torch.float32)


@pytest.fixture(scope="module")
def prompt(tokenizer):
    return tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True)["input_ids"]


def test_sdk_and_curl_stream_transformers_greedy_answer(smol, client, reference, tokenizer, prompt):
    expected = reference.generate(torch.tensor([prompt]), max_new_tokens=20, do_sample=False)[
        0, len(prompt) :
    ].tolist()
    request = {
        "model": "smol",
        "messages": MESSAGES,
        "max_tokens": 20,
        "temperature": 0,
        "stream": True,
    }
    with client.chat.completions.create(**request, extra_body={"return_token_ids": True}) as chunks:
        choices = [chunk.choices[0] for chunk in chunks]
    assert [token for choice in choices for token in choice.token_ids] == expected
    assert "".join(choice.delta.content or "" for choice in choices) == tokenizer.decode(expected)
    command = [
        "curl",
        "-sN",
        "--noproxy",
        "*",
        f"{smol.gateway.url}/v1/chat/completions",
        "-d",
        json.dumps(request),
    ]
    events = [
        json.loads(line[6:])
        for line in subprocess.check_output(command).splitlines()
        if b"{" in line
    ]
    assert "".join(
        event["choices"][0]["delta"].get("content", "") for event in events
    ) == tokenizer.decode(expected)


def test_echoed_logprobs_match_transformers(client, reference, prompt):
    scored = (
        client.completions.create(model="smol", prompt=prompt, echo=True, logprobs=3, max_tokens=0)
        .choices[0]
        .logprobs
    )
    with torch.no_grad():
        expected = reference(torch.tensor([prompt])).logits[0, :-1].log_softmax(-1)
    assert scored.token_logprobs[0] is None
    assert scored.token_logprobs[1:] == pytest.approx(
        expected[range(len(prompt) - 1), prompt[1:]].tolist(), abs=TOLERANCE
    )
    assert [max(top.values()) for top in scored.top_logprobs[1:]] == pytest.approx(
        expected.max(-1).values.tolist(), abs=TOLERANCE
    )


def test_sdk_parses_a_structured_answer(client):
    class Capital(BaseModel):
        city: str

    messages = [
        {"role": "user", "content": 'What is the capital of France? Answer as {"city": ...}.'}
    ]
    reply = client.chat.completions.parse(
        model="smol", messages=messages, response_format=Capital, temperature=0, max_tokens=40
    )
    assert reply.choices[0].message.parsed == Capital(city="Paris")


def test_a_forced_call_has_only_the_keys_that_its_tool_lists(client):
    properties = {"city": {"type": "string"}, "warm": {"type": "boolean"}}
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    reply = client.chat.completions.create(
        model="smol",
        messages=[{"role": "user", "content": "It is warm in Paris."}],
        tools=[{"type": "function", "function": {"name": "note", "parameters": parameters}}],
        tool_choice={"type": "function", "function": {"name": "note"}},
        temperature=0,
        max_tokens=80,
    )
    (call,) = reply.choices[0].message.tool_calls
    assert json.loads(call.function.arguments).keys() == properties.keys()


def test_choices_share_their_prompts_prefill(smol):
    before = smol.total("prefilled_tokens")
    smol.gateway.call(GENERATE, generate(range(1000, 1161), n=8, max_tokens=1, temperature=1))
    assert smol.total("prefilled_tokens") - before == 161 + 7


@pytest.mark.slow
def test_greedy_and_seeded_streams_survive_their_workers_death(smol, prompt):
    samplings = [
        {"max_tokens": 30},
        {"max_tokens": 30, "temperature": 1, "seed": 3, "frequency_penalty": 0.5},
    ]
    undisturbed = [
        complete(smol.gateway, prompt, **sampling)["token_ids"] for sampling in samplings
    ]
    smol.gateway.call("/reset_prefix_cache")  # so that both follow the first one's prefix
    calls = [stream(smol.gateway, prompt, **sampling).read_tokens(3) for sampling in samplings]
    victim = smol.busy_worker()
    assert victim.stats()["running"] == 2
    victim.kill()
    assert [call.finish().tokens() for call in calls] == undisturbed


@pytest.mark.slow
def test_update_by_each_source_equals_a_fresh_start(smol, reference, prompt, fleet):
    def logprobs(gateway):
        reply = gateway.call(GENERATE, generate(prompt, logprobs=0, max_tokens=4))
        assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
        return reply["choices"][0]["logprobs"]["content"]

    fleet.model = REAL_BASE_MODEL
    fresh = logprobs(fleet.start(**WORKER).gateway)
    smol.gateway.call("/reset_prefix_cache")
    instruct = logprobs(smol.gateway)
    assert instruct != fresh
    with TrainerClient(smol.gateway.url) as trainer:
        trainer.update_from_disk(REAL_BASE_MODEL, "from-disk")
        assert logprobs(smol.gateway) == fresh
        trainer.push(reference.state_dict(), "back")
        assert logprobs(smol.gateway) == instruct
        trainer.push(
            AutoModelForCausalLM.from_pretrained(REAL_BASE_MODEL).named_parameters(), "broadcast"
        )
        assert logprobs(smol.gateway) == fresh
