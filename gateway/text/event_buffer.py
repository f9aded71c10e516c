"""The events that a choice has gained, gathered until a delta takes them."""

from gateway.text.events import CallDelta, Event, Reasoning
from gateway.text.stop import StopStrings

# The section that a piece of text belongs to: one of these, or else the call of that index.
ANSWER = -1
THOUGHT = -2


class EventBuffer:
    """Cuts the answer at a stop string, and drops whatever follows. It cuts no thought or call."""

    __slots__ = (
        "_events",
        "_name",
        "_section",
        "_stops",
        "calls",
        "has_unfinished_call",
        "pieces",
        "steady_section",
    )

    def __init__(self, stops: StopStrings | None = None) -> None:
        self.calls = 0
        self.has_unfinished_call = False  # the last one's arguments could not be made JSON
        # Growing a string piece by piece can be quadratic, so the last event's text is gathered
        # here and joined once.
        self.pieces: list[str] = []
        # What those belong to, if no other section has begun since the events were last taken.
        self.steady_section: int | None = ANSWER
        self._section = ANSWER
        self._name: str | None = None  # of a call that no event has announced yet
        self._events: list[Event] = []
        self._stops = stops

    def add_answer(self, text: str) -> None:
        if not text:
            return
        if self._section != ANSWER:
            self.begin(ANSWER)
        self.pieces.append(self._stops.push(text) if self._stops else text)

    def add_thought(self, text: str) -> None:
        if self._section != THOUGHT:
            self.begin(THOUGHT)
        self.add_to_section(text)

    def begin_call(self, name: str) -> None:
        if not self._stopped:
            self.begin(self.calls)
            self.calls += 1
            self._name = name

    def add_to_section(self, text: str) -> None:
        """More of the thought or of the call's arguments."""
        if not self._stops:
            self.pieces.append(text)
        elif not self._stopped:
            self.pieces.append(self._stops.without_marks(text))

    def begin(self, section: int) -> None:
        if section != self._section:
            self.release_held_text()
            self._close_event()
            self._section = section
            self.steady_section = None

    def release_held_text(self) -> None:
        """What was held back for a stop string that never came."""
        if self._stops:
            self.pieces.append(self._stops.flush())

    def take(self) -> list[Event]:
        self._close_event()
        events = self._events
        self._events = []
        self.steady_section = self._section
        return events

    @property
    def _stopped(self) -> bool:
        return self._stops is not None and self._stops.matched is not None

    def _close_event(self) -> None:
        text = "".join(self.pieces)
        self.pieces.clear()
        if self._name is not None or (text and self._section >= 0):
            self._events.append(CallDelta(self._section, self._name, text))
            self._name = None
        elif text:
            self._events.append(text if self._section == ANSWER else Reasoning(text))
