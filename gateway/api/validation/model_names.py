"""What a request's `model` or `lora_path` names: a fleet's model, or one of its adapters."""

from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import NamedTuple

from gateway.api.validation.bodies import bad
from gateway.text.codec import ServedModel
from tidegate.runtime.errors import ApiError

_LONGEST_MATCHED_NAME = 256  # since a trace repeats it
_LONGEST_QUOTED_NAME = 200
_MOST_LISTED_ADAPTERS = 16


class Match(NamedTuple):
    adapter: str | None  # None for the model itself


def match(name: str | None, model: ServedModel, aliases: tuple[str, ...]) -> Match | None:
    """Raises ApiError for an adapter that has been unloaded, which no pattern may stand in for."""
    if not name or name == model.card.name:
        return Match(None)
    if name in model.adapters.loaded:
        return Match(name)
    if name in aliases:
        return Match(None)
    for adapter in _as_adapters(name, model.card.name, aliases):
        if adapter in model.adapters.loaded:
            return Match(adapter)
        if adapter in model.adapters.unloaded:
            raise no_such_adapter(adapter, model, "model")
    return Match(None) if fits_a_pattern(name, aliases) else None


def _as_adapters(name: str, base: str, aliases: tuple[str, ...]) -> Iterator[str]:
    """The name itself, and what follows the model's name in SGLang's `base:adapter`."""
    yield name
    for known in (base, *aliases):
        if name.startswith(f"{known}:"):
            yield name[len(known) + 1 :]
    before, colon, after = name.partition(":")
    if colon and fits_a_pattern(before, aliases):
        yield after


def fits_a_pattern(name: str, aliases: tuple[str, ...]) -> bool:
    """An alias with a `*` is a pattern, as in a shell."""
    patterns = [alias for alias in aliases if "*" in alias]
    return len(name) <= _LONGEST_MATCHED_NAME and any(fnmatchcase(name, each) for each in patterns)


def with_lora_path(
    named: str | None, lora_path: str | list[str | None] | None, model: ServedModel
) -> str | None:
    """A request's adapter, given the one that its `model` has `named`."""
    names = {each or None for each in (lora_path if isinstance(lora_path, list) else [lora_path])}
    if len(names) > 1:
        raise bad("lora_path", "a batch takes one adapter; send a request for each")
    name = names.pop() if names else None
    if not name:
        return named
    if name not in model.adapters.loaded:
        raise no_such_adapter(name, model, "lora_path")
    if named not in (None, name):
        raise bad("lora_path", f"model names another adapter, {named!r}")
    return name


def no_such_adapter(name: str, model: ServedModel, param: str) -> ApiError:
    problem = "has been unloaded" if name in model.adapters.unloaded else "does not exist"
    message = f"the adapter {quoted(name)} {problem}; this server has {_adapters_of(model)}"
    return ApiError(404, message, param, "model_not_found")


def no_such_model(name: str, model: ServedModel, aliases: tuple[str, ...]) -> ApiError:
    served = ", ".join(map(repr, dict.fromkeys([model.card.name, *aliases])))
    if model.adapters.loaded:
        served += f" with {_adapters_of(model)}"
    message = (
        f"the model {quoted(name)} does not exist; this server has {served}, "
        "and a JSON list in a gateway's --served-model-name adds aliases"
    )
    return ApiError(404, message, "model", "model_not_found")


def _adapters_of(model: ServedModel) -> str:
    names = sorted(model.adapters.loaded)
    listed = ", ".join(map(repr, names[:_MOST_LISTED_ADAPTERS]))
    more = " and more" if len(names) > _MOST_LISTED_ADAPTERS else ""
    return f"the adapters {listed}{more}" if names else "no adapter"


def quoted(name: str) -> str:
    return repr(name[:_LONGEST_QUOTED_NAME])
