"""Turns a value that is written as in JSON, or loosely as by Gemma, into JSON as it streams."""

import math
import re
from json.encoder import encode_basestring

import orjson

from gateway.text.parsing.python_strings import escaping, read_string, string_prefix
from gateway.text.parsing.python_values import python_as_json
from gateway.text.parsing.reader import Reader, Reading
from gateway.text.parsing.scanners import Sink, UntilQuote

_KEY = re.compile(r"[^:=,{}<\n]*")
_WORD = re.compile(r"[^,{}\[\]()<\n]*")
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_JSON_WORDS = {"true": "true", "false": "false", "null": "null", "none": "null"}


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


def read_value(reader: Reader, sink: Sink, quote: str = "") -> Reading[bool]:
    """Read one value, and say whether it was whole. A malformed one gives malformed JSON.

    `quote` is around strings in which nothing is escaped.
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
        if closers and char in ("}", "]"):
            reader.take(1)
            sink(closers.pop())
            expects_key = False
        elif char in ("{", "["):
            reader.take(1)
            expects_key = char == "{"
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
    elif (yield from string_prefix(reader)) is not None:
        sink('"')
        whole = yield from read_string(reader, sink)
        sink('"' if whole else "")
    else:
        word = (yield from reader.take_while(_KEY if is_key else _WORD)).strip()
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


def as_json(text: str) -> str | None:
    """For anything but a string. Some templates teach Python's spelling."""
    if not text.startswith(("{", "[")):
        word = _as_json_word(text)
        return word if word and is_json(word) else None  # 1e999 is no number
    if is_json(text):
        return text
    reader = Reader()
    reader.feed(text)
    reader.ended = True
    pieces: list[str] = []
    next(read_value(reader, pieces.append), None)
    value = "".join(pieces)
    return value if is_json(value) and not reader.take_rest() else python_as_json(text)


def is_json(text: str) -> bool:
    try:
        orjson.loads(text)
    except ValueError:
        return False
    return True
