"""A sequence in vLLM's terms, and what can't be put in them."""

import hashlib
from dataclasses import dataclass
from typing import Any

import orjson
import xxhash

from engine_worker.scheduling.sequence import Sequence
from tidegate.protocol.commands import Submit
from tidegate.protocol.messages import Refusal
from tidegate.protocol.sampling import Sampling, Score

PROBE = {"token_ids": [0], "sampling_params": {"max_tokens": 1, "temperature": 0}, "stream": True}
# Past these, vLLM's GPU sampler raises and takes the engine down.
# The second leaves room for its own end tokens.
_MAX_BIASES, _MAX_MASKED_STOPS = 1024, 120


@dataclass(frozen=True, slots=True)
class Abilities:
    """What the server's own flags allow."""

    max_logprobs: int  # -1 is no limit
    priorities: bool
    speculative: bool = False

    def refusal(self, submit: Submit) -> Refusal | None:
        sampling = submit.sampling
        if sampling.prompt_logprobs is not None:
            return Refusal("invalid", "the vllm engine doesn't score prompts", "prompt_logprobs")
        if not sampling.max_tokens:
            return Refusal(
                "invalid", "the vllm engine must generate at least one token", "max_tokens"
            )
        if submit.priority and not self.priorities:
            return Refusal("invalid", "vLLM runs without --scheduling-policy priority", "priority")
        if len(sampling.logit_bias) > _MAX_BIASES:
            return Refusal("invalid", f"vLLM takes at most {_MAX_BIASES} entries", "logit_bias")
        if sampling.min_tokens and len(sampling.stop_token_ids) > _MAX_MASKED_STOPS:
            return Refusal(
                "invalid",
                f"with min_tokens, vLLM takes at most {_MAX_MASKED_STOPS}",
                "stop_token_ids",
            )
        if self.speculative and (sampling.min_p or sampling.logit_bias):
            return Refusal(
                "invalid",
                "vLLM has speculative decoding on",
                "min_p" if sampling.min_p else "logit_bias",
            )
        if 0 <= self.max_logprobs < (_logprobs_to_ask(sampling) or 0):
            message = f"vLLM's --max-logprobs leaves room for {max(self.max_logprobs - 1, 0)} alternatives"
            return Refusal("invalid", message, "logprobs")
        if (field := stateful_field(sampling)) and any(choice.output for choice in submit.choices):
            return Refusal("invalid", "vLLM can't take up such a request in the middle", field)
        return None


def stateful_field(sampling: Sampling) -> str | None:
    """A setting that tells output from prompt, where vLLM takes a continuation's output for prompt."""
    return next(
        (f for f in ("grammar", "presence_penalty", "frequency_penalty") if getattr(sampling, f)),
        None,
    )


def generate_body(sequence: Sequence, max_model_len: int) -> dict[str, Any]:
    sampling, done, salt = sequence.sampling, sequence.output_len, sequence.cache_salt.encode()
    max_tokens = min(sampling.max_tokens - done, max_model_len - len(sequence.tokens))
    params: dict[str, Any] = {
        "max_tokens": max_tokens,
        "min_tokens": min(max(sampling.min_tokens - done, 0), max_tokens),
        # With the output's length, or a continuation would draw its first numbers over again.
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
    if sampling.grammar:
        kind, text = sampling.grammar
        params["structured_outputs"] = {kind: orjson.loads(text) if kind == "choice" else text}
    return {
        "token_ids": list(sequence.tokens),
        "sampling_params": params,
        "priority": sequence.priority,
        # Hashed, since vLLM limits a salt's length and letters.
        "cache_salt": hashlib.sha256(salt).hexdigest() if salt else None,
        "stream": True,
        "stream_options": {"include_usage": True},
    }


def score_of(entry: dict[str, Any], alternatives: int) -> Score:
    top = sorted(entry["top_logprobs"], key=lambda other: -other["logprob"])[:alternatives]
    return (
        entry["logprob"],
        entry["rank"] or 1,
        [(other["token_id"], other["logprob"]) for other in top],
    )


def _logprobs_to_ask(sampling: Sampling) -> int | None:
    """One more than wanted, since vLLM's list gives the sampled token a place whatever its rank."""
    return sampling.logprobs + 1 if sampling.logprobs else sampling.logprobs
