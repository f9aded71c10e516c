"""A member's states, and every transition between them.

Theory of operation

A member is three small machines. `Member` turns what happens into events, and the table below alone
decides what state comes next. No machine reads another. What the member may do follows from all
three: it samples only while "fresh" and "running", and admits only while "fresh" and "routed".

`weights` and `pause` move in `Member.settle`, when no step is in flight, so a report never promises
more than the engine has done. "report_read_back" comes at any time, but lets nothing sample yet.
`routing` moves at once, since it only decides what is admitted.

Thawing is the subtle step. A request that loses its worker during a `wait` pause may finish on a
frozen member, but only if the pause can't return first. So the member reports that it isn't frozen
("thawing"), and waits until it has read that report back from Redis ("thawed"). From then on the
pause waits for it, and it may run.
"""

from dataclasses import dataclass
from typing import Any, Literal

Event = Literal[
    "caught_up",  # it holds the fleet's weights, and the memory to use them
    "fell_behind",
    "no_pause",
    "moved_work",  # a `wait` pause has requests to finish that have lost their worker
    "own_work",  # it has only requests that were running or queued here
    "no_work",  # a pause has nothing to wait for
    "report_read_back",
    "drain",  # an operator has taken it out of routing
    "undrain",
    "exit",  # SIGTERM
]

# An event that a state doesn't list leaves it as it is.
_TRANSITIONS: dict[str, dict[Event, Any]] = {
    # weights
    "stale": {"caught_up": "fresh"},
    "fresh": {"fell_behind": "stale"},
    # pause
    "running": {"no_work": "frozen"},
    "frozen": {"no_pause": "running", "moved_work": "thawing"},
    "thawing": {
        "no_pause": "running",
        "report_read_back": "thawed",
        "own_work": "frozen",
        "no_work": "frozen",
    },
    "thawed": {
        "no_pause": "running",
        "moved_work": "running",
        "own_work": "frozen",
        "no_work": "frozen",
    },
    # routing
    "routed": {"drain": "drained", "exit": "exiting"},
    "drained": {"undrain": "routed", "exit": "exiting"},
    "exiting": {},
}


@dataclass(slots=True)
class States:
    weights: Literal["stale", "fresh"] = "stale"
    pause: Literal["running", "frozen", "thawing", "thawed"] = "running"
    routing: Literal["routed", "drained", "exiting"] = "routed"

    def handle(self, event: Event) -> None:
        self.weights = _TRANSITIONS[self.weights].get(event, self.weights)
        self.pause = _TRANSITIONS[self.pause].get(event, self.pause)
        self.routing = _TRANSITIONS[self.routing].get(event, self.routing)
