"""The messages on a link between one gateway and one worker.

Up, `POST /links/{id}` answers with an endless body of JSON arrays, one per line:

    ["intent", Intent]                      first, and whenever the worker learns a newer one
    ["beat", Report, choices held]          on every heartbeat and every change
    ["accepted", key]                       a Submit was admitted whole...
    ["refused", key, Refusal]               ...or not at all
    ["step", generation, version, outputs]  each output is [choice key, token] or [choice key, token, Extra]
    ["end", choice key, reason]             a choice ended between steps
    ["warm", marks]                         another gateway's prompt entered the prefix cache

Down, `POST /links/{id}/commands` carries `{"number", "intent", "commands"}`, one call at a time.
A command is `["submit", Submit]`, `["abort", choice keys]`, or `["stop", choice keys]` for choices that
have met a stop string. A repeated number is ignored, so a retry is harmless, and a call without
commands is the gateway's heartbeat. `["source", [choice keys, URL, generation]]` lets choices that were
submitted to take a hand-off go on: they pull their prompt's KV from the URL, or compute it if that is
null or the KV is of other weights.
"""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypedDict

LOGPROB_FLOOR = -9999.0

# `moved` hands a choice back to its gateway, which continues it elsewhere; clients never see it.
EndReason = Literal["stop", "length", "abort", "error", "moved"]
LogprobsMode = Literal["raw_logprobs", "processed_logprobs"]


@dataclass(frozen=True, slots=True)
class ModelCard:
    """The reply to `GET /model`: what a gateway must know to validate requests."""

    name: str
    digest: str
    max_model_len: int
    vocab_size: int
    dtype: str
    device: str
    logprobs_mode: LogprobsMode
    eos_token_ids: list[int]
    sampling_defaults: dict[str, float]
    capacity: int  # the choices that it can hold, running or waiting
    vllm_backend: str | None = None  # of vLLM's own weight transfer, where that is set up


@dataclass(frozen=True, slots=True)
class TokenizerFiles:
    """The reply to `GET /tokenizer`, which spares the gateway a model setting and a hub token."""

    tokenizer_json: str
    # By name: "default", and "tool_use" where a model has one. Empty for a base model.
    chat_templates: dict[str, str]
    # What templates may name, such as {"bos_token": "<s>"}.
    special_tokens: dict[str, str]


@dataclass(frozen=True, slots=True)
class Sampling:
    """How to choose tokens and when to stop. The gateway has checked every range."""

    max_tokens: int
    seed: int = 0  # any signed or unsigned 64-bit value
    temperature: float = 1.0  # 0 is greedy
    top_k: int = 0  # 0 is off
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: list[tuple[int, float]] = field(default_factory=list)
    min_tokens: int = 0
    # Every token that ends a choice, the model's own included unless the caller ignores them.
    stop_token_ids: list[int] = field(default_factory=list)
    # How many alternatives to list beside each sampled or prompt token; None asks for no scores.
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    # ("json", schema), ("regex", pattern) or ("choice", JSON list of strings).
    grammar: tuple[str, str] | None = None


@dataclass(frozen=True, slots=True)
class ChoiceStart:
    """One choice of a Submit. With `output`, it is "continue this sequence"."""

    key: int
    prompt: int  # index into Submit.prompts
    choice: int  # which of the prompt's n choices; it selects the random numbers
    output: list[int]


@dataclass(frozen=True, slots=True)
class Submit:
    """A request's unfinished choices, admitted all or none."""

    key: int
    prompts: list[list[int]]
    choices: list[ChoiceStart]
    sampling: Sampling
    priority: int = 0
    cache_salt: str = ""
    # True once any worker has accepted the request: a pause then holds it instead of refusing it.
    continuation: bool = False
    # The generation that sampled its last token; older weights must not continue it.
    generation: int = 0
    # The prompt's prefix hashes, which the worker passes on to other gateways for their routing.
    marks: list[int] = field(default_factory=list)
    # "give" computes the prompt and retains its blocks. "take" waits for a "source" command.
    handoff: Literal["give", "take"] | None = None

    @classmethod
    def from_wire(cls, fields: dict[str, Any]) -> "Submit":
        choices = [ChoiceStart(**choice) for choice in fields["choices"]]
        return cls(**{**fields, "choices": choices, "sampling": Sampling(**fields["sampling"])})


class Refusal(NamedTuple):
    # `paused` and `invalid` hold for every worker; after the others, another may still accept.
    code: Literal["paused", "invalid", "overloaded", "unavailable"]
    message: str
    param: str | None = None


# A token's logprob, its rank (1 is the likeliest), and the likeliest (token, logprob) pairs in order.
Score = tuple[float, int, list[tuple[int, float]]]


class Extra(TypedDict, total=False):
    """What a step adds to a token. The token itself is null for a choice that only scores its prompt."""

    score: Score
    cached_tokens: int
    prompt_scores: list[Score]  # for each prompt token but the first
    finish: EndReason
    error: str  # the cause, when `finish` is "error"
