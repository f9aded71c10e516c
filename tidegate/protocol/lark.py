"""Grammars in llguidance's dialect of Lark, which a gateway may write and a worker compiles."""

from typing import Any

import orjson
from llguidance import regex_to_lark

from tidegate.protocol.sampling import GrammarSource

# Without this line, llguidance tokenises all the text that a grammar forces next, for each choice
# in each step: 100 ms for a long constant. It then allows only that spelling, which may be a
# special token that it forbids, or one of the caller's stop tokens.
NO_FORCING = '%llguidance {"no_forcing": true}\n'

_OPTIONS_KEY = "x-guidance"
_LENIENT = {"lenient": True, "coerce_one_of": True}
# With unbounded whitespace, a weak model pads its answer until it runs out of tokens.
_BOUNDED_SPACE = {"whitespace_pattern": r"[\x20\x0A\x0D\x09]{1,12}"}


def is_control_token(text: str, *, special: bool) -> bool:
    """Whether llguidance matches this added token only by its id, and never by its text."""
    return special or (text.startswith("<") and text.endswith(">"))


def json_grammar(schema: dict[str, Any], *, strict: bool) -> GrammarSource:
    """Unless `strict`, keywords that can't be enforced are ignored, and `oneOf` is `anyOf`."""
    schema = {keyword: value for keyword, value in schema.items() if keyword != _OPTIONS_KEY}
    if not strict:
        schema[_OPTIONS_KEY] = _LENIENT
    return "json", orjson.dumps(schema).decode()


def is_lenient(schema: dict[str, Any]) -> bool:
    """Of a schema as `json_grammar` or `as_expression` writes it."""
    return bool(schema.get(_OPTIONS_KEY, {}).get("lenient"))


def as_expression(grammar: GrammarSource) -> str:
    """The right side of a rule, for any kind but a whole "grammar". Raises ValueError."""
    kind, text = grammar
    if kind == "regex":
        return f"/{regex_to_lark(text)}/"
    if kind == "choice":
        return " | ".join(map(quoted, orjson.loads(text)))
    schema = orjson.loads(text)
    if not isinstance(schema, dict):
        raise ValueError("a schema must be a JSON object")
    lenient = schema.get(_OPTIONS_KEY) == _LENIENT
    schema[_OPTIONS_KEY] = _BOUNDED_SPACE | _LENIENT if lenient else _BOUNDED_SPACE
    return "%json " + orjson.dumps(schema).decode()


def quoted(text: str) -> str:
    return orjson.dumps(text).decode().replace("\x7f", r"\u007f")  # Lark refuses a raw DEL
