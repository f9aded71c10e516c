"""A tool's arguments one by one, for the formats that don't write them as one JSON object."""

from dataclasses import dataclass
from typing import Any

import orjson

from gateway.text.errors import TextError
from gateway.text.interruption import stop_if_asked
from gateway.text.parsing.options import WRITTEN_AS_JSON, Types
from gateway.text.tool_schema import ANNOTATIONS, Schema, Tool, arguments_schema

# Bounds the work for one argument, whose references may form a cycle.
_MOST_ALTERNATIVES = 1024
_LONGEST_SCHEMA_FOR_DOUBTS = 32 << 10
_ROOT_KEYWORDS = ANNOTATIONS | {
    "type",
    "properties",
    "required",
    "additionalProperties",
    "$defs",
    "definitions",
    "$id",
}
_JSON_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array"}
_JSON_TYPES |= {dict: "object", type(None): "null"}


@dataclass(frozen=True, slots=True)
class PlainString:
    """A string that a grammar can have the model write without JSON's quotes and escapes."""

    options: list[str] | None  # None allows any
    nullable: bool


@dataclass(frozen=True, slots=True)
class Argument:
    key: str
    required: bool
    schema: Any
    plain: PlainString | None

    @property
    def types(self) -> Types:
        if not self.plain:
            return WRITTEN_AS_JSON
        return frozenset({"string", "null"} if self.plain.nullable else {"string"})


def argument_types(tool: Tool) -> dict[str, Types]:
    """Tolerates any schema."""
    properties = _resolved(tool.parameters, tool.parameters).get("properties")
    if not isinstance(properties, dict):
        return {}
    return {key: _types(schema, tool.parameters) for key, schema in properties.items()}


def schema_for_doubts(tool: Tool, types: dict[str, Types]) -> Schema | None:
    """The tool's schema, unless each argument has just one type, or it is too long to follow."""
    schema = tool.parameters
    has_other_keys = schema.get("additionalProperties") or schema.keys() - _ROOT_KEYWORDS
    if not has_other_keys and all(len(each) == 1 for each in types.values()):
        return None
    text = orjson.dumps(schema)
    if len(text) > _LONGEST_SCHEMA_FOR_DOUBTS:
        return None
    # Where it meets this keyword, jsonschema would change to a validator that has no limits.
    without_dialect: Schema = orjson.loads(text.replace(b'"$schema":', b'"$comment":'))
    return without_dialect


def strict_arguments(tool: Tool, string_end: str) -> list[Argument]:
    """`string_end` is what ends a string without quotes. Raises TextError."""
    document = arguments_schema(tool)
    root = _resolved(document, document)
    properties = root.get("properties", {})
    required = root.get("required", [])
    for keyword in root:
        if keyword not in _ROOT_KEYWORDS and not keyword.startswith("x-"):
            raise _unenforceable(tool, keyword)
    if not isinstance(properties, dict):
        raise _unenforceable(tool, "properties")
    if not isinstance(required, list) or not all(isinstance(key, str) for key in required):
        raise _unenforceable(tool, "required")
    required_keys = dict.fromkeys(required)
    unlisted = root.get("additionalProperties", True)
    schemas = properties | {key: unlisted for key in required_keys if key not in properties}
    return [
        Argument(key, key in required_keys, schema, _plain_string(schema, document, string_end))
        for key, schema in schemas.items()
    ]


def standalone(schema: Any, document: Schema) -> Schema:
    """An argument's schema, with the tool's whole schema beside it if it may refer to that."""
    if isinstance(schema, dict) and b'"$ref"' not in orjson.dumps(schema):
        return schema
    whole = {keyword: value for keyword, value in document.items() if keyword != "$id"}
    schema, whole = _with_references_into("#/$defs/tool", [schema, whole])
    return {"allOf": [schema], "$defs": {"tool": whole}}


def _with_references_into(new_root: str, value: Any) -> Any:
    if isinstance(value, list):
        return [_with_references_into(new_root, item) for item in value]
    if not isinstance(value, dict):
        return value
    copy = {key: _with_references_into(new_root, item) for key, item in value.items()}
    reference = value.get("$ref")
    if isinstance(reference, str) and reference.partition("/")[0] == "#":
        copy["$ref"] = new_root + reference.removeprefix("#")
    return copy


def _unenforceable(tool: Tool, keyword: str) -> TextError:
    return TextError(
        f"{keyword[:80]!r} at the top of the parameters of {tool.name[:80]!r} can't be enforced "
        "in this model's call format; turn strict off, or force the call with tool_choice."
    )


def _resolved(schema: Schema, document: Schema) -> Schema:
    """The definition that `schema` stands for, if it is nothing but a reference to one."""
    stop_if_asked()
    reference = schema.get("$ref")
    neutral = {"$ref", "$defs", "definitions", "type"} if schema is document else {"$ref"}
    if not isinstance(reference, str) or schema.keys() - neutral - ANNOTATIONS:
        return schema
    match reference.split("/"):
        case ["#", "$defs" | "definitions" as group, name]:
            definitions = document.get(group)
            if isinstance(definitions, dict) and isinstance(definitions.get(name), dict):
                definition: Schema = definitions[name]
                return definition
    return schema


def _alternatives(schema: Any, document: Schema) -> list[Schema]:
    """Schemas of which a value fits one. Empty if they are too many, or malformed."""
    found = []
    waiting = [schema]
    for _ in range(_MOST_ALTERNATIVES):
        item = waiting.pop()
        if not isinstance(item, dict):
            break
        item = _resolved(item, document)
        branches = item.get("anyOf") or item.get("oneOf")
        if isinstance(item.get("allOf"), list) and len(item["allOf"]) == 1:
            branches = item["allOf"]
        if isinstance(branches, list) and len(item.keys() - ANNOTATIONS) == 1:
            waiting += branches[: _MOST_ALTERNATIVES + 1]
        else:
            found.append(item)
        if not waiting:
            return found
    return []


def _types(schema: Any, document: Schema) -> Types:
    types = [_own_types(item) for item in _alternatives(schema, document)]
    return frozenset().union(*types) if all(types) else frozenset()


def _own_types(schema: Schema) -> Types:
    stated = schema.get("type")
    if stated:
        names = stated if isinstance(stated, list) else [stated]
        return frozenset(name for name in names if isinstance(name, str))
    return frozenset(_JSON_TYPES[type(value)] for value in _listed_values(schema) or ())


def _listed_values(schema: Schema) -> list[Any] | None:
    if "const" in schema:
        return [schema["const"]]
    values = schema.get("enum")
    return values if isinstance(values, list) else None


def _plain_string(schema: Any, document: Schema, string_end: str) -> PlainString | None:
    options: list[str] = []
    allows_any = False
    nullable = False
    for item in _alternatives(schema, document):
        types = _own_types(item)
        keywords = item.keys() - ANNOTATIONS - {"type"}
        if not types or types - {"string", "null"} or keywords not in ({"enum"}, {"const"}, set()):
            return None
        values = _listed_values(item)
        nullable |= "null" in types and (values is None or None in values)
        if "string" in types:
            allows_any |= values is None
            options += [value for value in values or () if isinstance(value, str)]
    if not string_end or any(string_end in option for option in options):
        return None
    if allows_any or options:
        return PlainString(None if allows_any else options, nullable)
    return None
