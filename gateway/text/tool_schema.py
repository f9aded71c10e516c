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
        # With an id of its own a schema is a separate document, so its references need no rewriting.
        uri = f"https://tools.invalid/{index}/parameters"
        definitions[f"tool{index}"] = {
            **_arguments_schema(function.get("parameters") or {}),
            "$id": uri,
        }
        calls.append(
            {
                "type": "object",
                # The name comes first, so that the arguments can stream.
                "properties": {"name": {"const": function["name"]}, "arguments": {"$ref": uri}},
                "required": ["name", "arguments"],
                "additionalProperties": False,
            }
        )
    schema = {"type": "array", "items": {"anyOf": calls}, "minItems": 1, "$defs": definitions}
    return schema if parallel else {**schema, "maxItems": 1}


def _arguments_schema(parameters: dict[str, Any]) -> dict[str, Any]:
    # `"properties": {}` is how clients say "no arguments", though as a schema it allows any.
    if all(
        key in _INERT_KEYWORDS or (key in ("properties", "required") and not value)
        for key, value in parameters.items()
    ):
        return _NO_ARGUMENTS
    return {
        "type": "object",
        **{key: value for key, value in parameters.items() if key != "$schema"},
    }
