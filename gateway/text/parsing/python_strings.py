"""Turns a Python string into the inside of a JSON string, as it streams."""

import codecs
import re
from json.encoder import encode_basestring

from gateway.text.parsing.reader import Reader, Reading
from gateway.text.parsing.scanners import Sink, UntilQuote

QUOTES = ('"', "'")

_OPENINGS = re.compile(r"""(?i)(|r|u|b|f|br|rb|fr|rf)["']""")
_PREFIX_LETTERS = frozenset("rubfRUBF")
_BRACES = re.compile(r"\{\{|\}\}")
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


def escaping(sink: Sink) -> Sink:
    """A sink for raw text within a JSON string."""
    return lambda text: sink(encode_basestring(text)[1:-1])


def string_prefix(reader: Reader) -> Reading[str | None]:
    """The letters before the quote, if a string comes next. They are left unread."""
    for length in range(1, 4):
        ahead = yield from reader.peek(length)
        if opening := _OPENINGS.fullmatch(ahead):
            return opening[1].lower()
        if ahead[-1:] not in _PREFIX_LETTERS:
            break
    return None


def read_string(reader: Reader, sink: Sink) -> Reading[bool]:
    """Whether a string came, was whole, and is a known text. JSON's strings are Python's too."""
    prefix = yield from string_prefix(reader)
    if prefix is None:
        return False
    reader.take(len(prefix))
    char = yield from reader.peek()
    quote = char * 3 if (yield from reader.sees(char * 3)) else char
    reader.take(len(quote))
    if "b" not in prefix and "f" not in prefix:
        return (yield from _body(reader, sink, quote, prefix))
    pieces: list[str] = []
    if not (yield from _body(reader, pieces.append, quote, prefix)):
        return False
    text = "".join(pieces)
    if "b" in prefix:
        is_known = text.isascii()  # other bytes are a text only in some encoding
    else:
        is_known = {"{", "}"}.isdisjoint(_BRACES.sub("", text))  # it has no field to fill in
        text = _BRACES.sub(lambda braces: braces[0][0], text)
    if is_known:
        sink(text)
    return is_known


def _body(reader: Reader, sink: Sink, quote: str, prefix: str) -> Reading[bool]:
    add_text = escaping(sink)
    while True:
        text = UntilQuote((quote, "\\"), add_text)
        yield from reader.run(text)
        if text.found == quote:
            return True
        char = yield from reader.peek()
        if not char:
            return False
        if "r" in prefix or ("b" in prefix and char in "uUN"):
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
