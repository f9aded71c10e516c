"""vLLM's /classify, for classifiers and reward models."""

from functools import partial

from gateway.api.dialect import Dialect, Json, ParsedBody, ReplyContext
from gateway.api.dialects.vectors_reply import VectorsReply, activated, vector_of
from gateway.api.validation.bodies import validate
from gateway.api.validation.catalog import Catalog
from gateway.api.validation.input_fields import (
    UNSUPPORTED,
    SingleInputFields,
    with_messages_in_place,
)
from gateway.api.validation.inputs import Inputs
from gateway.api.validation.tasks import pooling_for
from gateway.api.validation.unknown_fields import check_unknown_fields
from gateway.text.choice import Choice
from gateway.text.lazy_json import LazyList
from tidegate.protocol.pooling import Pooling


class ClassifyRequest(SingleInputFields):
    pass


def parse(body: bytes, catalog: Catalog) -> ParsedBody:
    as_sent = with_messages_in_place(catalog.load(body))
    fields = validate(ClassifyRequest, as_sent)
    validator = catalog.validator_for(fields.model, body=fields, any_task=True)
    pooling = pooling_for(validator.card, "classify", "classify")
    ignored = check_unknown_fields(fields, UNSUPPORTED)
    inputs = Inputs(fields, validator)
    param = inputs.add_input(fields, as_sent)
    make_reply = partial(ClassifyReply, pooling, fields.use_activation)
    return ParsedBody(inputs.request(param), False, make_reply, fields.request_id, ignored)


class ClassifyReply(VectorsReply):
    def __init__(
        self, pooling: Pooling, use_activation: bool | None, context: ReplyContext
    ) -> None:
        super().__init__(context)
        self._pooling = pooling
        self._use_activation = use_activation
        self.extra_values = pooling.dimensions * len(self.request.prompts)

    def as_json(self, choices: list[Choice]) -> Json:
        return self.envelope(choices) | {"data": LazyList(map(self._entry, choices))}

    def _entry(self, choice: Choice) -> Json:
        scores = vector_of(choice)
        labels = self._pooling.labels
        return {
            "index": choice.index,
            "label": labels[scores.argmax()] if labels else None,
            "probs": activated(scores, self._pooling, self._use_activation),
            "num_classes": len(scores),
        }


DIALECT = Dialect("/classify", id_prefix="classify-", body=ClassifyRequest, parse=parse)
