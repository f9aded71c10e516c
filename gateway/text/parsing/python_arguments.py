"""Turns a Python call's keyword arguments into JSON.

An argument that is a string streams. Any other is sent once it is whole, since its start doesn't
tell what it is: a brace may open a set, and a number may open a product.
"""

import re
from json.encoder import encode_basestring

from gateway.text.parsing.literals import is_json
from gateway.text.parsing.python_strings import QUOTES, read_string, string_prefix
from gateway.text.parsing.python_values import python_as_json
from gateway.text.parsing.reader import Reader, Reading
from gateway.text.parsing.scanners import Sink

_KEY = re.compile(r"""[^:=,()\[\]{}<\n#*"']*""")
_WORD = re.compile(r"[\w.]*")
_COMMENT = re.compile(r"[^\n]*")
_COMMENT_BEFORE_A_TAG = re.compile(r"[^\n<]*")


def read_arguments(reader: Reader, sink: Sink) -> Reading[bool]:
    """Read `(key=value, ...)`. If that has no meaning in JSON, the object stays open."""
    reader.take(1)
    sink("{")
    keys: set[str] = set()
    while True:
        yield from skip_comments(reader)
        if (yield from reader.accept(")")):
            sink("}")
            return True
        key = yield from _key(reader)
        if key is None or key in keys:
            return False
        sink(f"{', ' if keys else ''}{key}: ")
        keys.add(key)
        yield from skip_comments(reader)
        is_string = (yield from string_prefix(reader)) is not None
        if not (yield from (_strings if is_string else _other_value)(reader, sink)):
            return False
        yield from reader.accept(",")


def skip_comments(reader: Reader, *, up_to_tag: bool = False) -> Reading[None]:
    """And white space."""
    while True:
        if (yield from reader.accept_after_space("#")):
            yield from reader.take_while(_COMMENT_BEFORE_A_TAG if up_to_tag else _COMMENT)
        elif not (yield from reader.accept("\\\n")):
            return


def _key(reader: Reader) -> Reading[str | None]:
    """As a JSON string. One that is no identifier may be in quotes."""
    if (yield from reader.peek()) in QUOTES:
        key = yield from _whole_string(reader)
    else:
        word = (yield from reader.take_while(_KEY)).strip()
        key = encode_basestring(word) if word else None
    is_assigned = (yield from reader.accept_after_space("=")) or (yield from reader.accept(":"))
    return key if is_assigned else None


def _strings(reader: Reader, sink: Sink) -> Reading[bool]:
    """Strings in a row, or added up, are one."""
    sink('"')
    while (yield from read_string(reader, sink)):
        yield from skip_comments(reader)
        if (yield from reader.peek()) in (",", ")"):
            sink('"')
            return True
        yield from reader.accept("+")
        yield from skip_comments(reader)
    return False


def _other_value(reader: Reader, sink: Sink) -> Reading[bool]:
    """Its strings are respelled as JSON's, which Python reads too, and its comments left out."""
    pieces = []
    depth = 0
    while (char := (yield from reader.peek())) not in (",", ")") or depth > 0:
        if char in ("", "<"):
            return False
        if (yield from string_prefix(reader)) is not None:
            string = yield from _whole_string(reader)
            if string is None:
                return False
            pieces.append(string)
        elif char in "#\n" or (yield from reader.sees("\\\n")):
            yield from skip_comments(reader)
            pieces.append(" ")
        else:
            pieces.append((yield from reader.take_while(_WORD)) or reader.take(1))
            depth += (char in "([{") - (char in ")]}")
    source = "".join(pieces).strip()
    value = source if is_json(source) else python_as_json(source)
    if value:
        sink(value)
    return bool(value)


def _whole_string(reader: Reader) -> Reading[str | None]:
    pieces: list[str] = []
    is_whole = yield from read_string(reader, pieces.append)
    return f'"{"".join(pieces)}"' if is_whole else None
