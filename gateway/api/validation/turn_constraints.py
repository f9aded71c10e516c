"""What a request demands of the model's turn in a conversation: its thought, answer and calls."""

from dataclasses import dataclass, replace

from gateway.api.validation.bodies import bad
from gateway.api.validation.constraints import Constraint
from gateway.api.validation.validator import Validator, blaming
from gateway.text.arguments import argument_types, strict_arguments
from gateway.text.formats import FORCED_CALLS, CallFormat, TaggedCalls
from gateway.text.grammar import GrammarWriter, turn_grammar
from gateway.text.parsing.options import ParseOptions, ToolOptions, Types
from gateway.text.tool_schema import Tool, required_schema
from tidegate.protocol.lark import json_grammar
from tidegate.protocol.sampling import Fallback, GrammarSource


@dataclass(frozen=True, slots=True)
class CallRules:
    """Which tools the model may call in this turn, and how."""

    tools: list[Tool]
    format: CallFormat
    parallel: bool

    @property
    def forced(self) -> bool:
        return self.format == FORCED_CALLS


def call_rules(
    tools: list[Tool], choice: str | dict[str, str], parallel: bool, validator: Validator
) -> CallRules | None:
    """`choice` is "none", "auto", "required" or {"name": ...}."""
    if choice == "none" or (choice == "auto" and not tools):
        return None
    if choice == "auto":
        return CallRules(tools, _own_format(validator), parallel)
    if isinstance(choice, dict):
        named = [tool for tool in tools if tool.name == choice["name"]]
        if not named:
            raise bad("tool_choice", f"the function {choice['name'][:80]!r} is not among the tools")
        return CallRules(named[:1], FORCED_CALLS, parallel=False)
    if not tools:
        raise bad("tool_choice", '"required" needs tools')
    return CallRules(tools, FORCED_CALLS, parallel)


def _own_format(validator: Validator) -> CallFormat:
    codec = validator.codec
    parser = validator.settings.tool_call_parser
    format = codec.formats.calls_for(parser)
    if format and (codec.shows_tools or parser != "auto"):
        return format
    lack = "can't show tools"
    if codec.shows_tools:
        lack = "teaches a call format that this server can't parse"
    raise bad(
        "tool_choice",
        f"this model's chat template {lack}, so \"auto\" can't work without --tool-call-parser; "
        'use "required" or name a function',
    )


def of_turn(
    thinking: ParseOptions, rules: CallRules | None, answer: Constraint, validator: Validator
) -> Constraint:
    """`thinking` says what is to be done about thoughts, and `answer` is the caller's format."""
    if rules and rules.forced:
        # There is no answer then, and so nothing for a format to apply to.
        strict = any(tool.strict for tool in rules.tools)
        schema = required_schema(rules.tools, parallel=rules.parallel)
        answer = Constraint(json_grammar(schema, strict=strict), "tools", exact=True)
    parsing = thinking
    if answer.grammar:
        parsing = replace(parsing, answer_grammar="json" if answer.grammar[0] == "json" else "text")
    if rules:
        with blaming("tools"):
            types = {tool.name: _types(tool, rules.format) for tool in rules.tools}
        parsing = replace(parsing, tools=ToolOptions(rules.format, types, rules.parallel))
    constraint = replace(answer, parsing=parsing if parsing.thoughts or rules else None)

    tools = _tools_in_grammar(rules, answer)
    has_frame = parsing.thoughts or parsing.in_messages
    needs_frame = answer.grammar and has_frame and parsing.start in ("turn", "thought")
    if not tools and not needs_frame:
        return constraint
    param = "tools" if any(tool.strict for tool in tools) else answer.param or "tools"
    writer = GrammarWriter(validator.codec.control_tokens, validator.settings.max_grammar_size)
    with blaming(param):
        only_calls = rules and rules.forced and tools
        grammar = turn_grammar(writer, parsing, None if only_calls else answer.grammar, tools)
    fallback = _fallback(parsing, rules, answer.grammar)
    return replace(constraint, grammar=grammar, param=param, fallback=fallback)


def _types(tool: Tool, format: CallFormat) -> dict[str, Types]:
    if not isinstance(format, TaggedCalls):
        return {}
    if not tool.strict:
        return argument_types(tool)
    return {each.key: each.types for each in strict_arguments(tool, format.after_value)}


def _tools_in_grammar(rules: CallRules | None, answer: Constraint) -> list[Tool]:
    """The tools whose calls need rules of their own."""
    if not rules:
        return []
    strictness = {tool.strict for tool in rules.tools}
    if rules.forced:
        # One schema holds them all, but it is either strict or lenient as a whole.
        return rules.tools if len(strictness) > 1 else []
    return rules.tools if answer.grammar or True in strictness else []


def _fallback(
    parsing: ParseOptions, rules: CallRules | None, answer: GrammarSource | None
) -> Fallback | None:
    """For a backend with no Lark: the answer's grammar alone, unless that would be misread."""
    if answer and (parsing.start == "thought" or (rules and not rules.forced)):
        return None
    return Fallback(answer)
