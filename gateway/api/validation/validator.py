"""The checks that depend on the model or on a flag, and the defaults for what was left out."""

import hashlib
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import TypeVar

from gateway.api.validation import model_names
from gateway.api.validation.bodies import bad
from gateway.api.validation.constraints import Constraint
from gateway.api.validation.episode import InEpisode
from gateway.api.validation.fields import Envelope, SamplingFields
from gateway.images.request_images import RequestImages
from gateway.settings import GatewaySettings
from gateway.text.choice import TextOptions
from gateway.text.codec import Codec, ServedModel
from gateway.text.errors import TextError, TooLong
from gateway.valid_request import ScoreLimit, ValidRequest, prefixes_of
from tidegate.protocol.images import PromptImage
from tidegate.protocol.model import ModelCard
from tidegate.protocol.sampling import Sampling
from tidegate.runtime.errors import ApiError

T = TypeVar("T")

_GREEDY_BELOW = 1e-5
_LONGEST_TOKEN_ID = 11  # digits
_MOST_NAMED_TOKENS = 128  # as in vLLM


@dataclass(slots=True)
class Validator:
    """For one body, and the model that it names. Its methods raise ApiError."""

    fleet: str
    model: ServedModel
    adapter: str | None
    settings: GatewaySettings
    images: RequestImages
    episode: InEpisode | None = None

    @property
    def card(self) -> ModelCard:
        return self.model.card

    @property
    def codec(self) -> Codec:
        return self.model.codec

    @property
    def counting_limit(self) -> int:
        """Callers count tokens to learn whether a text fits, so this only bounds the work."""
        return max(16 * self.card.max_model_len, 1 << 20)

    def check_in_vocabulary(self, param: str, tokens: list[int]) -> None:
        size = self.card.vocab_size
        for token in (min(tokens), max(tokens)) if tokens else ():
            if not 0 <= token < size:
                raise bad(param, f"token id {token} is outside the vocabulary of {size}")

    def encode(self, param: str, text: str, *, add_special_tokens: bool = True) -> list[int]:
        limit = self.card.max_model_len
        try:
            return self.codec.encode(text, add_special_tokens=add_special_tokens, limit=limit)
        except TextError as error:
            raise _refusal(param, error) from None

    def sampling(
        self,
        fields: SamplingFields,
        constraint: Constraint,
        *,
        logprobs: int | None,
        default_max_tokens: int | None = None,
        neutral: bool = False,
    ) -> Sampling:
        """With `neutral`, the model's own defaults don't shape the distribution."""
        max_tokens = or_default(fields.output_limit, default_max_tokens)
        self._check_limits(fields, max_tokens)
        logit_bias = self._logit_bias(fields.logit_bias) if fields.logit_bias else []
        stop_token_ids = fields.stop_token_ids or []
        self.check_in_vocabulary("stop_token_ids", stop_token_ids)
        # A complete grammar allows nothing but an end token, so with one those can't be ignored.
        if not fields.ignore_eos or constraint.grammar:
            stop_token_ids = stop_token_ids + self.card.eos_token_ids

        context = self.card.max_model_len
        defaults = self.card.sampling_defaults if self.settings.generation_config == "auto" else {}
        max_tokens = or_default(max_tokens, int(defaults.get("max_new_tokens", context)))
        if neutral:
            defaults = {}
        temperature = or_default(fields.temperature, defaults.get("temperature", 1.0))
        top_p = or_default(fields.top_p, defaults.get("top_p", 1.0))
        top_k = or_default(fields.top_k, int(defaults.get("top_k", 0)))
        if top_p == 0:  # which keeps the likeliest token alone
            top_p = 1.0
            top_k = 1
        repetition_penalty = defaults.get("repetition_penalty", 1.0)
        return Sampling(
            max_tokens=min(max_tokens, context),
            seed=or_default(fields.fixed_seed, random.getrandbits(63)),
            temperature=temperature if temperature >= _GREEDY_BELOW else 0.0,
            top_k=top_k if 0 < top_k < self.card.vocab_size else 0,
            top_p=top_p,
            min_p=or_default(fields.min_p, defaults.get("min_p", 0.0)),
            presence_penalty=fields.presence_penalty or 0.0,
            frequency_penalty=fields.frequency_penalty or 0.0,
            repetition_penalty=or_default(fields.repetition_penalty, repetition_penalty),
            logit_bias=logit_bias,
            min_tokens=min(fields.min_tokens or 0, context),
            stop_token_ids=sorted(set(stop_token_ids)),
            logprobs=logprobs,
            prompt_logprobs=fields.prompt_logprobs,
            grammar=constraint.grammar,
            fallback=constraint.fallback,
        )

    def with_named_tokens(
        self, sampling: Sampling, ids: list[int] | None, param: str = "logprob_token_ids"
    ) -> Sampling:
        """vLLM's `logprob_token_ids`, which are scored in place of the likeliest tokens."""
        if not ids:
            return sampling
        if len(ids) > _MOST_NAMED_TOKENS:
            raise bad(param, f"{len(ids)} ids are more than the limit of {_MOST_NAMED_TOKENS}")
        self.check_in_vocabulary(param, ids)
        if sampling.logprobs is None:
            raise bad(param, "needs logprobs")
        if not sampling.max_tokens:
            raise bad(param, "scores only output tokens, so max_tokens must be above 0")
        distinct = list(dict.fromkeys(ids))
        return replace(sampling, logprobs=len(distinct), logprob_token_ids=distinct)

    def with_masks(self, sampling: Sampling, param: str) -> Sampling:
        if self.card.logprobs_mode != "processed_logprobs":
            raise bad(param, "sampling masks need workers with --logprobs-mode processed_logprobs")
        return replace(sampling, masks=True)

    def request(
        self,
        envelope: Envelope,
        fields: SamplingFields,
        *,
        prompts: list[list[int]],
        prompt_param: str,
        sampling: Sampling,
        constraint: Constraint,
        continues_prompt: bool = True,
        needs_text: bool = True,
        images: Sequence[tuple[PromptImage, ...]] = (),
    ) -> ValidRequest:
        limits = self.settings
        adapter = self.adapter
        if envelope.lora_path:
            adapter = model_names.with_lora_path(adapter, envelope.lora_path, self.model)
        if sampling.grammar and len(sampling.grammar[1]) > limits.max_grammar_size:
            problem = f"the grammar is longer than the limit of {limits.max_grammar_size}"
            raise bad(constraint.param, problem)
        n = fields.n or 1
        check_at_most("n", n * len(prompts), limits.max_choices)
        for prompt in prompts:
            self._check_prompt(prompt_param, prompt, sampling)
        score_limit = None if envelope.stream else self._score_limit(fields, prompts, sampling)
        # A worker hashes the salt again for every prompt, so a long one is shortened here.
        salt = envelope.cache_salt or ""
        salt = salt and hashlib.sha256(salt.encode()).hexdigest()
        request = ValidRequest(
            prompts=prompts,
            n=n,
            sampling=sampling,
            seeded=fields.fixed_seed is not None,
            text=_text_options(fields, constraint, continues_prompt) if needs_text else None,
            priority=envelope.priority or 0,
            cache_salt=salt,
            prefixes=prefixes_of(prompts[0], salt, images[0] if images else ()),
            prompt_param=prompt_param,
            grammar_param=constraint.param,
            score_limit=score_limit,
            mask_limit=None if envelope.stream else limits.max_mask_ids,
            fleet=self.fleet,
            model_name=envelope.model,
            adapter=adapter,
            weight_version=envelope.weight_version,
            is_trainers=envelope.is_trainers,
            images=images if any(images) else (),
        )
        if request.prompt_scores > limits.max_prompt_scores:
            raise bad(
                "logprobs" if fields.prompt_logprobs is None else "prompt_logprobs",
                f"tokens times n times alternatives come to {request.prompt_scores}, "
                f"over the limit of {limits.max_prompt_scores}",
            )
        return request

    def _score_limit(
        self, fields: SamplingFields, prompts: list[list[int]], sampling: Sampling
    ) -> ScoreLimit | None:
        if sampling.logprobs is None:
            return None
        limit = ScoreLimit(self.settings.max_output_scores, per_token=sampling.logprobs + 1)
        # Without max_tokens, an output may fill the context but seldom does. So such a request
        # fails only if its output does reach the limit.
        if fields.output_limit is not None:
            left = [self.card.max_model_len - len(prompt) for prompt in prompts]
            tokens = (fields.n or 1) * sum(min(sampling.max_tokens, each) for each in left)
            if tokens > limit.tokens:
                raise limit.error(tokens)
        return limit

    def _check_limits(self, fields: SamplingFields, max_tokens: int | None) -> None:
        limits = self.settings
        check_at_most("n", fields.n, limits.max_n)
        check_at_most("prompt_logprobs", fields.prompt_logprobs, limits.max_prompt_logprobs)
        if len(fields.stop or ()) > limits.max_stop_strings:
            raise bad("stop", f"there may be at most {limits.max_stop_strings} stop strings")
        if max_tokens is not None and (fields.min_tokens or 0) > max_tokens:
            raise bad("min_tokens", f"must not exceed max_tokens, which is {max_tokens}")

    def _logit_bias(self, given: dict[str, float]) -> list[tuple[int, float]]:
        for key in given:
            if not (key.isascii() and key.isdigit() and len(key) <= _LONGEST_TOKEN_ID):
                raise bad("logit_bias", "each key must be a token id")
        by_token = {int(key): value for key, value in given.items()}
        self.check_in_vocabulary("logit_bias", list(by_token))
        return list(by_token.items())

    def _check_prompt(self, param: str, prompt: list[int], sampling: Sampling) -> None:
        if not prompt:
            raise bad(param, "must not be empty")
        context = self.card.max_model_len
        for_output = 1 if sampling.max_tokens else 0
        if len(prompt) + for_output > context:
            raise _too_long(param, str(len(prompt) + for_output), context)
        self.check_in_vocabulary(param, prompt)


def _text_options(fields: SamplingFields, constraint: Constraint, continues: bool) -> TextOptions:
    parsing = constraint.parsing
    if constraint.exact:
        # The answer must be just what the grammar saw: not cut at a stop string, and with no first
        # space dropped, no token hidden and no end token added.
        return TextOptions(continues_prompt=True, skip_special_tokens=False, parsing=parsing)
    return TextOptions(
        continues_prompt=continues,
        stop=fields.stop or [],
        include_stop=bool(fields.include_stop_str_in_output),
        min_tokens=fields.min_tokens or 0,
        skip_special_tokens=or_default(fields.skip_special_tokens, True),
        parsing=parsing,
    )


def drops_tokens(params: SamplingFields, sampling: Sampling) -> bool:
    """Otherwise each mask would be the whole vocabulary, or of no use as the choice is greedy."""
    asks_top_k = (params.top_k or 0) > 0 or sampling.top_k  # even one beyond the vocabulary
    drops = asks_top_k or sampling.top_p < 1 or sampling.min_p or sampling.grammar
    return bool(drops and sampling.temperature)


def _too_long(param: str, length: str, limit: int) -> ApiError:
    """Clients know it by "prompt is too long", and Claude Code compacts by "N tokens > M"."""
    problem = f"the prompt is too long: {length} tokens > {limit}, the maximum context length"
    return bad(param, problem, "context_length_exceeded")


def check_at_most(param: str, value: int | None, limit: int) -> None:
    if value is not None and value > limit:
        raise bad(param, f"{value} is more than the limit of {limit}")


def or_default(value: T | None, default: T) -> T:
    return default if value is None else value


@contextmanager
def blaming(param: str) -> Iterator[None]:
    """Turns a TextError into a 400 about `param`, unless the error names a field itself."""
    try:
        yield
    except TextError as error:
        raise _refusal(param, error) from None


def _refusal(param: str, error: TextError) -> ApiError:
    if isinstance(error, TooLong):
        return _too_long(param, error.length, error.limit)
    refusal = bad(error.param or param, error.message)
    # After a colon come a template's own words, which may quote the conversation.
    refusal.cause = f"{refusal.param}: {error.message.partition(':')[0]}"
    return refusal
