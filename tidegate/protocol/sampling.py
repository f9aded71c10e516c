"""How a choice's tokens are sampled, and what comes back with them."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Annotated, Literal

from pydantic import Field, SkipValidation
from typing_extensions import TypedDict  # pydantic can't read typing's before Python 3.12

from tidegate.protocol.experts import OUTPUT_ONLY, ROUTED_EXPERTS, EncodedRows

LOGPROB_FLOOR = -9999.0
# Among the features in a worker's report, if it honours the field of this name.
LOGPROB_TOKEN_IDS = "logprob_token_ids"
# A choice's `error` ends with this when its caller's stop tokens leave its grammar no way on.
NEEDS_STOP_TOKEN = "it needs a token that is among stop_token_ids"

# `moved` hands a choice back to its gateway, which continues it elsewhere; clients never see it.
# `requeued` does so for one that hasn't started, when the gateway has asked.
EndReason = Literal["stop", "length", "abort", "error", "moved", "requeued"]

# ("json", schema), ("regex", pattern), ("choice", JSON list of strings), or
# ("grammar", llguidance's Lark). The names are vLLM's.
GrammarSource = tuple[Literal["json", "regex", "choice", "grammar"], str]

# A token's logprob, its rank (1 is the likeliest), and (token, logprob) pairs: the likeliest, or
# those of `Sampling.logprob_token_ids`.
Score = tuple[float, int, list[tuple[int, float]]]

Count = Annotated[int, Field(ge=0)]


@dataclass(frozen=True, slots=True)
class Fallback:
    """What stands in for a Lark grammar where a worker's backend can't follow one."""

    grammar: GrammarSource | None


@dataclass
class Sampling:
    """How to choose tokens and when to stop.

    Nobody changes it. Like the other classes that every request builds, it is not frozen, because
    that would make building it several times as slow.
    """

    max_tokens: Count
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] = 0
    temperature: Annotated[float, Field(ge=0)] = 1.0  # 0 is greedy
    top_k: Count = 0  # 0 is off
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: list[tuple[int, float]] = field(default_factory=list)
    min_tokens: Count = 0
    # Every token that ends a choice, the model's own included unless the caller ignores them.
    stop_token_ids: list[int] = field(default_factory=list)
    # How many alternatives to list beside each sampled or prompt token; None asks for no scores.
    logprobs: Count | None = None
    prompt_logprobs: Count | None = None
    grammar: GrammarSource | None = None
    # Whether each token comes with its sampling mask. Not when greedy.
    masks: bool = False
    fallback: Fallback | None = None  # only beside a Lark grammar
    # With `logprobs`, each sampled token's score lists these, in order, in place of the likeliest.
    # Prompt tokens' scores don't.
    logprob_token_ids: list[int] = field(default_factory=list)
    # The first position whose routed experts are wanted, or OUTPUT_ONLY. None asks for none.
    routed_experts_start: Annotated[int, Field(ge=OUTPUT_ONLY)] | None = None

    @cached_property
    def stop_set(self) -> frozenset[int]:
        """Every token is looked up in `stop_token_ids`, which may be long."""
        return frozenset(self.stop_token_ids)

    @property
    def needed_features(self) -> tuple[str, ...]:
        """A worker gets the request only if its report lists all of these among its `features`."""
        needed = (LOGPROB_TOKEN_IDS,) if self.logprob_token_ids else ()
        return needed if self.routed_experts_start is None else (*needed, ROUTED_EXPERTS)

    @property
    def has_lark(self) -> bool:
        return self.grammar is not None and self.grammar[0] == "grammar"


class Extra(TypedDict, total=False):
    """What a step adds to a token."""

    score: Score
    mask: str  # see masks.py
    # The routed experts up to the token before this one. If a choice's first begin after its start,
    # the rows before them are the newest `prompt_experts` of its prompt.
    experts: EncodedRows
    prompt_experts: EncodedRows  # a piece of them, in an output that has nothing else
    cached_tokens: int
    prefill_seconds: float  # with a choice's first output on a worker
    # For each prompt token but the first. There may be a million, and checking them would stall
    # every stream. A flaw in them shows when the reply is rendered, and fails only that request.
    prompt_scores: SkipValidation[list[Score]]
    vector: str  # see pooling.py
    finish: EndReason
    error: str  # the cause, when `finish` is "error"
