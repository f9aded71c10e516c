"""Fields that a body does not declare, at any depth: each is refused, or named as ignored."""

from collections.abc import Iterator

from gateway.api.validation.bodies import Body, bad
from gateway.api.validation.unsupported_fields import ANYWHERE, UnsupportedFields

_MOST_IGNORED = 32
_LONGEST_NAME = 80
_SAMPLING_PARAMS = "sampling_params."
# In a list's items, these are our own reply sent back, or ask for the caching that all prompts get.
_SAY_NOTHING = {"annotations", "cache_control", "id", "index", "logprobs", "signature", "status"}


def check_unknown_fields(body: Body, unsupported: UnsupportedFields = ANYWHERE) -> list[str]:
    """The paths of the first fields that are ignored. Raises for any that is not supported."""
    ignored: dict[str, None] = {}  # an ordered set
    for prefix, holder in _objects_in(body, ""):
        for name, value in holder.other_fields.items():
            path = prefix + name[:_LONGEST_NAME]
            known = unsupported.get(path) or unsupported.get(path.removeprefix(_SAMPLING_PARAMS))
            if name == "best_of" and prefix in ("", _SAMPLING_PARAMS):
                _check_best_of(path, value, holder)
            elif known and known.refuses(value):
                raise bad(path, f"not supported; {known.advice}", "unsupported_parameter")
            elif not known and len(ignored) < _MOST_IGNORED and _says_something(path, name, value):
                ignored[path] = None
    return list(ignored)


def refuse_misplaced_fields(body: Body, sampling_params: type[Body]) -> None:
    for name, field in sampling_params.model_fields.items():
        if body.other_fields.get(field.alias or name) is not None:
            raise bad(field.alias or name, "belongs in sampling_params")


def _objects_in(body: Body, prefix: str) -> Iterator[tuple[str, Body]]:
    """The body and each object within it, with what its fields' paths begin with."""
    yield prefix, body
    given = vars(body)
    for name in sorted(body.model_fields_set & given.keys()):
        value = given[name]
        if isinstance(value, Body):
            yield from _objects_in(value, f"{prefix}{name}.")
        elif isinstance(value, list) and value and isinstance(value[0], Body):
            for item in value:
                yield from _objects_in(item, f"{prefix}{name}[].")


def _says_something(path: str, name: str, value: object) -> bool:
    return value is not None and not ("[]." in path and name in _SAY_NOTHING)


def _check_best_of(path: str, value: object, holder: Body) -> None:
    if value and value not in (1, getattr(holder, "n", None)):
        raise bad(path, "not supported; ask for n choices with logprobs", "unsupported_parameter")
