"""Routed experts come in each server's form, and stay those that gave each token's logprob."""

import asyncio
import contextlib

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from engine_worker.backends.vllm.attaching import attach
from engine_worker.engines.interface import StartupError
from loadtest.harness.simulation import expected_experts
from loadtest.harness.waiting import wait_for
from tests.support.calls import GENERATE, Call, complete, generate, stream
from tests.support.routed_experts import read_packed, read_sglangs, read_vllms
from tidegate.runtime.worker_settings import WorkerSettings

FLAG = "--enable-return-routed-experts"
PROMPT = list(range(5, 45))
IDS_PER_ROW = 2 * 8
CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 5}


@pytest.fixture(scope="module")
def started(module_fleet):
    return module_fleet.start(enable_return_routed_experts=True, step_ms=1)


@pytest.fixture
def gateway(started):
    yield started.gateway
    started.wait_clean()


def sglang(**fields):
    params = {"max_new_tokens": 5, "temperature": 0}
    return {"input_ids": PROMPT, "sampling_params": params, "return_routed_experts": True} | fields


def refusal(gateway, path, body):
    reply = gateway.post(path, body)
    assert reply.status_code == 400
    return reply.json()["error"]["message"]


@pytest.mark.parametrize("start", [0, 7, 32, 39, 40])
@pytest.mark.parametrize("max_tokens", [0, 1, 20])
def test_each_choice_has_rows_from_the_start_to_its_last_token_but_one(gateway, start, max_tokens):
    body = generate(
        PROMPT, n=3, temperature=1, max_tokens=max_tokens, routed_experts_prompt_start=start
    )
    for choice in gateway.call(GENERATE, body)["choices"]:
        rows = read_vllms(choice["routed_experts"])
        assert rows.dtype == np.uint8
        assert_array_equal(rows, expected_experts(PROMPT, choice["token_ids"])[start:])


def test_a_stream_has_them_in_each_choices_last_chunk(gateway):
    call = stream(gateway, PROMPT, max_tokens=6, n=2, temperature=1).finish()
    for index in range(2):
        *earlier, last = call.choices(index)
        assert not any("routed_experts" in each for each in earlier)
        expected = expected_experts(PROMPT, call.tokens(index))
        assert_array_equal(read_vllms(last["routed_experts"]), expected)


def test_a_stop_string_ends_the_rows_with_the_tokens(gateway):
    body = {"prompt": [PROMPT, PROMPT[:20]], "temperature": 0, "return_token_ids": True}
    text = gateway.call("/v1/completions", body)["choices"][0]["text"]
    choices = gateway.call("/v1/completions", body | {"stop": text[4:9]})["choices"]
    assert choices[0]["finish_reason"] == "stop"
    for choice in choices:
        expected = expected_experts(choice["prompt_token_ids"], choice["token_ids"])
        assert_array_equal(read_vllms(choice["routed_experts"]), expected)


def test_only_a_trainers_chat_has_them(gateway):
    assert "routed_experts" not in gateway.call("/v1/chat/completions", CHAT)["choices"][0]
    reply = gateway.call("/v1/chat/completions", CHAT | {"return_token_ids": True})
    (choice,) = reply["choices"]
    expected = expected_experts(reply["prompt_token_ids"], choice["token_ids"])
    assert_array_equal(read_vllms(choice["routed_experts"]), expected)


@pytest.mark.parametrize(("start", "first"), [(0, 0), (17, 17), (-1, 39)])
def test_sglangs_form_is_bare_int32(gateway, start, first):
    body = sglang(routed_experts_start_len=start)
    whole = gateway.call("/generate", body)
    *earlier, last = Call(gateway, "/generate", body | {"stream": True}).finish().events
    assert not any("routed_experts" in each["meta_info"] for each in earlier)
    for reply in (whole, last):
        rows = read_sglangs(reply["meta_info"]["routed_experts"], 2, 8)
        assert_array_equal(rows, expected_experts(PROMPT, reply["output_ids"])[first:])
    unasked = gateway.call("/generate", sglang(return_routed_experts=False))
    assert "routed_experts" not in unasked["meta_info"]


def test_sglangs_form_under_v1_is_in_sglext(gateway):
    body = CHAT | {"return_routed_experts": True, "return_token_ids": True, "temperature": 0}
    reply = gateway.call("/v1/chat/completions", body)
    expected = expected_experts(reply["prompt_token_ids"], reply["choices"][0]["token_ids"])
    assert_array_equal(read_sglangs(reply["sglext"]["routed_experts"], 2, 8), expected)
    last = Call(gateway, "/v1/chat/completions", body | {"stream": True}).finish().events[-1]
    assert (last["choices"], last["sglext"]) == ([], reply["sglext"])
    assert "one choice" in refusal(gateway, "/v1/chat/completions", body | {"n": 2})


def test_skyrls_form_is_packed(gateway):
    reply = gateway.post("/skyrl/v1/generate", generate(PROMPT, routed_experts_prompt_start=3))
    assert b'"routed_experts":{"data":"' in reply.content
    (choice,) = reply.json()["choices"]
    expected = expected_experts(PROMPT, choice["token_ids"])[3:]
    assert_array_equal(read_packed(choice["routed_experts"]), expected)


def test_an_episode_keeps_them_for_the_trainer_alone(gateway):
    episode = gateway.call("/episodes", {})["id"]
    path = f"/episodes/{episode}/v1/chat/completions"
    assert "trajectory" in refusal(gateway, path, CHAT | {"return_routed_experts": True})
    messages = []
    for question in ("Why?", "How?"):
        messages.append({"role": "user", "content": question})
        body = CHAT | {"messages": messages, "return_token_ids": True}
        (choice,) = gateway.call(path, body)["choices"]
        assert "routed_experts" not in choice
        messages.append(choice["message"])
    (trajectory,) = gateway.get(f"/episodes/{episode}").json()["trajectories"]
    rows = read_packed({"data": None} | trajectory["routed_experts"])
    assert_array_equal(rows, expected_experts(trajectory["token_ids"], []))


def test_a_start_beyond_the_prompt_is_refused(gateway):
    body = generate(PROMPT, routed_experts_prompt_start=41)
    assert "beyond the prompt, which has 40" in refusal(gateway, GENERATE, body)
    assert "start_len" in refusal(gateway, "/generate", sglang(routed_experts_start_len=-2))


def test_a_gateways_flags_choose_prime_rls_form_and_a_limit(started):
    gateway = started.add_gateway(
        routed_experts_form="prime-rl", max_routed_experts=100 * IDS_PER_ROW
    )
    started.wait_ready(1)
    choice = complete(gateway, PROMPT, routed_experts_prompt_start=3)
    assert choice["routed_experts"]["start"] == 3
    expected = expected_experts(PROMPT, choice["token_ids"])[3:]
    assert_array_equal(read_packed(choice["routed_experts"]), expected)

    before = started.total("generated_tokens")
    assert "--max-routed-experts" in refusal(gateway, GENERATE, generate(PROMPT, n=3))
    assert started.total("generated_tokens") == before
    endless = generate(PROMPT, max_tokens=30_000)
    assert "--max-routed-experts" in refusal(gateway, GENERATE, endless)
    started.wait_clean()


def test_a_long_prompts_rows_arrive_whole_and_again_from_the_cache(gateway):
    tokens = [6 + position % 200 for position in range(20_000)]
    for cached in (0, 19_984):
        reply = gateway.call(GENERATE, generate(tokens, n=2, temperature=1))
        assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == cached
        for choice in reply["choices"]:
            expected = expected_experts(tokens, choice["token_ids"])
            assert_array_equal(read_vllms(choice["routed_experts"]), expected)


def test_without_the_flag_asking_is_refused(shared_fleet):
    gateway = shared_fleet.gateway
    assert FLAG in refusal(gateway, "/generate", sglang())
    assert FLAG in refusal(gateway, "/v1/chat/completions", CHAT | {"return_routed_experts": True})


@pytest.mark.parametrize("start", [0, 1])
def test_without_the_flag_a_start_does_nothing_since_verifiers_always_sends_it(shared_fleet, start):
    gateway = shared_fleet.gateway
    for path in (GENERATE, "/skyrl/v1/generate"):
        reply = gateway.post(path, generate(PROMPT, routed_experts_prompt_start=start))
        [choice] = reply.raise_for_status().json()["choices"]
        assert choice["token_ids"] and choice.get("routed_experts") is None
    assert "routed_experts" not in complete(gateway, PROMPT, routed_experts_prompt_start=start)


def test_the_sidecar_refuses_the_flag():
    settings = WorkerSettings(engine="vllm", enable_return_routed_experts=True)
    with pytest.raises(StartupError, match=f"{FLAG} needs --engine torch"):
        asyncio.run(attach("model", settings, contextlib.ExitStack()))


@pytest.mark.slow
def test_a_row_outlives_a_commit_a_sleep_and_a_lost_worker(fleet, checkpoints):
    fleet.start(workers=2, enable_return_routed_experts=True, max_num_seqs=1, step_ms=5)
    gateway = fleet.gateway
    call = stream(gateway, PROMPT, temperature=1, n=2)  # the second choice waits for the first

    def go_on():
        generated = fleet.total("generated_tokens")
        wait_for(lambda: fleet.total("generated_tokens") > generated + 5)

    def commit(label):
        body = {"model_path": str(checkpoints[label]), "weight_version": label}
        gateway.call("/update_weights_from_disk", body)

    go_on()
    commit("v1")
    go_on()
    gateway.call("/sleep", level=1, mode="keep")
    gateway.call("/wake_up")
    go_on()
    fleet.busy_worker().kill()
    go_on()
    gateway.call("/pause", mode="abort")
    first = call.finish().terminal(0)
    spans = first["weight_versions"]
    assert [span["version"] for span in spans] == ["default", "v1"]
    expected = expected_experts(PROMPT, call.tokens(0), spans, checkpoints)
    assert_array_equal(read_vllms(first["routed_experts"]), expected)
    assert call.terminal(1)["routed_experts"] is None


@pytest.mark.slow
def test_a_choice_that_starts_after_a_commit_has_the_new_weights_prompt(fleet, gates, checkpoints):
    gates.allow("step", 3)
    fleet.start(enable_return_routed_experts=True, max_num_seqs=1, step_ms=5, **gates.settings)
    call = stream(fleet.gateway, PROMPT, temperature=1, n=2, max_tokens=40).read_tokens(1)
    body = {"model_path": str(checkpoints["v1"]), "weight_version": "v1"}
    gates.pause_at_step(fleet.gateway, 4)
    fleet.gateway.call("/update_weights_from_disk", body)
    fleet.gateway.call("/resume")
    call.finish()
    for index, versions in enumerate([["default", "v1"], ["v1"]]):
        last = call.terminal(index)
        assert [span["version"] for span in last["weight_versions"]] == versions
        expected = expected_experts(
            PROMPT, call.tokens(index), last["weight_versions"], checkpoints
        )
        assert_array_equal(read_vllms(last["routed_experts"]), expected)


@pytest.mark.slow
def test_workers_without_the_flag_neither_answer_nor_hand_off(fleet):
    fleet.add_worker(role="prefill")
    fleet.add_worker()
    recording = fleet.add_worker(enable_return_routed_experts=True)
    gateway = fleet.add_gateway()
    fleet.wait_ready(3)
    for first in range(5, 9):
        tokens = [first, *PROMPT]
        choice = complete(gateway, tokens)
        expected = expected_experts(tokens, choice["token_ids"])
        assert_array_equal(read_vllms(choice["routed_experts"]), expected)
    assert recording.stats()["prefilled_tokens"] == 4 * 41
