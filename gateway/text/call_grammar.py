"""The grammar of tool calls in each format. A strict tool's arguments fit its schema."""

from gateway.text import formats
from gateway.text.arguments import Argument, standalone, strict_arguments
from gateway.text.formats import HarmonyCalls, JsonCalls, LiteralCalls, NamedCalls, TaggedCalls
from gateway.text.grammar_writer import GAP, GrammarWriter
from gateway.text.parsing.options import ToolOptions
from gateway.text.tool_schema import Schema, Tool, arguments_schema, call_schema
from tidegate.protocol.lark import quoted

_ANY_OBJECT = {"type": "object"}


def calls_after_tag(writer: GrammarWriter, options: ToolOptions, tools: list[Tool]) -> str:
    """All of a turn's calls, less the tag that opens the first."""
    format = options.format
    call = writer.one_of(_call(writer, format, tool) for tool in tools)
    close = f"{GAP} {writer.markup(format.close)}" if format.close else ""
    if isinstance(format, JsonCalls) and format.listed:
        calls = _repeated(call, f'"," {GAP}', options.parallel)
        return f'{GAP} "[" {calls} "]"'
    if isinstance(format, LiteralCalls) and format.listed:
        calls = _repeated(call, "GAP", options.parallel)
        return f"{calls} {close}"
    if isinstance(format, HarmonyCalls) or (isinstance(format, JsonCalls) and format.bare):
        return call  # these models end their turn with a call
    between = f"{GAP} {writer.markup(format.open)}"
    return _repeated(f"{call} {close}", between, options.parallel)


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
    header = f"({recipient} {channel} | {channel} {recipient}) {json_marker(writer)}"
    return f"{header} {writer.markup(formats.MESSAGE)} {writer.json(schema)}"


def json_marker(writer: GrammarWriter) -> str:
    """What a Harmony header may say of a message in JSON."""
    return f'(" " {writer.markup(formats.CONSTRAIN)}? "json")?'


def _tagged_call(writer: GrammarWriter, format: TaggedCalls, tool: Tool, schema: Schema) -> str:
    def tagged(key: str, value: str) -> str:
        before_value = f"{GAP} {writer.markup(format.before_value)}" if format.before_value else ""
        return writer.rule(f"{GAP} {writer.markup(format.before_key)} {key} {before_value} {value}")

    any_value = writer.until(format.after_value)
    if tool.strict:
        pieces = []
        for argument in strict_arguments(tool, format.after_value):
            key = f"{quoted(argument.key)} {writer.markup(format.after_key)}"
            piece = tagged(key, _tagged_value(writer, format, argument, schema))
            pieces.append(piece if argument.required else f"{piece}?")
    else:
        pieces = [tagged(rf"/[^<>\n]+/ {writer.markup(format.after_key)}", any_value) + "*"]
    if format.after_arguments:
        pieces += [GAP, writer.markup(format.after_arguments)]
    name = quoted(format.before_name + tool.name + format.after_name)
    return " ".join([GAP, name, *pieces])


def _tagged_value(
    writer: GrammarWriter, format: TaggedCalls, argument: Argument, document: Schema
) -> str:
    """With its closing tag."""
    plain = argument.plain
    end = writer.markup(format.after_value)
    if not plain:
        value = writer.json(standalone(argument.schema, document))
        return f"{writer.markup(format.padding)} {value} {GAP} {end}"
    if plain.options is None:
        return writer.until(format.after_value)
    options = [*plain.options, "null", "None"] if plain.nullable else plain.options
    padded = [quoted(format.padding + option + format.padding) for option in options]
    return f"{writer.one_of(padded)} {end}"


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
