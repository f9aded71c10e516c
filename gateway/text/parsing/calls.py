"""What the readers of all call formats share."""

import re
from abc import ABC, abstractmethod

from gateway.text.event_buffer import EventBuffer
from gateway.text.parsing.options import ToolOptions
from gateway.text.parsing.reader import Reader, Reading
from gateway.text.parsing.scanners import Sink, discard

_NAME = re.compile(r"[^\n<>\[{(]*")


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
        return name if name in self.tools.types else None

    def begin_call(self, name: str) -> Sink:
        """Returns the sink for its arguments."""
        if self._buffer.calls and not self.tools.parallel:
            return discard
        self._buffer.begin_call(name)
        return self._buffer.add_to_section
