"""The JSON schema that makes a model call a tool."""

from typing import Any

_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}
_INERT_KEYWORDS = frozenset({"type", "title", "description", "$schema"})


def required_schema(tools: list[dict[str, Any]], *, parallel: bool) -> dict[str, Any]:
    """A non-empty array of {"name", "arguments"}, with one item unless `parallel`."""
    calls = []
    definitions = {}
    for index, tool in enumerate(tools):
        function = tool["function"]
        # A tool's schema may refer to its own root, as in "#/$defs/x", which would break once it is
        # nested in ours. With an id of its own it is a separate document, and needs no rewriting.
        uri = f"https://tools.invalid/{index}/parameters"
        arguments = _arguments_schema(function.get("parameters") or {})
        definitions[f"tool{index}"] = {**arguments, "$id": uri}
        calls.append(_call_schema(function["name"], uri))
    schema = {"type": "array", "items": {"anyOf": calls}, "minItems": 1, "$defs": definitions}
    if not parallel:
        schema["maxItems"] = 1
    return schema


def _call_schema(name: str, arguments_uri: str) -> dict[str, Any]:
    return {
        "type": "object",
        # Arguments can't be streamed before the name is known, so the name comes first.
        "properties": {"name": {"const": name}, "arguments": {"$ref": arguments_uri}},
        "required": ["name", "arguments"],
        "additionalProperties": False,
    }


def _arguments_schema(parameters: dict[str, Any]) -> dict[str, Any]:
    # `"properties": {}` is how clients say "no arguments", though as a schema it allows any.
    if not any(_constrains(keyword, value) for keyword, value in parameters.items()):
        return _NO_ARGUMENTS
    schema = {"type": "object", **parameters}
    schema.pop("$schema", None)
    return schema


def _constrains(keyword: str, value: object) -> bool:
    if keyword in ("properties", "required"):
        return bool(value)
    return keyword not in _INERT_KEYWORDS
