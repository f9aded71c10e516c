"""Finding the request that makes a step raise, by stepping fewer and fewer of them."""

from engine_worker.scheduling.sequence import Siblings


class Suspects:
    """Groups of requests, each of which is to have a step to itself.

    Such a trial is a real step, so the requests that pass it have made progress. If only a whole
    batch fails, such as for lack of memory, every trial passes and nobody is blamed.
    """

    def __init__(self) -> None:
        self._groups: list[list[Siblings]] = []

    def take_group(self) -> set[Siblings] | None:
        return set(self._groups.pop()) if self._groups else None

    def note_failure(self, requests: list[Siblings], *, was_trial: bool) -> Siblings | None:
        """`requests` were in a step that raised. Returns the culprit, once that is known."""
        if was_trial and len(requests) == 1:
            return requests[0]
        middle = len(requests) // 2
        self._groups += [half for half in (requests[middle:], requests[:middle]) if half]
        return None
