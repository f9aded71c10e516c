"""Requests that a commit or a pause waits for, as it would for a step.

A gateway computes a request again if an update has crossed it. When that has happened twice, it
asks for this, so that a fast trainer can't starve a large request. Nor may the request starve the
trainer, so the wait has a limit.
"""

import time

from engine_worker.membership.backend import Membership
from engine_worker.scheduling.queue import SequenceQueue
from engine_worker.scheduling.sequence import Sequence

LONGEST_HOLD_SECONDS = 30.0


class Holds:
    def __init__(self, membership: Membership, queue: SequenceQueue) -> None:
        self._membership = membership
        self._queue = queue
        self._deadline: float | None = None

    def inputs_to_finish(self) -> list[Sequence]:
        """Those to compute before the newest intent is applied. Only between steps."""
        membership = self._membership
        inputs = []
        if membership.may_sample and (membership.paused or not membership.current):
            waiting = self._queue.waiting
            inputs = [
                each for each in waiting if each.request.holds_updates and each.request.started
            ]
        if not inputs:
            self._deadline = None
        elif self._deadline is None:
            self._deadline = time.monotonic() + LONGEST_HOLD_SECONDS
        elif time.monotonic() > self._deadline:
            self._deadline = None
            for each in inputs:
                each.request.holds_updates = False
            return []
        return inputs
