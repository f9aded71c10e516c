"""Turns a value that is written as in JSON, in Python or by Gemma into JSON, as it streams."""

import codecs
import math
import re
from dataclasses import dataclass, field
from json.encoder import encode_basestring

import orjson

from gateway.text.parsing.reader import Reader, Reading
from gateway.text.parsing.scanners import Sink, UntilQuote

_KEY = re.compile(r"[^:=,{}<\n]*")
_WORD = re.compile(r"[^,{}\[\]()<\n]*")
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_JSON_WORDS = {"true": "true", "false": "false", "null": "null", "none": "null"}

_QUOTES = ('"', "'")
_STRING_PREFIX = re.compile(r"[rRuUbBfF]*")
# By the character after the backslash: what may follow that in the same escape, and how much.
_HEX = re.compile(r"[0-9a-fA-F]")
_LONG_ESCAPES = {
    "x": (_HEX, 2),
    "u": (_HEX, 4),
    "U": (_HEX, 8),
    "N": (re.compile(r"[{A-Za-z0-9 -]"), 100),
    **dict.fromkeys("0123", (re.compile(r"[0-7]"), 2)),
    **dict.fromkeys("4567", (re.compile(r"[0-7]"), 1)),
}
_SHORT_ESCAPES = frozenset("\n\\'\"abfnrtv")


def _as_json_word(word: str) -> str | None:
    """For a number, a truth value or a null."""
    return word if _NUMBER.fullmatch(word) else _JSON_WORDS.get(word.lower())


def _as_json_number(word: str) -> str | None:
    """For a number that only Python would write so, such as 1_000, 0x1f or .5."""
    try:
        number = float(word) if "." in word else int(word, 0)
        return repr(number) if math.isfinite(number) else None
    except (ValueError, OverflowError):
        return None


def escaping(sink: Sink) -> Sink:
    """A sink for raw text within a JSON string."""
    return lambda text: sink(encode_basestring(text)[1:-1])


@dataclass(slots=True)
class _Group:
    """What is within parentheses. It is held back, since only a comma makes it a tuple."""

    outer_sink: Sink
    pieces: list[str] = field(default_factory=list)
    has_comma: bool = False

    def close(self) -> Sink:
        text = "".join(self.pieces)
        self.outer_sink(text if text and not self.has_comma else f"[{text}]")
        return self.outer_sink


def read_value(
    reader: Reader, sink: Sink, quote: str = "", *, keywords: bool = False
) -> Reading[bool]:
    """Read one value, and say whether it was whole.

    `quote` is around strings in which nothing is escaped. With `keywords`, the outermost brackets
    hold named arguments, whatever their shape.
    """
    closers: list[str] = []  # a list and not recursion, so that any depth is safe
    comma = ""  # is sent only with the next item, since JSON allows none after the last
    groups: list[_Group] = []  # the parentheses that are open within the value
    expects_key = False
    while True:
        yield from reader.skip_space()
        char = yield from reader.peek()
        if closers and char == ",":
            reader.take(1)
            comma = ", "
            expects_key = closers[-1] == "}"
            if closers[-1] == ")":
                groups[-1].has_comma = True
            continue
        if closers and char in ("}", "]", ")"):
            reader.take(1)
            closer = closers.pop()
            if closer == ")":
                sink = groups.pop().close()
            else:
                sink(closer)
            expects_key = False
        elif char == "(" and (closers or not keywords):
            reader.take(1)
            sink(comma)
            groups.append(_Group(sink))
            sink = groups[-1].pieces.append
            closers.append(")")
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
    else:
        prefix = yield from reader.take_while(_STRING_PREFIX)
        if (yield from reader.peek()) in _QUOTES:
            whole = yield from _python_strings(reader, sink, prefix)
        else:
            word = (prefix + (yield from reader.take_while(_KEY if is_key else _WORD))).strip()
            whole = bool(word and (yield from reader.peek()))
            if whole:
                value = None if is_key else _as_json_word(word) or _as_json_number(word)
                sink(value or encode_basestring(word))
    if not whole or not is_key:
        return whole
    if (yield from reader.accept_after_space(":")) or (yield from reader.accept("=")):
        sink(": ")
        return True
    return False


def read_raw_string(reader: Reader, sink: Sink, ends: tuple[str, ...]) -> Reading[bool]:
    sink('"')
    string = UntilQuote(ends, escaping(sink))
    yield from reader.run(string)
    if not string.found:
        return False
    sink('"')
    return True


def _python_strings(reader: Reader, sink: Sink, prefix: str) -> Reading[bool]:
    """Strings in a row, or added up, are one. JSON's strings are Python's too."""
    sink('"')
    while (char := (yield from reader.peek())) in _QUOTES:
        quote = char * 3 if (yield from reader.sees(char * 3)) else char
        reader.take(len(quote))
        if not (yield from _string_body(reader, sink, quote, is_raw="r" in prefix.lower())):
            return False
        yield from reader.accept_after_space("+")
        yield from reader.skip_space()
        prefix = yield from reader.take_while(_STRING_PREFIX)
    sink('"')
    return True


def _string_body(reader: Reader, sink: Sink, quote: str, *, is_raw: bool) -> Reading[bool]:
    add_text = escaping(sink)
    while True:
        text = UntilQuote((quote, "\\"), add_text)
        yield from reader.run(text)
        if text.found == quote:
            return True
        if not (yield from reader.peek()):
            return False
        if is_raw:
            add_text("\\" + reader.take(1))
            continue
        escape = yield from _escape(reader)
        if not (yield from reader.peek()):
            return False
        sink(_escape_as_json(escape))


def _escape(reader: Reader) -> Reading[str]:
    """What follows a backslash."""
    escape = reader.take(1)
    if escape in _LONG_ESCAPES:
        characters, most = _LONG_ESCAPES[escape]
        while len(escape) <= most and characters.match((yield from reader.peek())):
            escape += reader.take(1)
        if escape.startswith("N{") and (yield from reader.accept("}")):
            escape += "}"
    return escape


def _escape_as_json(escape: str) -> str:
    """One that Python doesn't know stays as it is, with its backslash."""
    text = "\\" + escape
    if escape[0] in _SHORT_ESCAPES or escape[0] in _LONG_ESCAPES:
        try:
            text = codecs.decode(text, "unicode_escape")
            text.encode()
        except UnicodeEncodeError:  # half of a surrogate pair, which JSON joins with the other
            return f"\\u{ord(text):04x}"
        except UnicodeDecodeError:
            pass
    return encode_basestring(text)[1:-1]


def as_json(text: str) -> str | None:
    """For anything but a string. Some templates teach Python's spelling."""
    if not text.startswith(("{", "[")):
        word = _as_json_word(text)
        return word if word and _is_json(word) else None  # 1e999 is no number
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
