"""Takes out of a schema that isn't strict what llguidance knows, but can't compile.

llguidance itself ignores only the keywords that it doesn't know. It still fails on a pattern that
looks ahead, or on a bound with too many digits.
"""

import re
from collections.abc import Callable
from typing import Any

import orjson

from tidegate.protocol.lark import is_lenient
from tidegate.protocol.sampling import GrammarSource

_SCHEMA_RULE = re.compile(r"^(\w+: %json )(.*)$", re.MULTILINE)
_MAY_FAIL = (
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    *("pattern", "minLength", "maxLength", "minItems", "maxItems"),
    *("patternProperties", "minProperties", "maxProperties"),
)
_SCHEMAS_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_SCHEMAS = (
    *("anyOf", "oneOf", "allOf"),
    *("items", "prefixItems", "additionalItems", "additionalProperties"),
)


def without_unenforceable(
    grammar: GrammarSource, can_enforce: Callable[[str], bool]
) -> GrammarSource:
    """`can_enforce` is asked about small grammars, each with a few of one schema's keywords."""

    def relaxed_text(text: str) -> str:
        schema = orjson.loads(text)
        return orjson.dumps(_relaxed(schema, can_enforce)).decode() if is_lenient(schema) else text

    kind, text = grammar
    if kind == "json":
        return kind, relaxed_text(text)
    if kind == "grammar":
        return kind, _SCHEMA_RULE.sub(lambda rule: rule[1] + relaxed_text(rule[2]), text)
    return grammar


def _relaxed(schema: Any, can_enforce: Callable[[str], bool]) -> Any:
    if isinstance(schema, list):
        return [_relaxed(item, can_enforce) for item in schema]
    if not isinstance(schema, dict):
        return schema
    dropped = _unenforceable(schema, can_enforce)
    if "patternProperties" in dropped:
        dropped.add("additionalProperties")  # which would now apply to the patterns' keys
    relaxed = {keyword: value for keyword, value in schema.items() if keyword not in dropped}
    for keyword, value in relaxed.items():
        if keyword in _SCHEMAS:
            relaxed[keyword] = _relaxed(value, can_enforce)
        elif keyword in _SCHEMAS_BY_NAME and isinstance(value, dict):
            relaxed[keyword] = {name: _relaxed(each, can_enforce) for name, each in value.items()}
    return relaxed


def _unenforceable(schema: dict[str, Any], can_enforce: Callable[[str], bool]) -> set[str]:
    """Keywords are added one by one, since two may fail only together."""
    kept = {"type": schema["type"]} if "type" in schema else {}
    dropped = set()
    for keyword in _MAY_FAIL:
        if keyword not in schema:
            continue
        value = schema[keyword]
        if keyword == "patternProperties" and isinstance(value, dict):
            value = dict.fromkeys(value, True)  # their schemas have a turn of their own
        tried = kept | {keyword: value}
        if can_enforce("start: %json " + orjson.dumps(tried).decode()):
            kept = tried
        else:
            dropped.add(keyword)
    return dropped
