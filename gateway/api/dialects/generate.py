"""vLLM's /inference/v1/generate: token ids in, token ids out."""

from functools import partial
from typing import Literal, cast

from gateway.api.dialect import Dialect, Json, ParsedBody, ReplyOptions
from gateway.api.dialects.choices_reply import ChoicesReply, finish_reason
from gateway.api.validation import constraints
from gateway.api.validation.bodies import Count, bad, validate
from gateway.api.validation.catalog import Catalog
from gateway.api.validation.experts import VllmExpertFields, as_vllm_asks
from gateway.api.validation.fields import Envelope, SamplingFields, TokenIds
from gateway.api.validation.prompt_images import Features, check_has_no_image, with_features
from gateway.api.validation.unknown_fields import (
    ANYWHERE,
    ON_GENERATE_ROUTES,
    check_unknown_fields,
    refuse_misplaced_fields,
)
from gateway.api.validation.validator import Validator, check_at_most, drops_tokens
from gateway.text.events import Delta
from gateway.text.lazy_json import LazyList, lazy_if_long
from gateway.valid_request import ExpertForm, ValidRequest
from tidegate.protocol.images import PromptImage
from tidegate.protocol.sampling import Score

_UNSUPPORTED = {**ANYWHERE, **ON_GENERATE_ROUTES}


class GenerateSampling(SamplingFields, VllmExpertFields):
    logprobs: Count | None = None
    logprob_token_ids: TokenIds | None = None


class GenerateRequest(Envelope):
    token_ids: TokenIds
    features: Features | None = None
    sampling_params: GenerateSampling | None = None
    return_token_ids: bool | None = None  # those of the prompt
    output_mode: Literal["tokens"] | None = None


def parse(body: bytes, catalog: Catalog) -> ParsedBody:
    fields = validate(GenerateRequest, catalog.load(body))
    params = fields.sampling_params or GenerateSampling()
    request, ignored, validator = valid_request(fields, params, catalog)
    if validator.settings.return_sampling_mask and drops_tokens(params, request.sampling):
        sampling = validator.with_masks(request.sampling, "sampling_params")
        request = request._replace(sampling=sampling)
    form = validator.settings.routed_experts_form
    request = as_vllm_asks(request, params, validator, cast(ExpertForm, form), "sampling_params.")
    make_reply = partial(GenerateReply, reply_options(fields, params))
    return ParsedBody(request, bool(fields.stream), make_reply, fields.request_id, ignored)


def reply_options(fields: GenerateRequest, params: GenerateSampling) -> ReplyOptions:
    return ReplyOptions(
        stream=bool(fields.stream),
        include_usage=fields.include_usage,
        continuous_usage=fields.continuous_usage,
        spans=True,
        prompt_logprobs=params.prompt_logprobs,
        token_ids=bool(fields.return_token_ids),
    )


def valid_request(
    fields: GenerateRequest, params: GenerateSampling, catalog: Catalog
) -> tuple[ValidRequest, list[str], Validator]:
    """Also returns the names of the fields that are ignored, and its model's validator."""
    refuse_misplaced_fields(fields, GenerateSampling)
    validator = catalog.validator_for(fields.model, body=fields)
    ignored = check_unknown_fields(fields, _UNSUPPORTED)
    constraint = constraints.of_format(None, params.structured_outputs)
    logprobs = _alternatives(params, validator)
    # A trainer takes its samples for the model's own, unless it has asked otherwise.
    sampling = validator.sampling(params, constraint, logprobs=logprobs, neutral=True)
    sampling = validator.with_named_tokens(
        sampling, params.logprob_token_ids, "sampling_params.logprob_token_ids"
    )
    prompt = fields.token_ids
    images: tuple[PromptImage, ...] = ()
    if fields.features:
        prompt, images = with_features(prompt, fields.features, validator)
    if not images:
        remedy = "send the features that /v1/chat/completions/render gives"
        check_has_no_image("token_ids", prompt, validator, remedy)
    request = validator.request(
        fields,
        params,
        prompts=[prompt],
        prompt_param="token_ids",
        sampling=sampling,
        constraint=constraint,
        needs_text=bool(params.stop),
        images=[images],
    )
    return request, ignored, validator


def _alternatives(params: GenerateSampling, validator: Validator) -> int | None:
    param = "sampling_params.logprobs"
    if not params.logprob_token_ids:
        check_at_most(param, params.logprobs, validator.settings.max_top_logprobs)
        return params.logprobs
    if params.logprobs not in (None, len(params.logprob_token_ids)):
        raise bad(param, "must be the number of logprob_token_ids, or be left out")
    return len(params.logprob_token_ids)


class GenerateReply(ChoicesReply):
    shows_text = False

    def envelope(self, version: str) -> Json:
        model = {"model": self.context.model_name} if self.context.is_split else {}
        return {"request_id": self.context.id, **model}

    def entry(self, delta: Delta) -> Json:
        logprobs = None
        if self.has_logprobs:
            content = map(self._scored_token, delta.tokens, delta.scores())
            logprobs = {"content": lazy_if_long(content, len(delta.tokens))}
        entry = {
            "index": delta.index,
            "token_ids": delta.tokens,
            "logprobs": logprobs,
            "finish_reason": finish_reason(delta),
            "stop_reason": None,
            "sampling_mask": None,
        }
        if self.request.sampling.masks:
            masks = (mask.tolist() for mask in delta.masks)
            entry["sampling_mask"] = LazyList(masks, items_per_piece=1)
        return entry

    def _scored_token(self, token: int, score: Score) -> Json:
        """Its alternatives begin with the token itself, whatever its rank."""
        logprob, rank, alternatives = score
        are_ranked = not self.request.sampling.logprob_token_ids
        top = [_ranked_token(token, logprob, rank)]
        for place, (other, value) in enumerate(alternatives, 1):
            if other != token:
                top.append(_ranked_token(other, value, place if are_ranked else None))
        return top[0] | {"top_logprobs": top}


def _ranked_token(token: int, logprob: float, rank: int | None) -> Json:
    """vLLM has `token_id` since 0.32, and had `token` before. Trainers read either."""
    return {"token_id": token, "token": f"token_id:{token}", "logprob": logprob, "rank": rank}


DIALECT = Dialect("/inference/v1/generate", id_prefix="gen-", body=GenerateRequest, parse=parse)
