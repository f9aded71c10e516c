"""Gets all of a tool into the prompt, under a template that shows only a part of its schema.

As with a conversation, a stand-in with marks in its texts tells what the template would lose.
"""

import hashlib
import json
from collections.abc import Callable
from typing import Any

from gateway.text.chat_template import ChatTemplate
from gateway.text.fitting.names import is_named
from gateway.text.fitting.outline import Marks
from gateway.text.template_samples import QUESTION, TOOL_NAME, Message

Function = dict[str, Any]
Tools = list[dict[str, Any]]
Form = Callable[[Function], Function]

_MOST_REMEMBERED = 4096
_NO_PARAMETERS = {"type": "object", "properties": {}}
# Their values are data, or nothing that a model needs, however much they look like schemas.
_NOT_SCHEMAS = ("default", "examples", "required")
_TEXTS = ("description", "pattern", "format")
_BOUNDS = frozenset(
    {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf", "uniqueItems"}
    | {end + kind for end in ("min", "max") for kind in ("Length", "Items", "Properties")}
    | {"minContains", "maxContains"}
)
_BY_NAME = ("$defs", "definitions", "patternProperties", "dependentSchemas")
# A template that prints this as it is needs no help with any schema.
_ODD_SCHEMA = {"anyOf": [True], "properties": {"type": {"enum": [None, 1]}, "any": True}}


class ToolFitter:
    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self._forms: dict[bytes, Form] = {}  # by the digest of a function
        copies_schemas = json.dumps(_ODD_SCHEMA) in self._prompt(
            {"name": TOOL_NAME, "parameters": _ODD_SCHEMA}
        )
        needs_no_help = copies_schemas and self._prompt({"name": TOOL_NAME})
        self._has_work = template.samples.shows_tools and not needs_no_help

    def fitted(self, tools: Tools) -> Tools:
        if not self._has_work:
            return tools
        return [tool | {"function": self._fitted(tool["function"])} for tool in tools]

    def _fitted(self, function: Function) -> Function:
        digest = hashlib.sha256(json.dumps(function).encode()).digest()
        form = self._forms.get(digest)
        if form is None:
            if len(self._forms) >= _MOST_REMEMBERED:
                self._forms.clear()
            form = self._forms[digest] = self._find_form(function)
        return form(function)

    def _find_form(self, function: Function) -> Form:
        for form in (_as_sent, _with_defaults):
            if self._is_whole(form(function)):
                return form
        for form in (_schema_in_description, _only_names_and_types, _no_parameters):
            if self._prompt(form(function)):
                return form
        return _as_sent  # and the template says why it refuses

    def _is_whole(self, function: Function) -> bool:
        prompt = self._prompt(function)
        marks = Marks()
        marked_prompt = self._prompt(_marked(function, marks))
        # Some templates skip a property that is named like a keyword, which a mark would disguise.
        return marks.are_in(marked_prompt) and len(prompt) >= len(marks.removed_from(marked_prompt))

    def _prompt(self, function: Function) -> str:
        tool = {"type": "function", "function": function}
        return self._template.sample([QUESTION], [tool], True, {})


def with_tools_described(turns: list[Message], tools: Tools, example: str) -> list[Message]:
    """For a template that shows no tools. Some refuse a system turn, so none is added."""
    lines = ["You can call these tools:"]
    lines += [json.dumps(tool["function"], ensure_ascii=False) for tool in tools]
    lines.append(f"A call has this form: {example}")
    description = "\n".join(lines)
    first, *rest = turns
    if first["role"] in ("system", "developer"):
        return [first | {"content": f"{first['content']}\n\n{description}"}, *rest]
    if first["role"] == "user" and not is_named(first):  # its name would label the description
        return [first | {"content": f"{description}\n\n{first['content']}"}, *rest]
    return [{"role": "user", "content": description}, *turns]


def _marked(schema: Any, marks: Marks) -> Any:
    """With a mark for each property's name, description, allowed value, pattern and bound."""

    def marked_value(value: object) -> object:
        if isinstance(value, str):
            return value.strip() + marks.new() if value.strip() else value
        if value is None:
            return None
        return marks.new_number(str(value) if isinstance(value, int | float) else "")

    if isinstance(schema, list):
        return [_marked(item, marks) for item in schema]
    if not isinstance(schema, dict):
        return schema
    marked = dict(schema)
    for keyword, value in schema.items():
        if keyword in (*_TEXTS, "const") or (keyword in _BOUNDS and value is not False):
            marked[keyword] = marked_value(value)
        elif keyword == "enum" and isinstance(value, list):
            marked[keyword] = [marked_value(item) for item in value]
        elif keyword == "properties" and isinstance(value, dict):
            names = {name: name + marks.new() for name in value}
            marked[keyword] = {names[name]: _marked(value[name], marks) for name in value}
            if isinstance(schema.get("required"), list):
                marked["required"] = [names.get(str(name), name) for name in schema["required"]]
        elif keyword in _BY_NAME and isinstance(value, dict):
            marked[keyword] = {name: _marked(inner, marks) for name, inner in value.items()}
        elif keyword not in _NOT_SCHEMAS:
            marked[keyword] = _marked(value, marks)
    return marked


# The forms of a function, each plainer than the last


def _as_sent(function: Function) -> Function:
    return function


def _with_defaults(function: Function) -> Function:
    """A caller may leave these out, but some templates fail without them."""
    description = function.get("description") or ""
    parameters = function.get("parameters") or _NO_PARAMETERS
    return function | {"description": description, "parameters": parameters}


def _schema_in_description(function: Function) -> Function:
    function = _with_defaults(function)
    schema = json.dumps(function["parameters"], ensure_ascii=False)
    description = f"{function['description']} The JSON schema of its parameters: {schema}"
    return function | {"description": description.lstrip()}


def _only_names_and_types(function: Function) -> Function:
    function = _schema_in_description(function)
    schema = function["parameters"]
    properties = schema.get("properties")
    plain = {
        name: {"type": inner["type"]} if isinstance(inner, dict) and "type" in inner else {}
        for name, inner in (properties.items() if isinstance(properties, dict) else ())
    }
    parameters = {"type": "object", "properties": plain, "required": schema.get("required", [])}
    return function | {"parameters": parameters}


def _no_parameters(function: Function) -> Function:
    return _schema_in_description(function) | {"parameters": _NO_PARAMETERS}
