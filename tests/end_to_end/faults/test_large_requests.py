"""A large request's memory follows its distinct tokens, and has a limit that the caller is told."""

import json
import re
from pathlib import Path

import pytest

from loadtest.harness.waiting import wait_for
from tests.support.calls import GENERATE, Call, generate

CHAT = "/v1/chat/completions"
MB = 1 << 20


def peak_memory(server):
    status = Path(f"/proc/{server.popen.pid}/status").read_text()
    return int(re.search(r"VmHWM:\s+(\d+) kB", status)[1]) << 10


def chat(**fields):
    messages = [{"role": "user", "content": "Hello"}]
    return {"messages": messages, "logprobs": True, "top_logprobs": 20, **fields}


@pytest.fixture
def patient(fleet):
    """A fleet whose links outlast a busy machine."""
    fleet.common["lease"] = 30
    return fleet


@pytest.mark.alone
def test_many_choices_of_long_prompts_take_little_memory(patient):
    patient.start(step_ms=0, max_num_batched_tokens=32_768)
    worker = patient.workers[0]
    before = peak_memory(worker)
    prompts = [[5 + index] * 30_000 for index in range(32)]
    body = {"prompt": prompts, "n": 128, "max_tokens": 2}
    reply = patient.gateway.post("/v1/completions", body, timeout=180).json()
    assert len(reply["choices"]) == 32 * 128
    assert peak_memory(worker) - before < 100 * MB


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.alone
def test_many_logprobs_take_little_memory(patient, streamed):
    patient.start(step_ms=0, gateway={"max_unsent_size": "1GiB"})
    before = peak_memory(patient.gateway)
    tokens = 32 * 1000
    body = chat(n=32, max_tokens=1000, stream=streamed)
    with Call(patient.gateway, CHAT, body) as call:
        assert call.response.read().count(b'"logprob":') == tokens * 21
    # As Python objects, the scores alone take 65 MB.
    assert peak_memory(patient.gateway) - before < 40 * MB


def test_a_reply_in_parts_says_what_the_stream_says(patient):
    patient.start(step_ms=0)
    body = chat(n=3, max_tokens=400, seed=1, prompt_logprobs=1)
    whole = patient.gateway.post(CHAT, body)
    assert "content-length" not in whole.headers
    streamed = Call(patient.gateway, CHAT, body | {"stream": True}).finish()
    reply = json.loads(whole.content)
    assert reply["prompt_logprobs"] == streamed.events[0]["prompt_logprobs"]
    assert len(reply["choices"]) == 3
    for index, choice in enumerate(reply["choices"]):
        chunks = [chunk["logprobs"] for chunk in streamed.choices(index) if chunk["logprobs"]]
        scores = [score for chunk in chunks for score in chunk["content"]]
        assert choice["logprobs"]["content"] == scores
    assert "content-length" in patient.gateway.post(CHAT, chat(max_tokens=200)).headers


def test_the_default_limit_on_scores_is_beyond_rollouts(patient):
    patient.start()
    refused = patient.gateway.post(CHAT, chat(n=128, max_tokens=30_000), timeout=20)
    assert refused.status_code == 400
    assert "10000000" in refused.text and "--max-output-scores" in refused.text
    assert patient.total("prefilled_tokens") == 0
    with Call(patient.gateway, GENERATE, generate(n=64, max_tokens=32_000, logprobs=1)):
        wait_for(lambda: patient.total("running") == 64)


def test_without_max_tokens_only_the_real_output_counts_against_the_limit(patient):
    patient.start(step_ms=0, gateway={"max_output_scores": 2100})
    gateway = patient.gateway
    assert gateway.call(CHAT, chat(structured_outputs={"choice": ["yes"]}))["choices"]
    endless = gateway.post(CHAT, chat())
    assert endless.status_code == 400 and "--max-output-scores" in endless.text
    patient.wait_clean()
    assert gateway.post(CHAT, chat(max_tokens=100)).status_code == 200
    assert gateway.post(CHAT, chat(max_completion_tokens=101)).status_code == 400
    assert gateway.post(CHAT, chat(max_tokens=101, stream=True)).status_code == 200
