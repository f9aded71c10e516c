"""The models that a caller is limited to. To that caller, the others don't exist."""

import functools
from collections.abc import Iterable

from gateway.api.validation.bodies import Body, bad
from gateway.api.validation.directory import FleetNames
from gateway.api.validation.fields import Envelope
from gateway.api.validation.model_names import fits_a_pattern, quoted
from gateway.text.codec import AdapterNames
from tidegate.runtime.errors import ApiError

Allowed = tuple[str, ...]  # names, and patterns with a `*`

_MOST_LISTED_NAMES = 32


def allows(allowed: Allowed, name: str) -> bool:
    return name in allowed or fits_a_pattern(name, allowed)


@functools.lru_cache(maxsize=1024)
def as_seen(names: FleetNames, allowed: Allowed) -> FleetNames:
    """Any of a model's names allows it under all. That allows none of its adapters."""
    loaded, unloaded = (
        frozenset(name for name in each if allows(allowed, name))
        for each in (names.adapters.loaded, names.adapters.unloaded)
    )
    if any(allows(allowed, name) for name in names.of_the_model):
        return names._replace(adapters=AdapterNames(loaded, unloaded))
    return FleetNames(None, (), AdapterNames(loaded, unloaded))


def may_use(seen: FleetNames, adapter: str | None, body: Body | None) -> bool:
    """A body may name the base, and put its adapter in `lora_path`."""
    if not adapter and not seen.model and isinstance(body, Envelope) and body.lora_path:
        adapter = body.lora_path if isinstance(body.lora_path, str) else body.lora_path[0]
    return adapter in seen.adapters.loaded if adapter else seen.model is not None


def refusal(
    name: str | None, allowed: Allowed, seen: Iterable[FleetNames], error: ApiError | None
) -> ApiError:
    """In place of the `error` that any other caller would get, which may name other models."""
    names = [name for each in seen for name in (*each.of_the_model, *sorted(each.adapters.loaded))]
    listed = ", ".join(map(repr, names[:_MOST_LISTED_NAMES])) or "no model of this server"
    listed += " and more" if len(names) > _MOST_LISTED_NAMES else ""
    if not name:
        return bad("model", f"is required; this key may use {listed}", "model_required")
    if error and (name in names or allows(allowed, name)):
        if error.status == 503:
            return ApiError(503, f"no worker has loaded {quoted(name)} yet", "model", error.code)
        if error.code == "ambiguous_model":
            return error
    message = f"the model {quoted(name)} does not exist for this key, which may use {listed}"
    return ApiError(404, message, "model", "model_not_found")
