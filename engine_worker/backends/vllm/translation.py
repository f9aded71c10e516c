"""A sequence in vLLM's terms, and what can't be put in them."""

import hashlib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import orjson
import xxhash

from engine_worker.scheduling.sequence import Sequence
from engine_worker.scheduling.step import Result
from tidegate.protocol.commands import Submit
from tidegate.protocol.masks import encode_mask
from tidegate.protocol.messages import Refusal
from tidegate.protocol.sampling import LOGPROB_FLOOR, Sampling, Score

# Past these, vLLM's GPU sampler raises and takes the engine down.
_MAX_BIASES = 1024
_MAX_MASKED_STOPS = 120  # leaves space for vLLM's own end tokens
# It refuses these by default, but only once the response has begun.
_MAX_STOPS = 128
_PRIORITIES = range(-(2**31), 2**31)
_GRAMMARS = "--structured-outputs-config"
_START_RULE = re.compile("^start: (.*)$", re.MULTILINE)


@dataclass(frozen=True, slots=True)
class Abilities:
    """What the server's own flags allow."""

    max_logprobs: int  # -1 is no limit
    priorities: bool
    speculative: bool = False
    masks: bool = False  # it then gives them to every request
    lark: bool = False  # only its guidance back end reads llguidance's Lark
    # A reasoning parser holds a grammar back until it has seen a thought end, which may be never.
    delays_grammars: bool = False

    def refusal(self, submit: Submit) -> Refusal | None:
        for param, problem in self._problems(submit):
            return Refusal("invalid", problem, param)
        return None

    def _problems(self, submit: Submit) -> Iterator[tuple[str, str]]:
        sampling = submit.sampling
        if sampling.prompt_logprobs is not None:
            yield "prompt_logprobs", "the vllm engine doesn't score prompts"
        if sampling.logprob_token_ids:
            yield "logprob_token_ids", "the vllm engine scores only the likeliest tokens"
        if not sampling.max_tokens:
            yield "max_tokens", "the vllm engine must generate at least one token"
        priority = submit.priority if submit.caller.may_jump else 0  # else vLLM never sees it
        if priority and not self.priorities:
            yield "priority", "vLLM runs without --scheduling-policy priority"
        if priority not in _PRIORITIES:
            yield "priority", "vLLM takes only a 32-bit integer"
        if sampling.masks and not self.masks:
            yield "sampling_params", "the gateway has --return-sampling-mask, but vLLM does not"
        if self.masks and not sampling.temperature:
            yield "temperature", "vLLM with --return-sampling-mask can't be greedy; use top_k 1"
        if self.masks and not sampling.top_k:
            yield "top_k", "vLLM with --return-sampling-mask needs one below the vocabulary's size"
        if len(sampling.stop_token_ids) > _MAX_STOPS:
            yield "stop_token_ids", f"vLLM takes at most {_MAX_STOPS}, with the model's end tokens"
        if len(sampling.logit_bias) > _MAX_BIASES:
            yield "logit_bias", f"vLLM takes at most {_MAX_BIASES} entries"
        if sampling.min_tokens and len(sampling.stop_token_ids) > _MAX_MASKED_STOPS:
            yield "stop_token_ids", f"with min_tokens, vLLM takes at most {_MAX_MASKED_STOPS}"
        if self.speculative and sampling.min_p:
            yield "min_p", "vLLM has speculative decoding on"
        if self.speculative and sampling.logit_bias:
            yield "logit_bias", "vLLM has speculative decoding on"
        if 0 <= self.max_logprobs < (_logprobs_to_ask(sampling) or 0):
            most = max(self.max_logprobs - 1, 0)
            yield "logprobs", f"vLLM's --max-logprobs leaves room for {most} alternatives"
        if sampling.has_lark and not self.lark:
            cases = "strict tools, a format beside tools, or a grammar after a thought"
            yield "grammar", f"for {cases}, vLLM must run with {_GRAMMARS}.backend guidance"
        if sampling.grammar and self.delays_grammars:
            needs = f"it must run with {_GRAMMARS}.enable_in_reasoning true"
            yield "grammar", f"vLLM's reasoning parser would hold the grammar back; {needs}"
        stateful = stateful_field(sampling)
        if stateful and any(choice.output for choice in submit.choices):
            yield stateful, "vLLM can't take up such a request in the middle"


def stateful_field(sampling: Sampling) -> str | None:
    """A setting that treats output unlike prompt. To vLLM, a continuation's output is prompt."""
    for name in ("grammar", "presence_penalty", "frequency_penalty"):
        if getattr(sampling, name):
            return name
    return None


def generate_body(sequence: Sequence, max_model_len: int, end_tokens: list[int]) -> dict[str, Any]:
    sampling = sequence.sampling
    done = sequence.output_len
    salt = sequence.cache_salt.encode()
    max_tokens = min(sampling.max_tokens - done, max_model_len - len(sequence.tokens))
    params: dict[str, Any] = {
        "max_tokens": max_tokens,
        "min_tokens": min(max(sampling.min_tokens - done, 0), max_tokens),
        # Without the output's length, a continuation would draw its first numbers over again.
        "seed": xxhash.xxh3_64_intdigest(f"{sampling.seed} {sequence.choice} {done}".encode()) >> 1,
        "temperature": sampling.temperature,
        "top_k": sampling.top_k,
        "top_p": sampling.top_p,
        "min_p": sampling.min_p,
        "presence_penalty": sampling.presence_penalty,
        "frequency_penalty": sampling.frequency_penalty,
        "repetition_penalty": sampling.repetition_penalty,
        "logit_bias": {str(token): bias for token, bias in sampling.logit_bias} or None,
        "ignore_eos": True,  # the gateway has listed every token that ends a choice
        "stop_token_ids": sampling.stop_token_ids,
        "logprobs": _logprobs_to_ask(sampling),
        "detokenize": False,
    }
    if sequence.grammar:
        kind, text = sequence.grammar.source
        if sampling.has_lark:
            ends = [token for token in end_tokens if token in sampling.stop_token_ids]
            text = _ending_in(text, ends)
        params["structured_outputs"] = {kind: orjson.loads(text) if kind == "choice" else text}
    return {
        "token_ids": sequence.tokens,
        "sampling_params": params,
        "priority": sequence.priority,
        # Hashed, since vLLM limits a salt's length and letters.
        "cache_salt": hashlib.sha256(salt).hexdigest() if salt else None,
        "stream": True,
        "stream_options": {"include_usage": True},
    }


def _ending_in(lark: str, end_tokens: list[int]) -> str:
    """vLLM lets only the tokenizer's end token follow a grammar, but a turn may end in another."""
    if not end_tokens:
        return lark
    ends = " | ".join(f"<[{token}]>" for token in end_tokens)
    return _START_RULE.sub(lambda rule: f"start: ({rule[1]}) ({ends})?", lark, count=1)


def result_at(position: int, choice: dict[str, Any], sampling: Sampling) -> Result:
    """One token of a chunk from vLLM, with what the request asked to know of it."""
    result = Result(choice["token_ids"][position])
    if sampling.logprobs is not None:
        result.score = score_of(choice["logprobs"]["content"][position], sampling.logprobs)
    if sampling.masks:
        result.mask = encode_mask(choice["sampling_mask"][position])
    return result


def score_of(entry: dict[str, Any], alternatives: int) -> Score:
    likeliest = sorted(entry["top_logprobs"], key=lambda other: -_floored(other))
    top = [(other["token_id"], _floored(other)) for other in likeliest[:alternatives]]
    return _floored(entry), entry["rank"] or 1, top


def _floored(entry: dict[str, Any]) -> float:
    """JSON has no minus infinity, so that arrives as null."""
    logprob = entry["logprob"]
    return LOGPROB_FLOOR if logprob is None else max(float(logprob), LOGPROB_FLOOR)


def _logprobs_to_ask(sampling: Sampling) -> int | None:
    """vLLM gives the sampled token a place in the list whatever its rank, so ask for one more."""
    return sampling.logprobs + 1 if sampling.logprobs else sampling.logprobs
