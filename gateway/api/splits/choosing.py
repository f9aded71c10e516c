"""Which side of a split gets a request. It runs while the body is parsed, and does no I/O."""

import contextlib
import math
import random
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import xxhash

from gateway.api.dialects.responses_history import stored_name
from gateway.api.splits.table import SLOTS, Side, Split
from gateway.api.validation.allowed_models import allows
from gateway.api.validation.bodies import Body, bad
from gateway.api.validation.catalog import Catalog, Named
from gateway.api.validation.model_names import quoted
from gateway.api.validation.side_choice import (
    USER_FIELDS,
    Chosen,
    ConversationSoFar,
    SideChoice,
    user_in,
)
from gateway.text.codec import ServedModel
from tidegate.protocol.model import ModelCard
from tidegate.runtime.errors import ApiError

_FIELDS_OF_IDS = (
    "token_ids",
    "input_ids",
    "tokens",
    "logit_bias",
    "stop_token_ids",
    "logprob_token_ids",
    "token_ids_logprob",
)
_FIELDS_OF_TEXT_OR_IDS = ("prompt", "input")


class Candidate(NamedTuple):
    """A side that this gateway serves, and that the request's caller may use."""

    side: Side
    named: Named
    model: ServedModel


@dataclass(frozen=True, slots=True)
class SideChooser:
    """A split, as a catalog holds it. Its methods raise ApiError."""

    split: Split

    def choose(self, catalog: Catalog, body: Body | None, conversation: ConversationSoFar) -> str:
        """If the request can have no side, the name means what it would without the split."""
        name = self.split.name
        choice = catalog.side_choice or SideChoice()
        fields = _fields_of(body)
        # Each of these is about one model's weights.
        if choice.demands_version or fields.get("weight_version") or fields.get("lora_path"):
            if not self._own_model(catalog) and self._candidates(catalog):
                param = "lora_path" if fields.get("lora_path") else "weight_version"
                raise bad(param, f"needs one model, and {quoted(name)} is a route")
            return name
        candidates = self._candidates(catalog)
        if candidates and (_has_token_ids(fields) or choice.gives_token_ids):
            candidates = self._with_one_tokenizer(candidates, catalog)
        if not candidates:
            self._check_is_a_model(catalog)
            return name
        left = [each for each in candidates if each.side.model not in choice.passed_over]
        # A response's own name is as good as a random key, and later turns may refer to its items.
        reply_id = fields.get("request_id") or choice.reply_id or random.random()
        key = _user_of(fields) or conversation.first_response or stored_name(str(reply_id))
        hashed = self._hash_of(key)
        in_order = _in_order(left or candidates, hashed, conversation.last_model)
        ready = [each for each in in_order if each.named.fleet in catalog.ready]
        chosen = (ready or in_order)[0]
        others = tuple(each.named.fleet for each in left if each is not chosen)
        own_side = in_order[0].side
        if len(candidates) < len(self.split.sides) and not conversation.last_model:
            owner = next(side for side in self.split.sides if side.owns(hashed % SLOTS))
            own_side = owner if _has_yet_to_load(owner.model, catalog) else own_side
        choice.chosen = Chosen(name, chosen.side.model, own_side.model, others)
        return chosen.side.model

    def card(self, catalog: Catalog) -> ModelCard | None:
        with contextlib.suppress(ApiError):
            cards = [each.model.card for each in self._candidates(catalog)]
            return min(cards, key=lambda card: card.max_model_len, default=None)
        return None

    def _candidates(self, catalog: Catalog) -> list[Candidate]:
        """Raises if there are none, but one may be of a fleet that is yet to start."""
        candidates = []
        not_yet = None
        for side in self.split.sides:
            try:
                named = catalog.find_exactly(side.model) if side.weight else None
            except ApiError as error:
                not_yet = error if error.status == 503 else not_yet
                continue
            # Its name may have passed to a model that embeds since the split was made.
            if named and not _embeds(catalog.models[named.fleet]):
                candidates.append(Candidate(side, named, catalog.models[named.fleet]))
        if not_yet and not candidates:
            raise not_yet
        return candidates

    def _own_model(self, catalog: Catalog) -> Named | None:
        """The one that has the split's name. Raises if there is one, but it has yet to load."""
        name = self.split.name
        try:
            return catalog.find_exactly(name)
        except ApiError as error:
            is_a_side = any(side.model == name for side in self.split.sides)
            if error.status == 503 and (is_a_side or catalog.knows(name)):
                raise
            return None

    def _check_is_a_model(self, catalog: Catalog) -> None:
        """The usual 404 denies that the name exists, which is right only where it is hidden."""
        name = self.split.name
        try:
            catalog.find(name)
        except ApiError as error:
            if error.status == 404 and catalog.allowed is None:
                problem = "has no model that is served here; `tidegate route` shows its sides"
            elif error.status == 404 and allows(catalog.allowed or (), name):
                problem = "has no model that this key may use; its `models` must list the sides"
            else:
                return
            message = f"the route {quoted(name)} {problem}"
            raise ApiError(404, message, "model", "model_not_found") from None

    def _with_one_tokenizer(self, candidates: list[Candidate], catalog: Catalog) -> list[Candidate]:
        """An id is another word to another tokenizer. A model's name says whose the ids are."""
        own = self._own_model(catalog)
        codec = catalog.models[(own or candidates[0].named).fleet].codec
        alike = [each for each in candidates if codec.has_the_ids_of(each.model.codec)]
        if not own and len(alike) < len(candidates):
            problem = f"the models of the route {quoted(self.split.name)} have different tokenizers"
            raise bad("model", f"{problem}, so a call with token ids must name one of them")
        return alike

    def _hash_of(self, key: str) -> int:
        seed = xxhash.xxh3_64_intdigest(self.split.name.encode())
        return xxhash.xxh3_64_intdigest(key.encode(errors="replace"), seed)


def _in_order(candidates: list[Candidate], hashed: int, last_model: str | None) -> list[Candidate]:
    """The side that has the conversation, then the key's own, then the others by weight."""

    def rank(candidate: Candidate) -> tuple[bool, bool, float]:
        side = candidate.side
        own_name = candidate.named.adapter or candidate.model.card.name
        has_conversation = last_model in (own_name, side.model)
        # Each side draws a waiting time at the rate of its weight, and the shortest wins.
        draw = (xxhash.xxh32_intdigest(side.model.encode(), hashed >> 32) + 1) / 2**32
        return has_conversation, side.owns(hashed % SLOTS), math.log(draw) / side.weight

    return sorted(candidates, key=rank, reverse=True)


def _has_yet_to_load(model: str, catalog: Catalog) -> bool:
    try:
        catalog.find_exactly(model)
    except ApiError as error:
        return error.status == 503
    return False


def _embeds(model: ServedModel) -> bool:
    return model.card.pooling is not None and model.card.pooling.task == "embed"


def _fields_of(body: object) -> Mapping[str, Any]:
    """Dialects have these fields under the same names, whether they declare them or not."""
    if isinstance(body, Body):
        return {**vars(body), **body.other_fields}
    return body if isinstance(body, dict) else {}


def _user_of(fields: Mapping[str, Any]) -> str | None:
    return next(filter(None, (user_in(name, fields.get(name)) for name in USER_FIELDS)), None)


def _has_token_ids(fields: Mapping[str, Any]) -> bool:
    if any(map(fields.get, _FIELDS_OF_IDS)):
        return True
    if any(_begins_with_an_id(fields.get(name)) for name in _FIELDS_OF_TEXT_OR_IDS):
        return True
    return "sampling_params" in fields and _has_token_ids(_fields_of(fields["sampling_params"]))


def _begins_with_an_id(value: object) -> bool:
    while value and isinstance(value, list):
        value = value[0]
    return isinstance(value, int)
