"""OpenAI's /v1/embeddings."""

from dataclasses import dataclass
from functools import partial
from typing import Literal

import orjson

from gateway.api.dialect import Dialect, Json, ParsedBody, ReplyContext
from gateway.api.dialects.vectors_reply import VectorsReply, normalized, vector_of
from gateway.api.validation.bodies import Positive, bad, unsupported, validate
from gateway.api.validation.catalog import Catalog
from gateway.api.validation.input_fields import (
    UNSUPPORTED,
    SingleInputFields,
    with_messages_in_place,
)
from gateway.api.validation.inputs import Inputs, Kind
from gateway.api.validation.tasks import pooling_for
from gateway.api.validation.unknown_fields import check_unknown_fields
from gateway.text.choice import Choice
from gateway.text.lazy_json import LazyList
from tidegate.protocol.pooling import Pooling, encode_vector

# Each API has its own words: Voyage's and NVIDIA's, then Cohere's.
_KINDS: dict[str | None, Kind] = {
    "query": "query",
    "document": "document",
    "passage": "document",
    "search_query": "query",
    "search_document": "document",
}


class EmbeddingRequest(SingleInputFields):
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: Positive | None = None
    input_type: (
        Literal["query", "document", "passage", "search_query", "search_document"] | None
    ) = None


@dataclass(frozen=True, slots=True)
class _Form:
    dimensions: int
    normalizes: bool  # in the gateway, after the cut
    is_base64: bool


def parse(body: bytes, catalog: Catalog) -> ParsedBody:
    as_sent = with_messages_in_place(catalog.load(body))
    fields = validate(EmbeddingRequest, as_sent)
    validator = catalog.validator_for(fields.model, body=fields, any_task=True)
    pooling = pooling_for(validator.card, "embed", "give embeddings")
    ignored = check_unknown_fields(fields, UNSUPPORTED)
    make_reply = partial(EmbeddingReply, _form(fields, pooling))
    if fields.input_type in pooling.prompts and fields.input_type not in ("query", "document"):
        fields = fields.model_copy(update={"prompt_name": fields.prompt_name or fields.input_type})
    inputs = Inputs(fields, validator)
    param = inputs.add_input(fields, as_sent, _KINDS.get(fields.input_type))
    return ParsedBody(inputs.request(param), False, make_reply, fields.request_id, ignored)


def _form(fields: EmbeddingRequest, pooling: Pooling) -> _Form:
    if fields.use_activation is False and pooling.normalizes:
        raise unsupported("use_activation", "this model's own last module normalises its vectors")
    usual = pooling.default_dimensions or pooling.dimensions
    dimensions = fields.dimensions or usual
    if dimensions not in (usual, pooling.dimensions):
        _check_dimensions(dimensions, pooling)
    # OpenAI and vLLM normalise what they have cut. sentence-transformers' `truncate_dim` doesn't.
    is_cut_as_asked = bool(fields.dimensions) and dimensions < pooling.dimensions
    normalizes = bool(fields.use_activation) or (pooling.normalizes and is_cut_as_asked)
    return _Form(dimensions, normalizes, fields.encoding_format == "base64")


def _check_dimensions(dimensions: int, pooling: Pooling) -> None:
    if not pooling.is_matryoshka:
        raise bad(
            "dimensions",
            f"this model gives {pooling.dimensions}, and its config doesn't say that it was "
            "trained to give fewer (is_matryoshka); leave the field out",
        )
    listed = pooling.matryoshka_dimensions
    if dimensions > pooling.dimensions or (listed and dimensions not in listed):
        allowed = ", ".join(map(str, listed)) or f"at most {pooling.dimensions}"
        raise bad("dimensions", f"this model gives {allowed}, not {dimensions}")


class EmbeddingReply(VectorsReply):
    def __init__(self, form: _Form, context: ReplyContext) -> None:
        super().__init__(context)
        self._form = form
        self.extra_values = form.dimensions * len(self.request.prompts)

    def as_json(self, choices: list[Choice]) -> Json:
        return self.envelope(choices) | {"data": LazyList(map(self._entry, choices))}

    def _entry(self, choice: Choice) -> Json:
        vector = vector_of(choice)[: self._form.dimensions]
        if self._form.normalizes:
            vector = normalized(vector)
        embedding: str | orjson.Fragment
        if self._form.is_base64:
            embedding = encode_vector(vector)
        else:
            embedding = orjson.Fragment(orjson.dumps(vector, option=orjson.OPT_SERIALIZE_NUMPY))
        return {"index": choice.index, "object": "embedding", "embedding": embedding}


DIALECT = Dialect("/v1/embeddings", id_prefix="embd-", body=EmbeddingRequest, parse=parse)
