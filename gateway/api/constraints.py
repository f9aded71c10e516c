"""What a request demands of its output's form: a grammar for the worker, a tool parser for the reply."""

from dataclasses import dataclass, field
from typing import Any

import orjson

from gateway.api import schemas
from gateway.api.parsing import bad
from gateway.text.codec import Codec
from gateway.text.tool_schema import required_schema
from gateway.valid_request import ToolFormat

_ANY_OBJECT = {"type": "object"}


@dataclass(frozen=True, slots=True)
class Constraint:
    grammar: tuple[str, str] | None = None
    param: str | None = None  # the field that the grammar came from
    tool_format: ToolFormat | None = None
    tool_names: list[str] = field(default_factory=list)


def of_format(
    format: schemas.ResponseFormat | None, outputs: schemas.StructuredOutputs | None
) -> Constraint:
    asked = []
    if format and format.type == "json_object":
        if format.json_schema or (format.model_extra or {}).get("schema"):
            raise bad("response_format", "json_object takes no schema; use the type json_schema")
        asked.append(Constraint(_json(_ANY_OBJECT), "response_format"))
    elif format and format.type == "json_schema":
        if not format.json_schema or format.json_schema.json_schema is None:
            raise bad("response_format", "the type json_schema needs json_schema.schema")
        asked.append(Constraint(_json(format.json_schema.json_schema), "response_format"))
    if outputs:
        asked += [Constraint(grammar, "structured_outputs") for grammar in _grammars(outputs)]
    if len(asked) > 1:
        raise bad(
            "structured_outputs",
            "give only one of response_format, json, json_object, regex and choice",
        )
    return asked[0] if asked else Constraint()


def of_chat(request: schemas.ChatRequest, tools: list[dict[str, Any]], codec: Codec) -> Constraint:
    format = of_format(request.response_format, request.structured_outputs)
    choice, names = request.tool_choice or "auto", [tool["function"]["name"] for tool in tools]
    if choice == "none" or (choice == "auto" and not tools):
        return format
    if choice == "auto":
        if not codec.shows_tools or not codec.tool_format:
            lack = (
                "teaches a call format that this server can't parse"
                if codec.shows_tools
                else "can't show tools"
            )
            raise bad(
                "tool_choice",
                f"this model's chat template {lack}, so \"auto\" can't work; "
                'use "required" or name a function',
            )
        if format.grammar:
            raise bad(
                "tool_choice",
                f'with "auto", {format.param} would rule out every call; use "none" or "required"',
            )
        return Constraint(tool_format=codec.tool_format, tool_names=names)
    if format.grammar:
        raise bad(format.param, "has no effect when tool_choice forces a call; leave it out")
    parallel = request.parallel_tool_calls is not False
    if isinstance(choice, dict):
        if choice["name"] not in names:
            raise bad("tool_choice", f"the function {choice['name'][:80]!r} is not among the tools")
        tools, parallel = [tools[names.index(choice["name"])]], False
    elif not tools:
        raise bad("tool_choice", '"required" needs tools')
    return Constraint(_json(required_schema(tools, parallel=parallel)), "tools", "required", names)


def _grammars(outputs: schemas.StructuredOutputs) -> list[tuple[str, str]]:
    for name, value in (outputs.model_extra or {}).items():
        if value:
            raise bad(
                f"structured_outputs.{name[:80]}",
                "not supported; use json, regex or choice",
                "unsupported_parameter",
            )
    grammars = []
    if outputs.json_schema is not None:
        schema = outputs.json_schema
        grammars.append(("json", schema) if isinstance(schema, str) else _json(schema))
    if outputs.json_object:
        grammars.append(_json(_ANY_OBJECT))
    if outputs.regex is not None:
        grammars.append(("regex", outputs.regex))
    if outputs.choice is not None:
        if not outputs.choice:
            raise bad("structured_outputs.choice", "must not be empty")
        grammars.append(("choice", orjson.dumps(outputs.choice).decode()))
    return grammars


def _json(schema: dict[str, Any]) -> tuple[str, str]:
    return "json", orjson.dumps(schema).decode()
