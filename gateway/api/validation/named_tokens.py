"""vLLM's `logprob_token_ids`: the tokens to score at each position, in place of the likeliest."""

from dataclasses import replace

from gateway.api.validation.bodies import bad
from gateway.api.validation.validator import Validator
from tidegate.protocol.sampling import Sampling

_MOST_IDS = 128  # as in vLLM


def with_named_tokens(
    sampling: Sampling,
    ids: list[int] | None,
    validator: Validator,
    param: str = "logprob_token_ids",
) -> Sampling:
    if not ids:
        return sampling
    if len(ids) > _MOST_IDS:
        raise bad(param, f"{len(ids)} ids are more than the limit of {_MOST_IDS}")
    validator.check_in_vocabulary(param, ids)
    if sampling.logprobs is None:
        raise bad(param, "needs logprobs")
    if not sampling.max_tokens:
        raise bad(param, "scores only output tokens, so max_tokens must be above 0")
    distinct = list(dict.fromkeys(ids))
    return replace(sampling, logprobs=len(distinct), logprob_token_ids=distinct)
