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
_TOOL_NAME = re.compile(r"[\w.:/-]*")
_HEADER_STARTS = ("<|", "to=")
_BY_CHANNEL: dict[str, Kind] = {"analysis": "thought", "final": "answer"}
_BY_RECIPIENT: dict[str, Kind] = {"self": "thought", "commentary": "words", "user": "answer"}


class Header(NamedTuple):
    kind: Kind
    function: str = ""  # in Harmony, a message of any kind is a call if it names one
    recipient: str = ""  # Muse's


def missing_header(framing: Framing) -> Header:
    """Text with no header is the answer. Inkling may still call a tool after that."""
    return Header("words" if framing.words_header == framing.answer_header else "answer")


def read_header(reader: Reader, framing: Framing) -> Reading[Header | None]:
    """None at the end. If the model left the header out, the message's text is left unread."""
    may_be_header = yield from _may_be_header(reader, framing)
    reader.rewind()
    if not may_be_header:
        return missing_header(framing)
    while True:
        pieces: list[str] = []
        end = yield from reader.until((*framing.header_ends, *framing.ends), pieces.append)
        text = "".join(pieces).lstrip().removeprefix(framing.start).lstrip()
        if end in framing.header_ends:
            return _meaning(text, end, framing)
        is_cut_name = not end and reader.cut_off and _TOOL_NAME.fullmatch(text)
        if text and not text.startswith(_HEADER_STARTS) and not is_cut_name:
            reader.remember(text + end)
            reader.rewind()
            return missing_header(framing)
        if not end:
            return None


def _may_be_header(reader: Reader, framing: Framing) -> Reading[bool]:
    """Looks no further ahead than it must, so that an answer with no header streams."""
    yield from reader.skip_space()
    if framing == formats.INKLING_FRAMING:
        yield from reader.take_while(_TOOL_NAME)
    for start in _HEADER_STARTS:
        if (yield from reader.sees(start)):
            return True
    return not (yield from reader.peek())


def _meaning(text: str, end: str, framing: Framing) -> Header:
    if framing == formats.INKLING_FRAMING:
        if end == framing.thought_header:
            return Header("thought")
        return Header("call" if framing.call_header.endswith(end) else "words")
    if framing == formats.MUSE_FRAMING:
        addressed = _RECIPIENT.search(text)
        if not addressed:
            return Header("answer")
        return Header(_BY_RECIPIENT.get(addressed[1], "call"), recipient=addressed[1])
    function = _FUNCTION.search(text)
    channel = _CHANNEL.search(text)
    kind = _BY_CHANNEL.get(channel[1], "words") if channel else "answer"
    return Header(kind, function[1] if function else "")
