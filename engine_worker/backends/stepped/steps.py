"""An engine's steps in flight, and finding the request that makes one raise."""

import contextlib
from collections import deque

from engine_worker.engines.interface import Engine, LaunchedStep
from engine_worker.scheduling.pools import Spare
from engine_worker.scheduling.sequence import Request
from engine_worker.scheduling.step import Chunk, Result
from tidegate.protocol.sampling import Sampling


class StepFailed(Exception):
    """No step is in flight any more, and the KV that they were to write is unusable."""


class Steps:
    """Every method blocks, and is called on the steps' thread."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._launched: deque[LaunchedStep] = deque()  # the oldest first

    @property
    def in_flight(self) -> bool:
        return bool(self._launched)

    def advance(self, chunks: list[Chunk], may_overlap: bool) -> list[Result]:
        """Launch `chunks`, if there are any, and collect the step that is due, if one is."""
        overlaps = may_overlap and self._engine.overlaps
        left_in_flight = 1 if chunks and overlaps else 0
        try:
            if chunks:
                self._launched.append(self._engine.launch(chunks))
            if len(self._launched) > left_in_flight:
                return self._launched.popleft().collect()
            return []
        except BaseException as error:  # a Rust library's panic is no `Exception`
            self._wait_for_the_rest()
            raise StepFailed from error

    def check_engine(self, spare: Spare) -> None:
        """Raises unless it can prefill and decode a request of our own. Overwrites `spare`."""
        tokens = [0, 0, 0]
        sampling = Sampling(max_tokens=2)
        for rows in (range(2), range(2, 3)):
            chunk = spare.chunk(tokens[: rows.stop], 2, rows, sampling)
            try:
                self._engine.launch([chunk]).collect()
            except BaseException as error:
                raise RuntimeError(f"the engine fails even a trivial step: {error!r}") from error

    def _wait_for_the_rest(self) -> None:
        while self._launched:
            with contextlib.suppress(BaseException):
                self._launched.popleft().collect()


class Suspects:
    """Ever smaller groups of requests, each of which is to have a step to itself.

    Such a trial is a real step, so the requests that pass it have made progress. If only a whole
    batch fails, such as for lack of memory, every trial passes and nobody is blamed.

    A sequence may have to start again, as one with a state always does. So a trial lasts until its
    sequences have passed the positions at which they failed.
    """

    def __init__(self) -> None:
        self._groups: list[list[Request]] = []

    def take_group(self) -> set[Request] | None:
        return set(self._groups.pop()) if self._groups else None

    def put_back(self, group: set[Request]) -> None:
        """Its trial is not over."""
        self._groups.append(list(group))

    def note_failure(self, requests: list[Request], *, was_trial: bool) -> Request | None:
        """`requests` were in a step that raised. Returns the culprit, once that is known."""
        if was_trial and len(requests) == 1:
            return requests[0]
        middle = len(requests) // 2
        self._groups += [half for half in (requests[middle:], requests[:middle]) if half]
        return None
