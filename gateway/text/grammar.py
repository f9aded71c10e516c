"""The Lark grammar of a model's whole turn: a free thought, and then an answer or calls.

Each format of calls has a rule here. A strict tool's arguments fit its schema.
"""

import re
from collections.abc import Iterable

from gateway.text import formats
from gateway.text.arguments import Argument, standalone, strict_arguments
from gateway.text.errors import TextError
from gateway.text.formats import (
    Framing,
    HarmonyCalls,
    JsonCalls,
    LiteralCalls,
    NamedCalls,
    TaggedCalls,
)
from gateway.text.interruption import stop_if_asked
from gateway.text.parsing.options import ParseOptions, ToolOptions
from gateway.text.tool_schema import Schema, Tool, arguments_schema, call_schema
from tidegate.protocol.lark import NO_FORCING, as_expression, json_grammar, quoted
from tidegate.protocol.sampling import GrammarSource

GAP = "GAP?"  # a little white space
TEXT = "TEXT"
TEXT_BUT_NO_OBJECT = "TEXT_BUT_NO_OBJECT"  # it doesn't begin with a brace

_TERMINALS = r"""GAP: /[ \n]{1,2}/
TEXT: /(?s:.+)/
UP_TO_LINE_START: /(?s:.*)\n[ \t\r]*/ | /[ \t\r]+/
TEXT_BUT_NO_OBJECT: /[ \t\r\n]+/ | /[ \t\r\n]*[^{ \t\r\n](?s:.*)/
"""
_TAG = re.compile(rf"({formats.DSML}|<(?!/?{formats.DSML})[^<>]+>|\[[^\[\]]+\])")
_ANY_OBJECT = {"type": "object"}


class GrammarWriter:
    """Writes rule by rule. Each method returns an expression for use in later rules."""

    def __init__(self, control_tokens: dict[str, int], max_length: int) -> None:
        self._control_tokens = control_tokens
        self._max_length = max_length
        self._length = 0
        self._rules: dict[tuple[str, str], str] = {}  # names, by options and right side
        self._terminals: dict[str, str] = {}  # names, by right side

    def finish(self, start: str) -> str:
        rules = [f"{name}{options}: {body}\n" for (options, body), name in self._rules.items()]
        rules += [f"{name}: {body}\n" for body, name in self._terminals.items()]
        return f"{NO_FORCING}start: {start}\n{''.join(rules)}{_TERMINALS}"

    def rule(self, body: str, options: str = "") -> str:
        """Raises TextError as soon as the grammar is too long."""
        stop_if_asked()
        self._length += 0 if (options, body) in self._rules else len(body)
        if self._length > self._max_length:
            raise TextError(f"the grammar is longer than the limit of {self._max_length}")
        return self._rules.setdefault((options, body), f"rule{len(self._rules)}")

    def one_of(self, alternatives: Iterable[str]) -> str:
        return self.rule(" | ".join(alternatives))

    def json(self, schema: Schema, *, strict: bool = True) -> str:
        return self.rule(as_expression(json_grammar(schema, strict=strict)))

    def markup(self, text: str) -> str:
        """A format's own text, in which a tag is its token if the model has one."""
        pieces = []
        for piece in filter(None, _TAG.split(text)):
            token = self._control_tokens.get(piece)
            pieces.append(quoted(piece) if token is None else f"<[{token}]>")
        return " ".join(pieces)

    def until(self, tag: str, text: str = TEXT) -> str:
        """Some text and then `tag`. The parser can't tell a tag's token from its spelling."""
        spelled = self.rule(f"{text}? {quoted(tag)}", "[lazy]")
        lead, token, rest = self.markup(tag).partition("<[")
        if not token:
            return spelled
        before = f"{text}?"
        if lead:  # it must be one terminal with the text, which would otherwise swallow it
            before = self._terminals.setdefault(f"{before} {lead}", f"LEAD{len(self._terminals)}")
        return self.one_of([spelled, f"{before} {token}{rest}"])


def turn_grammar(
    writer: GrammarWriter, options: ParseOptions, answer: GrammarSource | None, tools: list[Tool]
) -> GrammarSource:
    """Without `answer`, the answer is free. `tools` may be called instead. Raises TextError."""
    body = _body(writer, options, answer, tools)
    if options.framing and options.start != "answer":
        start = _messages(writer, options, options.framing, body, tools)
    else:
        start = f"{_thought(writer, options)} {body}"
    return "grammar", writer.finish(start)


def _thought(writer: GrammarWriter, options: ParseOptions) -> str:
    format = options.thoughts
    if not format or options.start in ("after_thought", "answer"):
        return ""
    if options.start == "thought":
        return writer.until(format.close)
    return f"({writer.until(format.open, text='GAP')} {writer.until(format.close)})?"


def _body(
    writer: GrammarWriter, options: ParseOptions, answer: GrammarSource | None, tools: list[Tool]
) -> str:
    """All that follows the thought, but for calls that are messages of their own."""
    alternatives = []
    if answer:
        try:
            rule = writer.rule(as_expression(answer))
        except ValueError as error:
            raise TextError(f"the grammar is unusable: {error}") from None
        alternatives.append(f"{GAP} {rule}" if answer[0] == "json" else rule)
    if not options.tools or not tools or options.tools.format.framing:
        return writer.one_of(alternatives or [f"{TEXT}?"])

    format = options.tools.format
    calls = writer.rule(_calls_after_tag(writer, options.tools, tools))
    if format == formats.FORCED_CALLS:
        return calls
    bare = isinstance(format, JsonCalls) and format.bare
    if bare:
        alternatives.append(f"{GAP} {calls}" if answer else calls)
    if answer:
        alternatives.append(f"{writer.until(format.open, text='GAP')} {calls} {GAP}")
    else:
        text = TEXT_BUT_NO_OBJECT if bare else TEXT
        alternatives += [f"{text}?", f"{writer.until(format.open, text)} {calls} {GAP}"]
        if isinstance(format, TaggedCalls) and format.before_name:
            alternatives.append(_calls_without_tag(writer, options.tools, tools, calls))
    return writer.one_of(alternatives)


def _messages(
    writer: GrammarWriter, options: ParseOptions, framing: Framing, body: str, tools: list[Tool]
) -> str:
    text = writer.until(framing.ends[0])

    def whole_message(header: str) -> str:
        return f"{writer.markup(header)} {text} {writer.markup(framing.start)}"

    header = writer.markup(framing.answer_header)
    if framing == formats.HARMONY_FRAMING:
        final = writer.markup(f"{formats.CHANNEL}final")
        header = f"{final} {_json_marker(writer)} {writer.markup(formats.MESSAGE)}"
    if framing.closes_last:
        body = f"{body} {writer.markup(framing.ends[0])}" if options.answer_grammar else text
    alternatives = [f"{header} {body}"]
    if options.tools and options.tools.format.framing:
        preamble = "" if options.answer_grammar else f"({whole_message(framing.words_header)})?"
        alternatives.append(f"{preamble} {_call_messages(writer, options.tools, framing, tools)}")
    # If thoughts aren't parsed, one would become a part of the answer.
    may_think = options.thoughts or not options.answer_grammar
    thought = f"({whole_message(framing.thought_header)})?" if may_think else ""
    return f"{thought} {writer.one_of(alternatives)}"


def _call_messages(
    writer: GrammarWriter, options: ToolOptions, framing: Framing, tools: list[Tool]
) -> str:
    format = options.format
    if isinstance(format, HarmonyCalls):  # its model ends its turn with a call
        return writer.one_of(_call(writer, format, tool) for tool in tools)

    def message(tool: Tool) -> str:
        before_name, _, after_name = map(writer.markup, framing.call_header.partition("{name}"))
        call = _call(writer, format, tool)
        if isinstance(format, TaggedCalls):
            opening = f"{writer.markup(format.open)} {GAP} {writer.markup(format.before_name)}"
            call = f"{opening} {call} {GAP} {writer.markup(format.close)}"
        return f"{before_name} {quoted(tool.name)} {after_name} {call}"

    one = writer.one_of(map(message, tools))
    calls = _repeated(one, writer.markup(framing.between), options.parallel)
    return f"{calls} {writer.markup(framing.ends[0])}" if framing.closes_last else calls


def _calls_after_tag(writer: GrammarWriter, options: ToolOptions, tools: list[Tool]) -> str:
    """All of a turn's calls, less the tag that opens the first."""
    format = options.format
    call = writer.one_of(_call(writer, format, tool) for tool in tools)
    close = f"{GAP} {writer.markup(format.close)}" if format.close else ""
    if isinstance(format, TaggedCalls):
        call = f"{GAP} {writer.markup(format.before_name)} {call}"
        if format.listed:
            return f"{_repeated(call, '', options.parallel)} {close}"
    if isinstance(format, JsonCalls) and format.listed:
        calls = _repeated(call, f'"," {GAP}', options.parallel)
        return f'{GAP} "[" {calls} "]"'
    if isinstance(format, LiteralCalls) and format.in_list:
        calls = _repeated(call, quoted(format.comma), options.parallel)
        return f'"[" {calls} "]" {close}'
    if isinstance(format, LiteralCalls) and format.listed:
        calls = _repeated(call, "GAP", options.parallel)
        return f"{calls} {close}"
    if isinstance(format, JsonCalls) and format.bare:
        return call  # these models end their turn with a call
    between = f"{GAP} {writer.markup(format.open)}"
    return _repeated(f"{call} {close}", between, options.parallel)


def _calls_without_tag(
    writer: GrammarWriter, options: ToolOptions, tools: list[Tool], later_calls: str
) -> str:
    """The parser takes a call whose opening tag was forgotten, so that must fit its schema too."""
    format = options.format
    assert isinstance(format, TaggedCalls)
    call = writer.one_of(_call(writer, format, tool) for tool in tools)
    opening = writer.until(format.before_name, text="UP_TO_LINE_START")
    between = f"{GAP} {writer.markup(format.before_name)}"
    calls = _repeated(call, between, options.parallel and format.listed)
    first = f"{opening} {calls} ({GAP} {writer.markup(format.close)})?"
    later = f"({GAP} {writer.markup(format.open)} {later_calls})?" if options.parallel else ""
    return f"{first} {later} {GAP}"


def _repeated(call: str, between: str, parallel: bool) -> str:
    return f"{call} ({between} {call})*" if parallel else call


def _call(writer: GrammarWriter, format: formats.CallFormat, tool: Tool) -> str:
    # A forced call is held to its schema as far as possible, even if its tool isn't strict.
    enforced = tool.strict or format == formats.FORCED_CALLS
    schema = arguments_schema(tool) if enforced else _ANY_OBJECT
    match format:
        case JsonCalls():
            return _json_call(writer, format, tool, schema)
        case NamedCalls():
            before_arguments = writer.markup(format.before_arguments)
            id = f"({writer.markup(format.before_id)} /[A-Za-z0-9]{{9}}/)?"
            return f"{quoted(tool.name)} {id} {before_arguments} {writer.json(schema)}"
        case TaggedCalls():
            return _tagged_call(writer, format, tool, schema)
        case LiteralCalls():
            return _literal_call(writer, format, tool, schema)
    return _harmony_call(writer, tool, schema)


def _json_call(writer: GrammarWriter, format: JsonCalls, tool: Tool, schema: Schema) -> str:
    call = call_schema(tool.name, schema, format.arguments_key)
    if format.listed and format.open:
        call["properties"]["id"] = {"type": "string", "maxLength": 9}
    gap = GAP if format.close else ""
    return f"{gap} {writer.json(call, strict=tool.strict or schema is _ANY_OBJECT)}"


def _harmony_call(writer: GrammarWriter, tool: Tool, schema: Schema) -> str:
    """The template puts the recipient before the channel, and the model often puts it after."""
    recipient = quoted(f" to=functions.{tool.name}")
    channel = writer.markup(f"{formats.CHANNEL}commentary")
    header = f"({recipient} {channel} | {channel} {recipient}) {_json_marker(writer)}"
    return f"{header} {writer.markup(formats.MESSAGE)} {writer.json(schema)}"


def _json_marker(writer: GrammarWriter) -> str:
    """What a Harmony header may say of a message in JSON."""
    return f'(" " {writer.markup(formats.CONSTRAIN)}? "json")?'


def _tagged_call(writer: GrammarWriter, format: TaggedCalls, tool: Tool, schema: Schema) -> str:
    """From its name on."""

    def tagged(key: str, value: str) -> str:
        before_value = f"{GAP} {writer.markup(format.before_value)}" if format.before_value else ""
        return writer.rule(f"{GAP} {writer.markup(format.before_key)} {key} {before_value} {value}")

    any_value = _bare_value(writer, format)
    if format.type_marks:
        any_value = f"{writer.one_of(map(quoted, format.type_marks))} {any_value}"
    if tool.strict:
        pieces = []
        for argument in strict_arguments(tool, format.after_value):
            key = f"{quoted(argument.key)} {writer.markup(format.after_key)}"
            piece = tagged(key, _tagged_value(writer, format, argument, schema))
            pieces.append(piece if argument.required else f"{piece}?")
    else:
        pieces = [tagged(rf'/[^<>\n"]+/ {writer.markup(format.after_key)}', any_value) + "*"]
    if format.after_arguments:
        pieces += [GAP, writer.markup(format.after_arguments)]
    return " ".join([quoted(tool.name + format.after_name), *pieces])


def _bare_value(writer: GrammarWriter, format: TaggedCalls) -> str:
    """Any text, and its closing tag."""
    value = writer.one_of(map(writer.until, format.strict_value_ends))
    return f"{writer.markup(format.padding)} {value}"


def _tagged_value(
    writer: GrammarWriter, format: TaggedCalls, argument: Argument, document: Schema
) -> str:
    """With its closing tag."""
    plain = argument.plain
    end = writer.markup(format.after_value)
    as_string, as_json = map(writer.markup, format.type_marks or ("", ""))

    def one_of(options: Iterable[str]) -> str:
        padded = [quoted(format.padding + option + format.padding) for option in options]
        return f"{writer.one_of(padded)} {end}"

    if not plain:
        value = writer.json(standalone(argument.schema, document))
        return f"{as_json} {writer.markup(format.padding)} {value} {GAP} {end}"
    string = _bare_value(writer, format) if plain.options is None else one_of(plain.options)
    alternatives = [f"{as_string} {string}"]
    # With no mark, any text may be a null already.
    if plain.nullable and (format.type_marks or plain.options is not None):
        alternatives.append(f"{as_json} {one_of(['null', 'None'])}")
    return writer.one_of(alternatives)


def _literal_call(writer: GrammarWriter, format: LiteralCalls, tool: Tool, schema: Schema) -> str:
    opening = quoted(format.before_name + tool.name + format.brackets[0])
    if not tool.strict:
        return f"{opening} {_any_literal_arguments(writer, format)} {quoted(format.brackets[1])}"
    arguments = strict_arguments(tool, format.quote)
    if format.sorts_keys:
        arguments.sort(key=lambda argument: argument.key.lower())
    # From the last argument back: what may follow an argument, and what may come first.
    following = ""
    first = '""'
    for argument in reversed(arguments):
        key = argument.key if argument.key.isidentifier() else quoted(argument.key)
        value = _literal_value(writer, format, argument, schema)
        item = writer.rule(f"{quoted(key + format.assign)} {value}")
        if argument.required:
            first = writer.rule(f"{item} {following}")
            following = writer.rule(f"{quoted(format.comma)} {first}")
        else:
            first = writer.one_of([f"{item} {following}", first])
            following = writer.rule(f"({quoted(format.comma)} {item})? {following}")
    return f"{opening} {first} {quoted(format.brackets[1])}"


def _literal_value(
    writer: GrammarWriter, format: LiteralCalls, argument: Argument, document: Schema
) -> str:
    plain = argument.plain
    if not plain:
        return writer.json(standalone(argument.schema, document))
    quote = writer.markup(format.quote)
    if plain.options is None:
        string = f"{quote} {writer.until(format.quote)}"
    else:
        string = f"{quote} {writer.one_of(map(quoted, plain.options))} {quote}"
    return writer.one_of([string, '"null"']) if plain.nullable else string


def _any_literal_arguments(writer: GrammarWriter, format: LiteralCalls) -> str:
    value = writer.json({})
    if format.quote:
        string = f"{writer.markup(format.quote)} {writer.until(format.quote)}"
        value = writer.one_of([string, value])
    item = writer.rule(f"/[A-Za-z0-9_.-]+/ {quoted(format.assign)} {value}")
    return f"({_repeated(item, quoted(format.comma), parallel=True)})?"
