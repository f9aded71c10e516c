"""A reader for each syntax of calls but that of tags, which is in tagged_calls.py.

Arguments in JSON are passed on as the model wrote them. Others are turned into JSON as they stream.
"""

import json
import re
from abc import ABC, abstractmethod

from gateway.text.event_buffer import EventBuffer
from gateway.text.formats import JsonCalls, LiteralCalls, NamedCalls
from gateway.text.parsing.literals import is_json, read_value
from gateway.text.parsing.options import ToolOptions
from gateway.text.parsing.python_arguments import read_arguments, skip_comments
from gateway.text.parsing.reader import Reader, Reading
from gateway.text.parsing.scanners import Sink, discard

_NAME = re.compile(r'[^\n<>\[{("]*')
_SEPARATORS = re.compile(r"[;, \t\r\n]*")
_STRING_BODY = re.compile(r'[^"\\]*')
_ID = re.compile(r"\w*")


class CallReader(ABC):
    """Text that may be a call is held until it has shown a known name and the start of its
    arguments. From then on it is a call, and the arguments stream.

    The reader remembers the text that it has read. A call's own syntax is forgotten as the call
    ends, so what `reader.taken()` still has afterwards was no call, and belongs to the answer.
    """

    def __init__(self, tools: ToolOptions, reader: Reader, buffer: EventBuffer) -> None:
        self.tools = tools
        self.reader = reader
        self._buffer = buffer

    @abstractmethod
    def read(self) -> Reading[bool]:
        """Read what follows the format's opening tag, and say whether it held a call."""

    def known_name(self) -> Reading[str | None]:
        name = (yield from self.reader.take_while(_NAME)).strip()
        if name in self.tools.types:
            return name
        # Muse Glimmer's template shows each tool as a namespace too, which invites `get.get`.
        namespace, _, name = name.partition(".")
        return name if name == namespace and name in self.tools.types else None

    def begin_call(self, name: str) -> Sink:
        """Returns the sink for its arguments."""
        if self._buffer.calls and not self.tools.parallel:
            return discard
        self._buffer.begin_call(name)
        return self._buffer.add_to_section


class JsonCallReader(CallReader):
    """Reads `{"name": "f", "arguments": {...}}`: one between tags, several in a row, or a list."""

    def read(self) -> Reading[bool]:
        format = self.tools.format
        assert isinstance(format, JsonCalls)
        if format.listed:
            return (yield from self.call_list())
        if not format.close:
            return (yield from self._calls_in_a_row(needs_arguments=not format.framing))
        if not (yield from self._call(needs_arguments=False)):
            return False
        yield from self.reader.accept_closing(format.close)
        self.reader.taken()
        return True

    def call_list(self) -> Reading[bool]:
        reader = self.reader
        if not (yield from reader.accept_after_space("[")):
            return False
        found = yield from self._calls_in_a_row(needs_arguments=False)
        if found and (yield from reader.accept("]")):
            reader.taken()
        return found

    def _calls_in_a_row(self, *, needs_arguments: bool) -> Reading[bool]:
        reader = self.reader
        found = False
        while (yield from self._call(needs_arguments=needs_arguments)):
            found = True
            yield from reader.take_while(_SEPARATORS)
            if (yield from reader.peek()) in ("", "<"):
                reader.taken()
        return found

    def _call(self, *, needs_arguments: bool) -> Reading[bool]:
        """With no tag around it, an object that has only a name is as likely a plain answer."""
        reader = self.reader
        name: str | None = None
        arguments: str | None = None
        if not (yield from reader.accept_after_space("{")):
            return False
        while True:
            key = yield from self._string()
            if key is None or not (yield from reader.accept_after_space(":")):
                return False
            yield from reader.skip_space()
            if key in ("arguments", "parameters", "args"):
                if name is not None and (yield from reader.sees("{")):
                    yield from self._stream_call(name)
                    return True
                arguments = yield from self._whole_arguments()
                if arguments is None:
                    return False
            elif key == "name":
                name = yield from self._string()
                if name not in self.tools.types:
                    return False
            elif key not in ("type", "id") or (yield from self._string()) is None:
                return False
            if not (yield from reader.accept_after_space(",")):
                break
        if name is None or (arguments is None and needs_arguments):
            return False
        if not (yield from reader.accept("}")):
            return False
        self.begin_call(name)(arguments or "{}")
        reader.taken()
        return True

    def _stream_call(self, name: str) -> Reading[None]:
        reader = self.reader
        if (yield from reader.brackets(self.begin_call(name))):
            if (yield from reader.accept_after_space(",")):
                # The call has been sent, so whatever else its object holds is skipped.
                yield from reader.brackets(discard, depth=1)
            else:
                yield from reader.accept("}")
        reader.taken()

    def _whole_arguments(self) -> Reading[str | None]:
        """Arguments that can't stream: they precede the name, are null, or are inside a string."""
        reader = self.reader
        if (yield from reader.sees("{")):
            pieces: list[str] = []
            closed = yield from reader.brackets(pieces.append)
            arguments = "".join(pieces)
            reader.remember(arguments)
            return arguments if closed else None
        if (yield from reader.accept("null")):
            return "{}"
        text = yield from self._string()
        if text is None or not text.lstrip().startswith("{"):
            return None
        return text

    def _string(self) -> Reading[str | None]:
        reader = self.reader
        if not (yield from reader.accept_after_space('"')):
            return None
        pieces = [(yield from reader.take_while(_STRING_BODY))]
        while (yield from reader.accept("\\")):
            yield from reader.peek()
            pieces.append("\\" + reader.take(1))
            pieces.append((yield from reader.take_while(_STRING_BODY)))
        if not (yield from reader.accept('"')):
            return None
        try:
            text: str = json.loads(f'"{"".join(pieces)}"')
            # JSON can escape half of a surrogate pair, which no reply could carry. Encoding
            # raises on one.
            text.encode()
        except ValueError:
            return None
        return text


class NamedCallReader(JsonCallReader):
    """Reads `f[ARGS]{...}`, or the list that the family's older models write after the same tag."""

    def read(self) -> Reading[bool]:
        reader = self.reader
        format = self.tools.format
        assert isinstance(format, NamedCalls)
        yield from reader.skip_space()
        if (yield from reader.sees("[")):
            return (yield from self.call_list())
        name = yield from self.known_name()
        if name is None:
            return False
        if (yield from reader.accept(format.before_id)):
            yield from reader.take_while(_ID)
        yield from reader.accept(format.before_arguments)
        yield from reader.skip_space()
        if not (yield from reader.sees("{")):
            return False
        yield from reader.brackets(self.begin_call(name))
        reader.taken()
        return True


class LiteralCallReader(CallReader):
    """Reads `f(key="value")` or `call:f{key:1}`."""

    def read(self) -> Reading[bool]:
        reader = self.reader
        format = self.tools.format
        assert isinstance(format, LiteralCalls)
        if format.in_list:
            yield from reader.accept_after_space("[")
        found = False
        while (yield from self._call(format)):
            found = True
            yield from self._skip_gap(format)
            yield from reader.accept(",")
            yield from self._skip_gap(format)
            if format.in_list and (yield from reader.accept("]")):
                yield from self._skip_gap(format)
            reader.taken()
            may_go_on = format.listed or format.in_list
            if not may_go_on or (yield from reader.peek()) in ("", "<"):
                yield from reader.accept_closing(format.close)
                reader.taken()
                break
        return found

    def _call(self, format: LiteralCalls) -> Reading[bool]:
        reader = self.reader
        yield from self._skip_gap(format)
        if not (yield from reader.accept(format.before_name)):
            return False
        name = yield from self.known_name()
        if name is None or not (yield from reader.sees(format.brackets[0])):
            return False
        sink = self.begin_call(name)
        if not (yield from self._arguments(format, sink)):
            # There is no telling where the call ends, so what follows is neither a call nor words.
            self._buffer.has_unfinished_call = sink is not discard
            while (yield from reader.peek()):
                reader.take_rest()
                reader.taken()
        return True

    def _arguments(self, format: LiteralCalls, sink: Sink) -> Reading[bool]:
        """Whether they came to a JSON object."""
        if format.is_python:
            return (yield from read_arguments(self.reader, sink))
        pieces: list[str] = []

        def send(text: str) -> None:
            pieces.append(text)
            sink(text)

        is_whole = yield from read_value(self.reader, send, format.quote)
        return is_whole and is_json("".join(pieces))

    def _skip_gap(self, format: LiteralCalls) -> Reading[None]:
        if format.is_python:
            yield from skip_comments(self.reader, up_to_tag=True)
        else:
            yield from self.reader.skip_space()
