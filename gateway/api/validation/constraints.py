"""What a request demands of its output's form: a grammar to follow, and how to parse it."""

from dataclasses import dataclass
from typing import Any

import orjson

from gateway.api.validation.bodies import bad, unsupported
from gateway.api.validation.fields import ResponseFormat, StructuredOutputs
from gateway.text.parsing.options import ParseOptions
from tidegate.protocol.lark import json_grammar
from tidegate.protocol.sampling import Fallback, GrammarSource

_ANY_OBJECT = json_grammar({"type": "object"}, strict=True)


@dataclass(slots=True)
class Constraint:
    grammar: GrammarSource | None = None
    param: str | None = None  # the field that the grammar came from
    exact: bool = False  # whether the grammar covers the answer, and not only the calls
    parsing: ParseOptions | None = None
    fallback: Fallback | None = None


def of_schema(schema: dict[str, Any] | None, *, strict: bool, param: str) -> Constraint:
    """An answer in JSON. With no schema, it is any object."""
    grammar = _ANY_OBJECT if schema is None else json_grammar(schema, strict=strict)
    return Constraint(grammar, param, exact=True)


def of_format(format: ResponseFormat | None, outputs: StructuredOutputs | None) -> Constraint:
    asked = []
    if format and format.type != "text":
        asked.append(_of_response_format(format))
    for grammar in _grammars_of(outputs) if outputs else ():
        asked.append(Constraint(grammar, "structured_outputs", exact=True))
    if len(asked) > 1:
        problem = "give only one of response_format, json, json_object, regex and choice"
        raise bad("structured_outputs", problem)
    return asked[0] if asked else Constraint()


def _of_response_format(format: ResponseFormat) -> Constraint:
    given = format.json_schema
    if format.type == "json_object":
        if given or format.other_fields.get("schema"):
            raise bad("response_format", "json_object takes no schema; use the type json_schema")
        return of_schema(None, strict=True, param="response_format")
    if not given or given.json_schema is None:
        raise bad("response_format", "the type json_schema needs json_schema.schema")
    return of_schema(given.json_schema, strict=bool(given.strict), param="response_format")


def _grammars_of(outputs: StructuredOutputs) -> list[GrammarSource]:
    for name, value in outputs.other_fields.items():
        if value:
            raise unsupported(f"structured_outputs.{name[:80]}", "use json, regex or choice")
    grammars: list[GrammarSource] = []
    if isinstance(outputs.json_schema, str):
        grammars.append(("json", outputs.json_schema))
    elif outputs.json_schema is not None:
        grammars.append(json_grammar(outputs.json_schema, strict=True))
    if outputs.json_object:
        grammars.append(_ANY_OBJECT)
    if outputs.regex is not None:
        grammars.append(("regex", outputs.regex))
    if outputs.choice is not None:
        if not outputs.choice:
            raise bad("structured_outputs.choice", "must not be empty")
        grammars.append(("choice", orjson.dumps(outputs.choice).decode()))
    return grammars
