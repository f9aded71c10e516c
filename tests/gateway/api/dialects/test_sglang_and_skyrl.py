"""SGLang's and SkyRL's routes give the rollouts that vLLM's does, in their own shapes."""

import base64
import shutil

import numpy as np
import pytest
from safetensors.torch import save_file
from transformers import AutoTokenizer

from loadtest.harness.checkpoints import EOS
from tests.support.calls import GENERATE, Call, generate
from tests.support.logprobs import tensors_of
from tests.support.settings import FOR_TRAINERS

PROMPT = [5, 6, 7, 8]
SAMPLING = {"temperature": 0.8, "top_p": 0.9, "top_k": 6, "ignore_eos": True}
SUPPORT = {"return_sampling_mask": True, "sampling_logprobs_mode": "support"}


@pytest.fixture(scope="module")
def gateway(module_fleet):
    return module_fleet.start(gateway={"return_sampling_mask": True}, **FOR_TRAINERS).gateway


@pytest.fixture(scope="module")
def expected(gateway):
    body = generate(PROMPT, seed=1, logprobs=6, prompt_logprobs=0, **SAMPLING)
    reply = gateway.call(GENERATE, body)
    (choice,) = reply["choices"]
    logprobs = [entry["logprob"] for entry in choice["logprobs"]["content"]]
    return choice | {
        "values": pytest.approx(logprobs, abs=1e-5),
        "prompt": reply["prompt_logprobs"],
    }


def sglang(fields=None, **sampling):
    params = {"max_new_tokens": 8, "sampling_seed": 1, **SAMPLING, **sampling}
    return {"input_ids": PROMPT, "sampling_params": params, **(fields or {})}


def numbers(text, dtype="int32"):
    return np.frombuffer(base64.b64decode(text), dtype)


def test_slimes_rollout_has_ids_logprobs_masks_and_spans(gateway, expected, tiny):
    slimes = {"no_stop_trim": True, "custom_params": {"return_top_p_token_ids": True}, "stop": None}
    body = sglang({"return_logprob": True, "return_sampling_mask": True}, **slimes)
    reply = gateway.call("/generate", body)
    info = reply["meta_info"]
    logprobs, tokens, _ = zip(*info["output_token_logprobs"], strict=True)
    assert list(tokens) == reply["output_ids"] == expected["token_ids"]
    assert list(logprobs) == expected["values"]
    assert reply["text"] == AutoTokenizer.from_pretrained(tiny).decode(tokens, True)
    assert info["output_token_sampling_mask"] == expected["sampling_mask"]
    rows = np.split(numbers(info["top_p_token_ids"]), numbers(info["top_p_token_offsets"])[1:-1])
    assert [row.tolist() for row in rows] == expected["sampling_mask"]
    assert info["finish_reason"] == {"type": "length", "length": 8}
    assert info["weight_versions"] == [{"version": "default", "start": 0, "end": 8}]
    assert (info["prompt_tokens"], info["completion_tokens"]) == (4, 8)


def test_a_mask_comes_with_its_tokens_logprob_or_with_all_of_its_own(gateway, expected):
    info = gateway.call("/generate", sglang({"return_sampling_mask": True}))["meta_info"]
    assert info["output_token_sampling_logprobs"] == expected["values"]
    assert "output_token_logprobs" not in info

    body = sglang(SUPPORT | {"return_logprob": True, "top_logprobs_num": 2})
    info = gateway.call("/generate", body)["meta_info"]
    assert {len(top) for top in info["output_top_logprobs"]} == {2}
    masks = info["output_token_sampling_mask"]
    rows = info["output_token_sampling_logprobs"]
    assert [np.exp(row).sum() for row in rows] == pytest.approx([1] * 8, 1e-5)
    positions = zip(expected["token_ids"], masks, rows, strict=True)
    assert [row[mask.index(token)] for token, mask, row in positions] == expected["values"]


def test_a_greedy_tokens_mask_is_the_token_itself(gateway):
    reply = gateway.call("/generate", sglang({"return_sampling_mask": True}, temperature=0))
    info = reply["meta_info"]
    assert info["output_token_sampling_mask"] == [[token] for token in reply["output_ids"]]
    assert info["output_token_sampling_logprobs"] == [0] * 8


@pytest.mark.parametrize("start", [0, 2])
def test_a_prompt_is_scored_from_the_given_position(gateway, expected, start):
    fields = {"return_logprob": True, "logprob_start_len": start, "top_logprobs_num": 2}
    info = gateway.call("/generate", sglang(fields, max_new_tokens=0))["meta_info"]
    positions = zip(PROMPT, expected["prompt"], strict=True)
    rows = [[each and pytest.approx(each[str(id)]["logprob"]), id, None] for id, each in positions]
    assert info["input_token_logprobs"] == rows[start:]
    assert [top and len(top) for top in info["input_top_logprobs"]] == [None, 2, 2, 2][start:]
    assert info["output_token_logprobs"] == []


def test_a_stop_says_what_it_matched(gateway, tiny):
    ending = sglang(ignore_eos=False, logit_bias={str(EOS): 100})
    reason = gateway.call("/generate", ending)["meta_info"]["finish_reason"]
    assert reason == {"type": "stop", "matched": EOS}
    (letter,) = AutoTokenizer.from_pretrained(tiny).encode("a")
    for keeps, text in [(False, ""), (True, "aa")]:
        body = sglang(logit_bias={str(letter): 100}, stop="aa", no_stop_trim=keeps)
        reply = gateway.call("/generate", body)
        assert (reply["text"], reply["meta_info"]["finish_reason"]["matched"]) == (text, "aa")


def test_a_regex_is_followed(gateway):
    assert gateway.call("/generate", sglang(regex="abcdef"))["text"] == "abcdef"


def test_a_batch_is_answered_with_a_list(gateway):
    replies = gateway.call("/generate", {"text": ["a", "bcd"], "sampling_params": {"n": 2}})
    assert [reply["meta_info"]["prompt_tokens"] for reply in replies] == [1, 1, 3, 3]
    assert len(gateway.call("/generate", sglang({"input_ids": [PROMPT]}))) == 1


def test_each_event_of_a_stream_has_all_the_output_so_far(gateway, expected):
    events = Call(gateway, "/generate", sglang({"stream": True})).finish().events
    for event in events:
        assert event["output_ids"] == expected["token_ids"][: len(event["output_ids"])]
    assert events[-1]["text"] == gateway.call("/generate", sglang())["text"]
    assert [bool(event["meta_info"]["finish_reason"]) for event in events][-2:] in ([True], [0, 1])


@pytest.mark.parametrize(
    ("body", "param"),
    [
        (sglang({"lora_path": ["a", "b"]}), "lora_path"),
        (sglang({"return_routed_experts": True}), "return_routed_experts"),
        (sglang({"image_data": ["a"]}), "image_data"),
        (sglang({"max_new_tokens": 5}), "max_new_tokens"),
        (sglang({"text": "both"}), "input_ids"),
        (sglang({"stream": True, "return_logprob": True}), "stream"),
        (sglang({"return_sampling_mask": True}, top_k=-1, top_p=1), "return_sampling_mask"),
        (sglang({"sampling_logprobs_mode": "support"}), "sampling_logprobs_mode"),
        (sglang(SUPPORT, top_k=21), "sampling_logprobs_mode"),
        (sglang(max_tokens=5), "sampling_params.max_tokens"),
        (sglang(max_new_tokens=-1), "sampling_params.max_new_tokens"),
        (sglang(ebnf="root ::= a"), "sampling_params.ebnf"),
    ],
)
def test_a_field_that_cannot_be_honoured_is_named(gateway, body, param):
    reply = gateway.post("/generate", body)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, param)


def test_skyrls_support_is_the_sampling_mask_with_its_logprobs(gateway, expected):
    asked = {"return_sample_support": True, "return_sample_support_logprobs": True}
    reply = gateway.post("/skyrl/v1/generate", generate(PROMPT, seed=1, **SAMPLING) | asked)
    assert '"rollout_sample_support":{"data":"' in reply.text
    (choice,) = reply.json()["choices"]
    assert [entry["logprob"] for entry in choice["logprobs"]["content"]] == expected["values"]
    support = choice["rollout_sample_support"]
    assert (support["num_rows"], support["top_k"], support["dtype"]) == (8, 6, "int32")
    lengths, ids = np.split(numbers(support["data"]), [8])
    ends = np.cumsum(lengths)[:-1]
    assert [row.tolist() for row in np.split(ids, ends)] == expected["sampling_mask"]
    logprobs = numbers(choice["rollout_sample_support_logprobs"]["data"], "float32")
    assert [np.exp(row).sum() for row in np.split(logprobs, ends)] == pytest.approx([1] * 8, 1e-5)


@pytest.mark.parametrize(
    ("temperature", "top_k", "words"),
    [
        (1, 21, "--max-top-logprobs of at least 21"),
        (1, -1, "top_k above 1"),
        (0, 5, "not greedy"),
        (1e-9, 5, "not greedy"),
    ],
)
def test_skyrls_support_says_what_it_needs(gateway, temperature, top_k, words):
    body = generate(temperature=temperature, top_k=top_k) | {"return_sample_support": True}
    refused = gateway.post("/skyrl/v1/generate", body)
    assert refused.status_code == 400 and words in refused.text


def test_skyrls_route_gives_the_prompt_and_its_scores_as_vllms_does(gateway):
    body = generate(PROMPT, prompt_logprobs=0) | {"return_token_ids": True}
    reply = gateway.call("/skyrl/v1/generate", body)
    assert reply["prompt_token_ids"] == PROMPT
    assert reply["prompt_logprobs"] == gateway.call(GENERATE, body)["prompt_logprobs"]


def test_skyrls_support_leaves_out_only_tokens_that_tie_with_the_last(fleet, tiny):
    """In bfloat16, logits often tie. Here all do but one."""
    fleet.model = shutil.copytree(tiny, fleet.folder / "model")
    tensors = tensors_of(tiny)
    tensors["lm_head.weight"] = tensors["lm_head.weight"] * 0
    save_file(tensors, fleet.model / "model.safetensors")
    likeliest = 200
    body = generate(temperature=1, top_k=3, seed=0, logit_bias={str(likeliest): 1})
    gateway = fleet.start(**FOR_TRAINERS).gateway
    reply = gateway.call("/skyrl/v1/generate", body | {"return_sample_support": True})
    (choice,) = reply["choices"]
    lengths, ids = np.split(numbers(choice["rollout_sample_support"]["data"]), [8])
    assert lengths.tolist() == [3] * 8
    for token, row in zip(choice["token_ids"], ids.reshape(8, 3), strict=True):
        assert {token, likeliest} <= set(row)
