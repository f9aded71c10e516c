"""Turns a value that is written as in JSON, in Python or by Gemma into JSON, as it streams."""

import re
from json.encoder import encode_basestring

import orjson

from gateway.text.parsing.options import Types
from gateway.text.parsing.reader import Reader, Reading
from gateway.text.parsing.scanners import Sink, UntilQuote

_KEY = re.compile(r"[^:=,{}<\n]*")
_WORD = re.compile(r"[^,{}\[\]()<\n]*")
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_JSON_WORDS = {"true": "true", "false": "false", "null": "null", "none": "null"}
_TYPE_BY_INITIAL = {"{": "object", "[": "array", "t": "boolean", "f": "boolean", "n": "null"}
_JSON_ESCAPES = frozenset('"\\/bfnrtu')
_OTHER_ESCAPES = {"'": "'", "x": "\\u00"}


def _as_json_word(word: str) -> str | None:
    """For a number, a truth value or a null."""
    return word if _NUMBER.fullmatch(word) else _JSON_WORDS.get(word.lower())


def _escaping(sink: Sink) -> Sink:
    """A sink for raw text within a JSON string."""
    return lambda text: sink(encode_basestring(text)[1:-1])


def read_value(
    reader: Reader, sink: Sink, quote: str = "", *, keywords: bool = False
) -> Reading[bool]:
    """Read one value, and say whether it was whole.

    `quote` is around strings in which nothing is escaped. With `keywords`, the outermost brackets
    hold named arguments, whatever their shape.
    """
    closers: list[str] = []  # a list and not recursion, so that any depth is safe
    comma = ""  # is sent only with the next item, since JSON allows none after the last
    expects_key = False
    while True:
        yield from reader.skip_space()
        char = yield from reader.peek()
        if closers and char == ",":
            reader.take(1)
            comma = ", "
            expects_key = closers[-1] == "}"
            continue
        if closers and char in ("}", "]", ")"):
            reader.take(1)
            sink(closers.pop())
            expects_key = False
        elif char in ("{", "[", "("):
            reader.take(1)
            expects_key = char == "{" or (keywords and not closers)
            sink(comma + ("{" if expects_key else "["))
            closers.append("}" if expects_key else "]")
        else:
            sink(comma)
            if not (yield from _key_or_scalar(reader, sink, quote, is_key=expects_key)):
                return False
            expects_key = False
        comma = ""
        if not closers:
            return True


def _key_or_scalar(reader: Reader, sink: Sink, quote: str, *, is_key: bool) -> Reading[bool]:
    if quote and (yield from reader.accept(quote)):
        whole = yield from read_raw_string(reader, sink, (quote,))
    elif (yield from reader.peek()) in ('"', "'"):
        whole = yield from _escaped_string(reader, sink)
    else:
        word = (yield from reader.take_while(_KEY if is_key else _WORD)).strip()
        whole = bool(word and (yield from reader.peek()))
        if whole:
            sink((not is_key and _as_json_word(word)) or encode_basestring(word))
    if not whole or not is_key:
        return whole
    if (yield from reader.accept_after_space(":")) or (yield from reader.accept("=")):
        sink(": ")
        return True
    return False


def read_raw_string(reader: Reader, sink: Sink, ends: tuple[str, ...]) -> Reading[bool]:
    sink('"')
    string = UntilQuote(ends, _escaping(sink))
    yield from reader.run(string)
    if not string.found:
        return False
    sink('"')
    return True


def _escaped_string(reader: Reader, sink: Sink) -> Reading[bool]:
    quote = reader.take(1)
    add_raw = _escaping(sink)
    sink('"')
    while True:
        found = yield from reader.until((quote, "\\"), add_raw)
        if found == quote:
            sink('"')
            return True
        char = yield from reader.peek()
        if not char:
            return False
        if char in _JSON_ESCAPES:
            sink("\\" + reader.take(1))
        elif char in _OTHER_ESCAPES:
            sink(_OTHER_ESCAPES[reader.take(1)])
        else:
            add_raw("\\")


def as_typed_json(text: str, types: Types) -> str:
    """The JSON for an argument's text. It is a string, unless it reads as a value of its types."""
    value = _as_json(text.strip())
    if value is None:
        return encode_basestring(text)
    if "string" not in types:
        return value
    kind = _TYPE_BY_INITIAL.get(value[0], "integer" if value.lstrip("-").isdigit() else "number")
    fits = kind in types or (kind == "integer" and "number" in types)
    return value if fits else encode_basestring(text)


def _as_json(text: str) -> str | None:
    """For anything but a string. Some templates teach Python's spelling."""
    if not text.startswith(("{", "[")):
        return _as_json_word(text)
    if _is_json(text):
        return text
    reader = Reader()
    reader.feed(text)
    reader.ended = True
    pieces: list[str] = []
    next(read_value(reader, pieces.append), None)
    value = "".join(pieces)
    return value if _is_json(value) and not reader.take_rest() else None


def _is_json(text: str) -> bool:
    try:
        orjson.loads(text)
    except ValueError:
        return False
    return True
