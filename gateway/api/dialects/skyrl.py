"""SkyRL's /skyrl/v1/generate: vLLM's route, with masks and routed experts packed as arrays."""

import base64
from functools import partial
from itertools import chain

import numpy as np
import numpy.typing as npt

from gateway.api.dialect import Dialect, Json, ParsedBody, ReplyContext, ReplyOptions
from gateway.api.dialects import generate
from gateway.api.dialects.choices_reply import finish_reason
from gateway.api.validation.bodies import bad, validate
from gateway.api.validation.catalog import Catalog
from gateway.api.validation.experts import as_vllm_asks
from gateway.text.events import Delta
from gateway.text.lazy_json import lazy_if_long
from tidegate.protocol.masks import Mask
from tidegate.protocol.sampling import Score


class SkyrlRequest(generate.GenerateRequest):
    """SkyRL calls a sampling mask a sample's support."""

    return_sample_support: bool | None = None
    return_sample_support_logprobs: bool | None = None


def parse(body: bytes, catalog: Catalog) -> ParsedBody:
    fields = validate(SkyrlRequest, catalog.load(body))
    if fields.stream:
        raise bad("stream", "not supported on this route")
    if fields.return_sample_support_logprobs and not fields.return_sample_support:
        raise bad("return_sample_support_logprobs", "needs return_sample_support")
    params = fields.sampling_params or generate.GenerateSampling()
    if params.logprob_token_ids:
        raise bad("sampling_params.logprob_token_ids", "not supported; use /inference/v1/generate")
    top_k = 0
    if fields.return_sample_support:
        top_k = params.top_k or 0
        if top_k < 2:
            raise bad("return_sample_support", "needs a top_k above 1")
        if top_k > catalog.settings.max_top_logprobs:
            problem = f"return_sample_support needs a --max-top-logprobs of at least {top_k}"
            raise bad("sampling_params.top_k", problem)
        params.logprobs = top_k  # they tell which tokens of a mask are the likeliest
    request, ignored, validator = generate.valid_request(fields, params, catalog)
    if top_k:
        if not request.sampling.temperature:  # also if the one given is too small to sample at
            raise bad("return_sample_support", "needs a temperature that is not greedy")
        sampling = validator.with_masks(request.sampling, "return_sample_support")
        request = request._replace(sampling=sampling)
    request = as_vllm_asks(request, params, validator, "skyrl", "sampling_params.")
    options = generate.reply_options(fields, params)
    make_reply = partial(SkyrlReply, options, bool(fields.return_sample_support_logprobs))
    return ParsedBody(request, False, make_reply, None, ignored)


class SkyrlReply(generate.GenerateReply):
    def __init__(self, options: ReplyOptions, scores_masks: bool, context: ReplyContext) -> None:
        super().__init__(options, context)
        self._scores_masks = scores_masks

    def entry(self, delta: Delta) -> Json:
        entry: Json = {
            "token_ids": delta.tokens,
            "finish_reason": finish_reason(delta),
            "logprobs": None,
        }
        if self.has_logprobs:
            content = ({"logprob": logprob} for logprob, _, _ in delta.scores())
            entry["logprobs"] = {"content": lazy_if_long(content, len(delta.tokens))}
        if self.request.sampling.masks:
            entry |= self._support(delta)
        return entry

    def _support(self, delta: Delta) -> Json:
        rows = list(map(_likeliest_in_mask, delta.tokens, delta.scores(), delta.masks))
        lengths_then_ids = np.array([*map(len, rows), *chain.from_iterable(rows)], np.int32)
        sizes = {"num_rows": len(rows), "top_k": self.request.sampling.logprobs}
        fields = {"rollout_sample_support": _packed(lengths_then_ids) | sizes}
        if self._scores_masks:
            logprobs = np.array([value for row in rows for value in row.values()], np.float32)
            fields["rollout_sample_support_logprobs"] = _packed(logprobs)
        return fields


def _likeliest_in_mask(token: int, score: Score, mask: Mask) -> dict[int, float]:
    """Logprobs by id. SkyRL has no room for the tokens that tie with the last of the top k."""
    logprob, _, alternatives = score
    likeliest = dict(alternatives)
    if token not in likeliest:
        likeliest.popitem()
        likeliest[token] = logprob
    return {id: likeliest[id] for id in mask.tolist() if id in likeliest}


def _packed(values: npt.NDArray[np.generic]) -> Json:
    """SkyRL finds the array by looking for `data` as the first key."""
    data = base64.b64encode(values.tobytes()).decode()
    return {"data": data, "shape": values.shape, "dtype": values.dtype.name}


DIALECT = Dialect("/skyrl/v1/generate", id_prefix="gen-", body=SkyrlRequest, parse=parse)
