"""Which JSON value an argument's bare text stands for, in formats that put no quotes on strings."""

from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import orjson
from jsonschema import Draft202012Validator, ValidationError, validators
from referencing import Registry

from gateway.text.parsing.literals import as_json
from gateway.text.parsing.options import Types
from gateway.text.tool_schema import Schema

_TYPE_BY_INITIAL = {"{": "object", "[": "array", "t": "boolean", "f": "boolean", "n": "null"}
# Templates write these as JSON does or as Python does. Any other spelling is more likely a word.
_SPELLINGS = {"true": "True", "false": "False", "null": "None"}

# A caller's schema is followed on the event loop, so only keywords that take little time count,
# and only so many of them. Patterns are not among them: Python's can take for ever.
_KEYWORDS = (
    *("$ref", "allOf", "anyOf", "properties", "additionalProperties", "type", "enum", "const"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "minLength", "maxLength"),
)
_MOST_STEPS = 100
_ITEMS_PER_STEP = 32
_steps_left: ContextVar[int] = ContextVar("steps_left")


def as_typed_json(key: str, text: str, types: Types, schema: Schema | None) -> str:
    """`types` are the argument's. `schema`, its tool's, decides where they leave a doubt."""
    string = orjson.dumps(text).decode()
    word = text.strip()
    value = as_json(word)
    if value is None:
        return string

    def accepts(candidate: object) -> bool:
        return schema is not None and _is_valid({key: candidate}, schema)

    if not accepts(text):
        is_value = "string" not in types or _is_among(value, types)
        return value if is_value else string
    if not accepts(orjson.loads(value)):
        return string
    is_loosely_spelled = value in _SPELLINGS and word not in (value, _SPELLINGS[value])
    is_listed_string = not accepts("_" * len(text))
    return string if is_loosely_spelled or is_listed_string else value


def _is_among(value: str, types: Types) -> bool:
    kind = _TYPE_BY_INITIAL.get(value[0], "integer" if value.lstrip("-").isdigit() else "number")
    return kind in types or (kind == "integer" and "number" in types)


def _is_valid(arguments: dict[str, object], schema: Schema) -> bool:
    _steps_left.set(_MOST_STEPS)
    try:
        # With a registry of its own, a validator fetches no reference.
        return bool(_Validator(schema, registry=Registry()).is_valid(arguments))
    except Exception:  # the schema is malformed, or too long to follow
        return False


def _counted(keyword: str) -> Callable[..., Iterator[ValidationError]]:
    check = Draft202012Validator.VALIDATORS[keyword]

    def counted_check(
        validator: Any, value: Any, instance: object, schema: Schema
    ) -> Iterator[ValidationError]:
        items = len(value) if isinstance(value, list | dict) else 0
        _steps_left.set(_steps_left.get() - 1 - items // _ITEMS_PER_STEP)
        if _steps_left.get() < 0:
            raise TimeoutError
        if keyword != "additionalProperties" or "patternProperties" not in schema:
            yield from check(validator, value, instance, schema)

    return counted_check


# One argument alone can fit several branches, so `oneOf` is taken as `anyOf`.
_CHECKS = {keyword: _counted(keyword) for keyword in _KEYWORDS} | {"oneOf": _counted("anyOf")}
_Validator = validators.create(meta_schema={}, validators=_CHECKS)
