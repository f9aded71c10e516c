"""vLLM's /v1/chat/completions/render: a chat request, as a body for /inference/v1/generate."""

import base64
from typing import Any

import orjson

from gateway.api.dialects import chat
from gateway.api.validation.bodies import bad
from gateway.api.validation.catalog import Catalog
from gateway.valid_request import ValidRequest
from tidegate.protocol.experts import first_position
from tidegate.protocol.images import PromptImage
from tidegate.protocol.sampling import GrammarSource

_SAME_IN_BOTH = (
    "max_tokens",
    "min_tokens",
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "presence_penalty",
    "frequency_penalty",
    "repetition_penalty",
    "stop_token_ids",
    "logprobs",
    "prompt_logprobs",
)


def render(body: bytes, catalog: Catalog) -> bytes:
    parsed = chat.parse(body, catalog)
    request = parsed.request
    [images] = request.images or [()]
    limit = catalog.settings.max_body_size
    if sum(len(image.file) for image in images) > limit:  # as one URL, given many times, could be
        raise bad("messages", f"its images come to over {limit} bytes (--max-body-size)")
    chosen = catalog.side_choice and catalog.side_choice.chosen
    reply = {
        "model": request.adapter or (chosen.side if chosen else request.model_name),
        "request_id": parsed.reply_id,
        "token_ids": request.prompts[0],
        "features": _features(images) if images else None,
        "sampling_params": _sampling_params(request),
        "stream": parsed.stream,
        "priority": request.priority,
        "cache_salt": request.cache_salt or None,
        "weight_version": request.weight_version,
    }
    return orjson.dumps(reply)


def _features(images: tuple[PromptImage, ...]) -> dict[str, Any]:
    places = [{"offset": image.start, "length": image.end - image.start} for image in images]
    return {
        "mm_hashes": {"image": [image.digest for image in images]},
        "mm_placeholders": {"image": places},
        "kwargs_data": {"image": [base64.b64encode(image.file).decode() for image in images]},
    }


def _sampling_params(request: ValidRequest) -> dict[str, Any]:
    sampling = request.sampling
    assert request.text
    return {name: getattr(sampling, name) for name in _SAME_IN_BOTH} | {
        "n": request.n,
        "seed": sampling.seed if request.seeded else None,
        "ignore_eos": True,  # `stop_token_ids` has the model's own, where they count
        "stop": request.text.stop,
        "logit_bias": {str(token): bias for token, bias in sampling.logit_bias},
        "logprob_token_ids": sampling.logprob_token_ids,
        "routed_experts_prompt_start": _start_of_experts(request),
        "structured_outputs": _structured_outputs(sampling.grammar, request.grammar_param),
    }


def _start_of_experts(request: ValidRequest) -> int | None:
    start = request.sampling.routed_experts_start
    return start and first_position(start, len(request.prompts[0]))


def _structured_outputs(grammar: GrammarSource | None, param: str | None) -> dict[str, Any] | None:
    match grammar:
        case None:
            return None
        case ("json" | "regex") as kind, source:
            return {kind: source}
        case "choice", source:
            return {"choice": orjson.loads(source)}
    problem = "the generate route can't be given this turn's grammar; use /v1/chat/completions"
    raise bad(param, problem, "unsupported_parameter")
