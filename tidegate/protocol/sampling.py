"""How a choice's tokens are sampled, and what comes back with them."""

from dataclasses import dataclass, field
from typing import Literal, TypedDict

LOGPROB_FLOOR = -9999.0

# `moved` hands a choice back to its gateway, which continues it elsewhere; clients never see it.
EndReason = Literal["stop", "length", "abort", "error", "moved"]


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


# A token's logprob, its rank (1 is the likeliest), and the likeliest (token, logprob) pairs in order.
Score = tuple[float, int, list[tuple[int, float]]]


class Extra(TypedDict, total=False):
    """What a step adds to a token. The token itself is null for a choice that only scores its prompt."""

    score: Score
    cached_tokens: int
    prompt_scores: list[Score]  # for each prompt token but the first
    finish: EndReason
    error: str  # the cause, when `finish` is "error"
