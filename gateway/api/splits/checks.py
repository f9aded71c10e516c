"""Which splits may be made. Each function raises ApiError."""

from collections.abc import Mapping

from gateway.api.splits.table import SplitTable
from gateway.api.validation.bodies import bad
from gateway.api.validation.catalog import Catalog
from gateway.api.validation.model_names import quoted
from tidegate.protocol.model import ModelCard
from tidegate.runtime.errors import ApiError

_LONGEST_NAME = 256
_MOST_SPLITS = 1000


def check_name(name: str) -> None:
    if not (0 < len(name) <= _LONGEST_NAME and name.isprintable() and name == name.strip(" /")):
        raise bad(
            "name",
            f"a route's name has 1 to {_LONGEST_NAME} printable characters, "
            "with no space or slash at either end",
        )


def check_split(
    name: str, weights: Mapping[str, float], table: SplitTable, catalog: Catalog
) -> None:
    if not any(weights.values()):
        raise bad("models", "at least one needs a weight above 0; DELETE removes a route")
    old = table.live.get(name)
    if not old and len(table.live) >= _MOST_SPLITS:
        raise bad("name", f"there are {_MOST_SPLITS} routes already, which is the limit")
    had = [side.model for side in old.sides] if old else []
    cards = {}
    sides_by_target: dict[object, str] = {}
    for model, weight in weights.items():
        named = catalog.find_if_there(model)
        if not named and model in had and not weight:
            continue  # a canary must be able to go back when its new side is gone
        if not named:
            raise _no_such_side(model, table, catalog)
        other = sides_by_target.setdefault(named, model)
        if other != model:
            raise bad("models", f"{quoted(other)} and {quoted(model)} are the same model")
        cards[model] = catalog.models[named.fleet].card
    # Those who already send this name expect what its model does.
    if own := catalog.find_if_there(name):
        cards[name] = catalog.models[own.fleet].card
    _check_kinds(cards)


def _no_such_side(model: str, table: SplitTable, catalog: Catalog) -> ApiError:
    if model in table.live:
        return bad("models", f"{quoted(model)} is a route; give its models instead")
    try:
        catalog.find_exactly(model)
    except ApiError as error:
        status = 400 if error.status == 404 else error.status  # the route itself isn't missing
        return ApiError(status, f"models: {error.message}", "models", error.code)
    problem = f"{quoted(model)} only fits an alias's pattern; give a name from /v1/models"
    return bad("models", problem, "model_not_found")


def _check_kinds(cards: Mapping[str, ModelCard]) -> None:
    for model, card in cards.items():
        if card.pooling and card.pooling.task == "embed":
            problem = f"{quoted(model)} embeds, and the vectors of two models can't be compared"
            raise bad("models", f"{problem}, so no route may have it")
    kinds = {_kind_of(card): model for model, card in cards.items()}
    if len(kinds) > 1:
        said = ", and ".join(f"{quoted(model)} {kind}" for kind, model in kinds.items())
        raise bad("models", f"a route's models must answer alike, but {said}")


def _kind_of(card: ModelCard) -> str:
    """A sole label's name says nothing, and rerankers have several for it."""
    if not card.pooling:
        return "generates"
    if card.pooling.dimensions == 1:
        return "gives one score"
    return f"has the labels {card.pooling.labels}"
