"""Requests that a commit or a pause waits for, as it would for a step.

A gateway computes a request again if an update has crossed it. When that has happened twice, it
asks for this, so that a fast trainer can't starve a large request. Nor may the request starve the
trainer, so the wait has a limit.

A long input that updates keep interrupting gives its gateway nothing to count, so that is counted
here.
"""

import math
import time

from engine_worker.membership.backend import Membership
from engine_worker.scheduling.queue import SequenceQueue
from engine_worker.scheduling.sequence import Request, Sequence

LONGEST_HOLD_SECONDS = 30.0
# Interruptions under this many versions mean that two updates have crossed a request.
_VERSIONS_BEFORE_A_HOLD = 3


class Holds:
    def __init__(self, membership: Membership, queue: SequenceQueue) -> None:
        self._membership = membership
        self._queue = queue
        self.deadline = math.inf  # of the wait that is going on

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
            self.deadline = math.inf
        elif self.deadline == math.inf:
            self.deadline = time.monotonic() + LONGEST_HOLD_SECONDS
        elif time.monotonic() > self.deadline:
            self.deadline = math.inf
            for each in inputs:
                each.request.holds_updates = False
            return []
        return inputs

    def may_start_again(self, request: Request) -> bool:
        """Notes that one of its inputs has given way. False if even a hold wasn't enough."""
        versions = request.interrupted_under
        generation = self._membership.weights.generation
        if generation not in versions:
            versions.add(generation)
            request.holds_updates |= len(versions) == _VERSIONS_BEFORE_A_HOLD
        return request.holds_updates or len(versions) <= _VERSIONS_BEFORE_A_HOLD
