"""Reads the header of a message, for models whose turn is a row of messages."""

import re
from typing import Literal, NamedTuple

from gateway.text import formats
from gateway.text.formats import Framing
from gateway.text.parsing.reader import Reader, Reading

# "words" may be followed by calls, and an "answer" may not.
Kind = Literal["thought", "words", "answer", "call"]

_FUNCTION = re.compile(r"to=functions\.([^\s<]+)")
_CHANNEL = re.compile(re.escape(formats.CHANNEL) + r"\s*(\w+)")
_RECIPIENT = re.compile(r"to=([^\s<]+)")
_TOOL_NAME = re.compile(r"[\w.:-]*")
_BY_CHANNEL: dict[str, Kind] = {"analysis": "thought", "final": "answer"}
_BY_RECIPIENT: dict[str, Kind] = {"self": "thought", "commentary": "words", "user": "answer"}


class Header(NamedTuple):
    kind: Kind
    function: str = ""  # in Harmony, a message of any kind is a call if it names one


NO_HEADER = Header("answer")


def read_header(reader: Reader, framing: Framing) -> Reading[Header | None]:
    """None at the end. A model that leaves the header out has begun its answer."""
    yield from reader.skip_space()
    if framing == formats.INKLING_FRAMING:
        name = yield from reader.take_while(_TOOL_NAME)
        if name and not (yield from reader.peek()) and not reader.cut_off:
            reader.rewind()
            return NO_HEADER
    if not (yield from reader.peek()):
        return None
    if not ((yield from reader.sees("<|")) or (yield from reader.sees("to="))):
        reader.rewind()
        return NO_HEADER
    reader.taken()
    pieces: list[str] = []
    end = yield from reader.until(framing.header_ends, pieces.append)
    return _meaning("".join(pieces), end, framing) if end else None


def _meaning(text: str, end: str, framing: Framing) -> Header:
    if framing == formats.INKLING_FRAMING:
        if end == framing.thought_header:
            return Header("thought")
        return Header("call" if framing.call_header.endswith(end) else "words")
    if framing == formats.MUSE_FRAMING:
        recipient = _RECIPIENT.search(text)
        return Header(_BY_RECIPIENT.get(recipient[1], "call") if recipient else "answer")
    function = _FUNCTION.search(text)
    channel = _CHANNEL.search(text)
    kind = _BY_CHANNEL.get(channel[1], "words") if channel else "answer"
    return Header(kind, function[1] if function else "")
