"""How well documents match a query: vLLM's /v1/score, and /v1/rerank as Cohere and Jina have it.

A reranker reads each pair and gives its score. With an embedding model, the score is the cosine of
the two texts' vectors.
"""

from dataclasses import dataclass
from functools import partial

from gateway.api.dialect import Dialect, Json, ParsedBody, ReplyContext
from gateway.api.dialects.vectors_reply import VectorsReply, activated, normalized, vector_of
from gateway.api.validation.bodies import Count, bad, unsupported, validate
from gateway.api.validation.catalog import Catalog
from gateway.api.validation.input_fields import UNSUPPORTED, InputFields, Text, Texts
from gateway.api.validation.inputs import Inputs
from gateway.api.validation.tasks import wrong_task
from gateway.api.validation.unknown_fields import check_unknown_fields
from gateway.api.validation.validator import Validator, blaming
from gateway.text.choice import Choice
from gateway.text.lazy_json import LazyList
from gateway.valid_request import ValidRequest
from tidegate.protocol.pooling import Pooling

_SIDES = (
    ("queries", "documents"),
    ("queries", "items"),
    ("text_1", "text_2"),
    ("data_1", "data_2"),
)
_CHARS_PER_VALUE = 32  # which take about as long to render


class PairFields(InputFields):
    max_tokens_per_query: Count | None = None
    max_tokens_per_doc: Count | None = None
    instruction: str | None = None


class ScoreRequest(PairFields):
    queries: Texts | None = None
    documents: Texts | None = None
    items: Texts | None = None
    text_1: Texts | None = None
    text_2: Texts | None = None
    data_1: Texts | None = None
    data_2: Texts | None = None


class RerankRequest(PairFields):
    query: Text
    documents: Texts
    top_n: Count | None = None
    return_documents: bool | None = None


@dataclass(frozen=True, slots=True)
class _Scoring:
    pooling: Pooling
    use_activation: bool | None
    queries: int

    def scores(self, choices: list[Choice]) -> list[float]:
        vectors = list(map(vector_of, choices))
        if self.pooling.task == "classify":
            return [activated(each, self.pooling, self.use_activation)[0] for each in vectors]
        units = [normalized(each[: self.pooling.default_dimensions]) for each in vectors]
        documents = units[self.queries :]
        return [float(units[index % self.queries] @ each) for index, each in enumerate(documents)]


def parse_score(body: bytes, catalog: Catalog) -> ParsedBody:
    fields = validate(ScoreRequest, catalog.load(body))
    validator = catalog.validator_for(fields.model, body=fields, any_task=True)
    ignored = check_unknown_fields(fields, UNSUPPORTED)
    given = {name for side in _SIDES for name in side if getattr(fields, name) is not None}
    names = next((side for side in _SIDES if set(side) == given), None)
    if not names:
        forms = ", or ".join(" and ".join(side) for side in _SIDES)
        raise bad("queries", f"give {forms}")
    queries, documents = (getattr(fields, name) for name in names)
    request, scoring = _pairs(fields, names, queries, documents, validator)
    return ParsedBody(request, False, partial(ScoreReply, scoring), fields.request_id, ignored)


def parse_rerank(body: bytes, catalog: Catalog) -> ParsedBody:
    fields = validate(RerankRequest, catalog.load(body))
    validator = catalog.validator_for(fields.model, body=fields, any_task=True)
    ignored = check_unknown_fields(fields, UNSUPPORTED)
    names = ("query", "documents")
    request, scoring = _pairs(fields, names, [fields.query], fields.documents, validator)
    shown = None if fields.return_documents is False else fields.documents
    make_reply = partial(RerankReply, scoring, fields.top_n or None, shown)
    return ParsedBody(request, False, make_reply, fields.request_id, ignored)


def _pairs(
    fields: PairFields,
    names: tuple[str, str],
    queries: list[str],
    documents: list[str],
    validator: Validator,
) -> tuple[ValidRequest, _Scoring]:
    pooling = validator.card.pooling
    if not pooling or (pooling.task == "classify" and pooling.dimensions > 1):
        raise wrong_task(validator.card, "score a pair")
    of_queries, of_documents = names
    inputs = Inputs(_with_instruction(fields, pooling), validator)
    inputs.check_count(of_documents, documents)
    if len(queries) not in (1, len(documents)):
        problem = f"give one, or one for each of the {len(documents)} in {of_documents}"
        raise bad(of_queries, f"{problem}, not {len(queries)}")
    queries = _shortened(of_queries, queries, fields.max_tokens_per_query, validator)
    documents = _shortened(of_documents, documents, fields.max_tokens_per_doc, validator)
    if pooling.task == "classify":
        inputs.add_pairs(of_documents, queries, documents)
    else:
        inputs.add_texts(of_queries, queries, "query")
        inputs.add_texts(of_documents, documents, "document")
    return inputs.request(of_documents), _Scoring(pooling, fields.use_activation, len(queries))


def _with_instruction(fields: PairFields, pooling: Pooling) -> PairFields:
    if not fields.instruction:
        return fields
    if not pooling.uses_chat_template:
        raise unsupported("instruction", "this model has no template for it; put it in the query")
    variables = {"instruction": fields.instruction, **(fields.chat_template_kwargs or {})}
    return fields.model_copy(update={"chat_template_kwargs": variables})


def _shortened(param: str, texts: list[str], most: int | None, validator: Validator) -> list[str]:
    if not most:
        return texts
    with blaming(param):
        return [validator.codec.inputs.shortened(text, most, "right") for text in texts]


class ScoreReply(VectorsReply):
    def __init__(self, scoring: _Scoring, context: ReplyContext) -> None:
        super().__init__(context)
        self._scoring = scoring

    def as_json(self, choices: list[Choice]) -> Json:
        scores = enumerate(self._scoring.scores(choices))
        data = [{"index": index, "object": "score", "score": score} for index, score in scores]
        return self.envelope(choices) | {"data": data}


class RerankReply(VectorsReply):
    def __init__(
        self,
        scoring: _Scoring,
        top_n: int | None,
        documents: list[str] | None,
        context: ReplyContext,
    ) -> None:
        """Without `documents`, the results don't repeat them."""
        super().__init__(context)
        self._scoring = scoring
        self._top_n = top_n
        self._documents = documents
        self.extra_values = sum(map(len, documents or ())) // _CHARS_PER_VALUE

    def as_json(self, choices: list[Choice]) -> Json:
        scores = self._scoring.scores(choices)
        best = sorted(range(len(scores)), key=scores.__getitem__, reverse=True)[: self._top_n]
        results = (self._result(index, scores[index]) for index in best)
        return self.envelope(choices) | {"results": LazyList(results)}

    def _result(self, index: int, score: float) -> Json:
        result: Json = {"index": index, "relevance_score": score}
        if self._documents:
            result["document"] = {"text": self._documents[index]}
        return result


DIALECTS = (
    *(Dialect(path, "score-", ScoreRequest, parse_score) for path in ("/v1/score", "/score")),
    *(
        Dialect(path, "rerank-", RerankRequest, parse_rerank)
        for path in ("/v1/rerank", "/v2/rerank", "/rerank")
    ),
)
