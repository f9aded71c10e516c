"""The JSON schemas of a tool's arguments and of its calls."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

Schema = dict[str, Any]

ANNOTATIONS = frozenset(
    {"title", "description", "default", "examples", "deprecated", "$comment", "$schema"}
)
_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}
_INERT_KEYWORDS = frozenset({"type", "title", "description", "$schema"})

_DEFINITIONS = ("$defs", "definitions")
_BRANCHES = ("anyOf", "oneOf", "allOf")
_ALLOW_OTHER_KEYS = ("additionalProperties", "patternProperties", "unevaluatedProperties")


@dataclass(frozen=True, slots=True)
class Tool:
    name: str
    parameters: Schema
    strict: bool

    @classmethod
    def of(cls, tool: dict[str, Any]) -> Self:
        function = tool["function"]
        return cls(function["name"], function.get("parameters") or {}, bool(function.get("strict")))


def required_schema(tools: list[Tool], *, parallel: bool) -> Schema:
    """A non-empty array of {"name", "arguments"}, with one item unless `parallel`."""
    calls = [
        call_schema(tool.name, arguments_schema(tool), "arguments", index)
        for index, tool in enumerate(tools)
    ]
    schema = {"type": "array", "items": {"anyOf": calls}, "minItems": 1}
    if not parallel:
        schema["maxItems"] = 1
    return schema


def call_schema(name: str, arguments: Schema, arguments_key: str, index: int = 0) -> Schema:
    # A tool's schema may refer to its own root, as in "#/$defs/x", which would break once it is
    # nested in ours. With an id of its own it is a separate document, and needs no rewriting.
    uri = f"https://tools.invalid/{index}/parameters"
    return {
        "type": "object",
        # Arguments can't be streamed before the name is known, so the name comes first.
        "properties": {"name": {"const": name}, arguments_key: {"$ref": uri}},
        "required": ["name", arguments_key],
        "additionalProperties": False,
        "$defs": {"arguments": {**arguments, "$id": uri}},
    }


def arguments_schema(tool: Tool) -> Schema:
    """An object that lists properties is closed, or a small model would invent keys without end."""
    parameters = tool.parameters
    # `"properties": {}` is how clients say "no arguments", though as a schema it allows any.
    if not any(_constrains(keyword, value) for keyword, value in parameters.items()):
        return _NO_ARGUMENTS
    schema = {"type": "object", **parameters}
    schema.pop("$schema", None)
    extends_definitions = any(map(_is_combined, _subschemas(schema)))
    closed: Schema = _closed(schema, is_partial=False, extends_definitions=extends_definitions)
    return closed


def _constrains(keyword: str, value: object) -> bool:
    if keyword in ("properties", "required"):
        return bool(value)
    return keyword not in _INERT_KEYWORDS


def _is_combined(schema: Schema) -> bool:
    """Whether several schemas describe one object. Closing one would forbid the others' keys."""
    describers = [keyword in schema for keyword in ("$ref", *_BRANCHES)]
    describers.append("properties" in schema or "required" in schema)
    all_of = schema.get("allOf")
    return sum(describers) > 1 or (isinstance(all_of, list) and len(all_of) > 1)


def _subschemas(value: object) -> Iterator[Schema]:
    """Every object within `value`, which includes every schema."""
    waiting = [value]
    while waiting:
        item = waiting.pop()
        if isinstance(item, dict):
            yield item
            waiting += item.values()
        elif isinstance(item, list):
            waiting += item


def _closed(schema: Any, *, is_partial: bool, extends_definitions: bool) -> Any:
    def close(inner: Any, is_partial: bool = False) -> Any:
        return _closed(inner, is_partial=is_partial, extends_definitions=extends_definitions)

    if isinstance(schema, list):
        return [close(item, is_partial) for item in schema]
    if not isinstance(schema, dict):
        return schema
    is_partial = is_partial or _is_combined(schema)
    closed = dict(schema)
    for keyword, value in schema.items():
        if keyword in ("properties", *_DEFINITIONS) and isinstance(value, dict):
            may_be_partial = extends_definitions and keyword != "properties"
            closed[keyword] = {name: close(inner, may_be_partial) for name, inner in value.items()}
        elif keyword in _BRANCHES:
            closed[keyword] = close(value, is_partial)
        elif keyword in ("items", "prefixItems", "additionalProperties"):
            closed[keyword] = close(value)
    if not is_partial and _lists_all_its_keys(schema):
        closed["additionalProperties"] = False
    return closed


def _lists_all_its_keys(schema: Schema) -> bool:
    properties = schema.get("properties")
    required = schema.get("required", [])
    if not (properties and isinstance(properties, dict) and isinstance(required, list)):
        return False
    if any(keyword in schema for keyword in (*_ALLOW_OTHER_KEYS, "minProperties")):
        return False
    return all(isinstance(key, str) and key in properties for key in required)
