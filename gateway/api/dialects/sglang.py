"""SGLang's /generate: its body, and what that asks for. sglang_reply.py has the reply."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Annotated, Literal, NamedTuple

from pydantic import ConfigDict, Field, PlainValidator

from gateway.api.dialect import Dialect, ParsedBody
from gateway.api.dialects.sglang_reply import SglangReply, Shown
from gateway.api.validation import constraints
from gateway.api.validation.bodies import AllowsFloat, Body, Count, bad, validate
from gateway.api.validation.catalog import Catalog
from gateway.api.validation.experts import SglangExpertFields, as_sglang_asks
from gateway.api.validation.fields import (
    Envelope,
    SamplingFields,
    Seed,
    StructuredOutputs,
    as_token_ids,
)
from gateway.api.validation.prompt_images import Named, check_has_no_image, with_images
from gateway.api.validation.unknown_fields import (
    ANYWHERE,
    ON_GENERATE_ROUTES,
    Unsupported,
    UnsupportedFields,
    check_unknown_fields,
    refuse_misplaced_fields,
)
from gateway.api.validation.validator import Validator, check_at_most, drops_tokens
from tidegate.protocol.sampling import Sampling

_UNSUPPORTED: UnsupportedFields = {
    **ANYWHERE,
    **ON_GENERATE_ROUTES,
    "require_reasoning": Unsupported("this route parses no thinking; use /v1/chat/completions"),
    # vLLM's names
    "include_stop_str_in_output": Unsupported("use sampling_params.no_stop_trim"),
    "logprobs": Unsupported("use return_logprob and top_logprobs_num", ()),
    "max_tokens": Unsupported("use sampling_params.max_new_tokens", ()),
    "min_tokens": Unsupported("use sampling_params.min_new_tokens"),
    "seed": Unsupported("use sampling_params.sampling_seed", ()),
}


class TokenPrompts(NamedTuple):
    prompts: list[list[int]]
    is_batch: bool


def _as_prompts(value: object) -> TokenPrompts:
    if isinstance(value, list) and value and isinstance(value[0], list):
        return TokenPrompts([as_token_ids(item) for item in value], is_batch=True)
    return TokenPrompts([as_token_ids(value)], is_batch=False)


_ONE_OR_MORE = PlainValidator(_as_prompts, json_schema_input_type=list[int] | list[list[int]])


ImageData = str | list[str | list[str] | None]


def _as_image_data(value: object) -> ImageData:
    if isinstance(value, str):
        return value
    if isinstance(value, list):
        inner = [image for item in value if isinstance(item, list) for image in item]
        if set(map(type, value)) <= {str, list, type(None)} and set(map(type, inner)) <= {str}:
            return value
    raise ValueError("expected an image as a URL or base64, a list of them, or a list of lists")


_IMAGES = PlainValidator(_as_image_data, json_schema_input_type=ImageData)


class CustomParams(Body):
    model_config = ConfigDict(extra="forbid")  # the others are for a logit processor
    return_top_p_token_ids: bool | None = None  # slime's way to ask for masks


class SglangSampling(SamplingFields):
    max_tokens: Count | None = Field(128, alias="max_new_tokens")
    min_tokens: Count | None = Field(None, alias="min_new_tokens")
    seed: Seed | None = Field(None, alias="sampling_seed")
    include_stop_str_in_output: bool | None = Field(None, alias="no_stop_trim")
    json_schema: str | None = None
    regex: str | None = None
    custom_params: CustomParams | None = None


class SglangRequest(Envelope, SglangExpertFields):
    request_id: Annotated[str, Field(max_length=512)] | None = Field(None, alias="rid")
    text: str | list[str] | None = None
    input_ids: Annotated[TokenPrompts, _ONE_OR_MORE] | None = None
    image_data: Annotated[ImageData, _IMAGES] | None = None
    sampling_params: SglangSampling | None = None
    return_logprob: bool | None = None
    logprob_start_len: Annotated[int, Field(ge=-1), AllowsFloat] | None = None
    top_logprobs_num: Count | None = None
    return_text_in_logprobs: bool | None = None
    return_sampling_mask: bool | None = None
    sampling_logprobs_mode: Literal["selected", "support"] | None = None
    extra_key: str | None = None  # like cache_salt

    @property
    def is_batch(self) -> bool:
        return self.input_ids.is_batch if self.input_ids else isinstance(self.text, list)


def parse(body: bytes, catalog: Catalog) -> ParsedBody:
    fields = validate(SglangRequest, catalog.load(body))
    params = fields.sampling_params or SglangSampling.model_validate({})
    refuse_misplaced_fields(fields, SglangSampling)
    validator = catalog.validator_for(fields.model, body=fields)
    ignored = check_unknown_fields(fields, _UNSUPPORTED)
    if params.prompt_logprobs is not None:
        raise bad("sampling_params.prompt_logprobs", "use return_logprob and logprob_start_len")
    if params.structured_outputs and (params.json_schema or params.regex):
        raise bad("sampling_params.structured_outputs", "give only one grammar")
    if fields.extra_key:
        fields.cache_salt = repr((fields.cache_salt, fields.extra_key))

    alternatives = fields.top_logprobs_num or 0
    check_at_most("top_logprobs_num", alternatives, validator.settings.max_top_logprobs)
    scores_prompt = fields.return_logprob and fields.logprob_start_len not in (None, -1)
    params.prompt_logprobs = alternatives if scores_prompt else None
    grammar = {"json": params.json_schema, "regex": params.regex}
    outputs = params.structured_outputs or StructuredOutputs.model_validate(grammar)
    constraint = constraints.of_format(None, outputs)
    logprobs = alternatives if fields.return_logprob else None
    sampling = validator.sampling(params, constraint, logprobs=logprobs, neutral=True)
    shown = _what_to_show(fields, params, sampling)
    if (shown.masks or shown.flat_masks) and sampling.temperature:
        sampling = validator.with_masks(sampling, "return_sampling_mask")
        if shown.masks:
            sampling = _with_masks_logprobs(sampling, shown, validator)
    param = "input_ids" if fields.text is None else "text"
    given = _prompts(fields, validator)
    if fields.image_data:
        validator.images.check_taken("image_data")
    prompts, images = with_images(param, given, _images_by_prompt(fields, len(given)), validator)
    for prompt, own_images in zip(prompts, images, strict=True):
        if not own_images:
            check_has_no_image(param, prompt, validator, "send it in image_data")
    request = validator.request(
        fields,
        params,
        prompts=prompts,
        prompt_param=param,
        sampling=sampling,
        constraint=constraint,
        images=images,
    )
    request = as_sglang_asks(request, fields, validator)
    make_reply = partial(SglangReply, shown)
    return ParsedBody(request, bool(fields.stream), make_reply, fields.request_id, ignored)


def _what_to_show(fields: SglangRequest, params: SglangSampling, sampling: Sampling) -> Shown:
    if fields.return_sampling_mask and sampling.temperature and not drops_tokens(params, sampling):
        raise bad("return_sampling_mask", "needs top_k, top_p, min_p or a grammar")
    if fields.sampling_logprobs_mode and not fields.return_sampling_mask:
        raise bad("sampling_logprobs_mode", "needs return_sampling_mask")
    # slime asks for these in all its requests, even in greedy ones.
    asks_flat_masks = params.custom_params and params.custom_params.return_top_p_token_ids
    shown = Shown(
        as_list=fields.is_batch or (params.n or 1) > 1,
        alternatives=sampling.logprobs,
        prompt_scores_from=fields.logprob_start_len or 0,
        token_texts=bool(fields.return_text_in_logprobs),
        masks=bool(fields.return_sampling_mask),
        scores_whole_masks=fields.sampling_logprobs_mode == "support",
        flat_masks=bool(asks_flat_masks and drops_tokens(params, sampling)),
    )
    # Each event of a stream repeats all the output so far, which is too much work for these.
    if fields.stream and (fields.return_logprob or shown.masks or shown.flat_masks):
        raise bad("stream", "can't be combined with logprobs or sampling masks on this route")
    return shown


def _with_masks_logprobs(sampling: Sampling, shown: Shown, validator: Validator) -> Sampling:
    alternatives = sampling.logprobs or 0
    if shown.scores_whole_masks:
        limit = validator.settings.max_top_logprobs
        if not 0 < sampling.top_k <= limit:
            problem = f'"support" needs a top_k from 1 to --max-top-logprobs, which is {limit}'
            raise bad("sampling_logprobs_mode", problem)
        alternatives = max(alternatives, sampling.top_k)
    return replace(sampling, logprobs=alternatives)


def _prompts(fields: SglangRequest, validator: Validator) -> Sequence[str | list[int]]:
    if (fields.text is None) == (fields.input_ids is None):
        raise bad("input_ids", "give either text or input_ids")
    if fields.input_ids:
        return fields.input_ids.prompts
    texts = [fields.text] if isinstance(fields.text, str) else fields.text
    if not texts:
        raise bad("text", "must not be empty")
    check_at_most("text", len(texts), validator.settings.max_choices)
    return texts


def _images_by_prompt(fields: SglangRequest, prompts: int) -> list[Named]:
    """In a batch, a list has an item for each prompt, and a string is every prompt's image."""
    given = fields.image_data or None
    if not isinstance(given, list):
        return [_named("image_data", given)] * prompts
    if not fields.is_batch:
        images = [image for image in given if isinstance(image, str)]
        if len(images) < len(given):
            raise bad("image_data", "a single prompt takes an image or a list of images")
        return [_named("image_data", images)]
    if len(given) != prompts:
        raise bad("image_data", f"a batch of {prompts} prompts needs as many items")
    return [_named(f"image_data[{index}]", item) for index, item in enumerate(given)]


def _named(param: str, images: str | list[str] | None) -> Named:
    if isinstance(images, str):
        return {param: images}
    return {f"{param}[{index}]": image for index, image in enumerate(images or ())}


DIALECT = Dialect("/generate", id_prefix="", body=SglangRequest, parse=parse)
