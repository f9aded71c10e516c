"""Where a request's time went. Times are those of `time.monotonic`."""

import math
import time
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from gateway.dispatch.placement import MOVES, Departure

_REMEMBERED_PAUSES = 4096
_ADJOINING_SECONDS = 0.01


class Stretch(NamedTuple):
    start: float
    end: float
    worker: str | None = None


@dataclass(slots=True)
class Visit:
    """A request's stay on one worker, from the transition that sent it there."""

    worker: str
    decodes: bool  # else it only computes the prompt
    departure: Departure | None = None  # as the transition that took it away says
    left_at: float = 0
    resumed_at: float | None = None  # with its next output, on another worker

    def leave(self, departure: Departure) -> None:
        self.departure = departure
        self.left_at = time.monotonic()


class Pauses:
    """When the fleet has been paused, as this gateway heard of it."""

    def __init__(self) -> None:
        self._last: deque[Stretch] = deque(maxlen=_REMEMBERED_PAUSES)

    def note(self, is_paused: bool, now: float) -> None:
        was_paused = bool(self._last) and self._last[-1].end == math.inf
        if is_paused and not was_paused:
            self._last.append(Stretch(now, math.inf))
        elif was_paused and not is_paused:
            self._last[-1] = Stretch(self._last[-1].start, now)

    def within(self, start: float, end: float) -> list[Stretch]:
        """What lies of each between `start` and `end`, the latest first."""
        stretches = []
        for pause in reversed(self._last):
            if pause.end <= start:
                break
            if pause.start < end:
                stretches.append(Stretch(max(pause.start, start), min(pause.end, end)))
        return stretches


_NO_PAUSES = Pauses()


@dataclass(slots=True)
class Timeline:
    """For a request of several choices, the first token is that of the quickest."""

    arrived_at: float
    dispatched_at: float | None = None  # once it is parsed and tokenised
    pauses: Pauses = _NO_PAUSES  # its fleet's, from then on
    first_token_at: float | None = None
    prefills: list[Stretch] = field(default_factory=list)  # before that token
    visits: list[Visit] = field(default_factory=list)

    @property
    def workers(self) -> list[str]:
        """Each once, in order, without those that refused it."""
        took_it = [visit.worker for visit in self.visits if visit.departure != "refused"]
        return list(dict.fromkeys(took_it))

    @property
    def last_decoder(self) -> str | None:
        for visit in reversed(self.visits):
            if visit.decodes:
                return visit.worker
        return None

    @property
    def moves(self) -> list[Visit]:
        """The visits after which it had to go on elsewhere."""
        return [visit for visit in self.visits if visit.departure in MOVES]

    def note_prefill(self, seconds: float, worker: str) -> None:
        """A worker's prefills that adjoin are one, since a request may have thousands of inputs."""
        if self.first_token_at is not None:
            return
        now = time.monotonic()
        last = self.prefills[-1] if self.prefills else None
        if last and last.worker == worker and now - seconds < last.end + _ADJOINING_SECONDS:
            self.prefills[-1] = Stretch(last.start, now, worker)
        else:
            earliest = last.end if last else self.dispatched_at or now
            self.prefills.append(Stretch(max(now - seconds, earliest), now, worker))

    def seconds(self, ended_at: float) -> dict[str, float | None]:
        """For the log. Time in a pause counts as that alone, so the phases add up to `seconds`."""
        dispatched_at = self.dispatched_at or ended_at
        first_token_at = self.first_token_at or ended_at
        paused = self.pauses.within(dispatched_at, ended_at)

        def unpaused(start: float, end: float) -> float:
            if not paused:
                return end - start
            overlaps = (min(each.end, end) - max(each.start, start) for each in paused)
            return end - start - sum(overlap for overlap in overlaps if overlap > 0)

        prefill = sum(unpaused(each.start, each.end) for each in self.prefills)
        first_token = self.first_token_at and _rounded(self.first_token_at - self.arrived_at)
        return {
            "seconds": _rounded(ended_at - self.arrived_at),
            "queued_seconds": _rounded(max(0, unpaused(dispatched_at, first_token_at) - prefill)),
            "paused_seconds": _rounded(sum(each.end - each.start for each in paused)),
            "prefill_seconds": _rounded(prefill),
            "first_token_seconds": first_token,  # from its arrival, and no phase
            "decode_seconds": _rounded(unpaused(first_token_at, ended_at)),
        }


def _rounded(seconds: float) -> float:
    """To four places. `round(seconds, 4)` goes through text, and takes several times as long."""
    return round(seconds * 10_000) / 10_000
