"""vLLM's /inference/v1/generate: token ids in, token ids out."""

from functools import partial

from gateway.api.dialect import Dialect, ParsedBody
from gateway.api.dialects.choices_reply import ChoicesReply, Json, ReplyOptions, finish_reason
from gateway.api.dialects.lazy_json import lazy_if_long
from gateway.api.validation import constraints
from gateway.api.validation.bodies import Count, bad, validate
from gateway.api.validation.fields import Envelope, SamplingFields, TokenIds
from gateway.api.validation.unknown_fields import check_unknown_fields
from gateway.api.validation.validator import Validator, check_at_most, text_options
from gateway.text.events import Delta
from tidegate.protocol.sampling import Score

# Fields of OpenAI's routes, and what stands for them here.
_SPELLED_OTHERWISE = {
    "response_format": "structured_outputs",
    "max_completion_tokens": "max_tokens",
}


class GenerateSampling(SamplingFields):
    logprobs: Count | None = None


class GenerateRequest(Envelope):
    token_ids: TokenIds
    sampling_params: GenerateSampling | None = None


def parse(body: bytes, validator: Validator) -> ParsedBody:
    fields = validate(GenerateRequest, validator.load(body))
    params = fields.sampling_params or GenerateSampling()
    ignored = validator.check_envelope(fields) + check_unknown_fields(params, "sampling_params.")
    _refuse_misplaced_fields(fields, params)
    check_at_most("sampling_params.logprobs", params.logprobs, validator.settings.max_top_logprobs)
    constraint = constraints.of_format(None, params.structured_outputs)
    sampling = validator.sampling(
        params, constraint, max_tokens=params.max_tokens, logprobs=params.logprobs
    )
    request = validator.request(
        fields,
        params,
        prompts=[fields.token_ids],
        prompt_param="token_ids",
        sampling=sampling,
        constraint=constraint,
        text=text_options(params, continues_prompt=True) if params.stop else None,
    )
    options = ReplyOptions(
        stream=bool(fields.stream),
        include_usage=fields.include_usage,
        spans=True,
        prompt_logprobs=params.prompt_logprobs,
        token_ids=True,
    )
    make_reply = partial(GenerateReply, options)
    return ParsedBody(request, options.stream, make_reply, fields.request_id, ignored)


def _refuse_misplaced_fields(fields: GenerateRequest, params: GenerateSampling) -> None:
    """Ignored as unknown, these would quietly change the answer."""
    for name in GenerateSampling.model_fields:
        if fields.other_fields.get(name) is not None:
            raise bad(name, "belongs in sampling_params")
    for name, instead in _SPELLED_OTHERWISE.items():
        if params.other_fields.get(name) or fields.other_fields.get(name):
            raise bad(name, f"not supported on this route; use sampling_params.{instead}")


class GenerateReply(ChoicesReply):
    def envelope(self, version: str) -> Json:
        return {"request_id": self.context.id}

    def entry(self, delta: Delta) -> Json:
        logprobs = None
        if self.has_logprobs:
            content = map(_scored_token, delta.tokens, delta.scores())
            logprobs = {"content": lazy_if_long(content, len(delta.tokens))}
        return {
            "index": delta.index,
            "token_ids": delta.tokens,
            "logprobs": logprobs,
            "finish_reason": finish_reason(delta),
            "stop_reason": None,
        }

    def about_prompt(self, delta: Delta) -> Json:
        if self.options.prompt_logprobs is None:
            return {}
        return {"prompt_logprobs": self.prompt_logprobs(delta)}


def _scored_token(token: int, score: Score) -> Json:
    logprob, rank, alternatives = score
    top = [
        {"token_id": id, "logprob": value, "rank": place}
        for place, (id, value) in enumerate(alternatives, 1)
    ]
    return {"token_id": token, "logprob": logprob, "rank": rank, "top_logprobs": top}


DIALECT = Dialect("/inference/v1/generate", id_prefix="gen-", body=GenerateRequest, parse=parse)
