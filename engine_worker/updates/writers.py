"""Keeps an abandoned update from writing into buffers that have been lent to the next one."""

import contextlib
import threading
from collections.abc import Iterator

from engine_worker.checkpoints.tensor import WeightsError


class Writers:
    """Updates take turns. Each write to a staging buffer happens inside `writing`.

    A thread can't be killed, and one that hung in a read may wake at any time. It then finds that
    its turn is over. A write that has begun can't be stopped, so the next turn waits for it.
    """

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._turn = 0
        self._writes: list[int] = []  # the turn of each one in progress

    def next_turn(self) -> int:
        """Ends the present turn. Returns at once."""
        with self._changed:
            self._turn += 1
            self._changed.notify_all()
            return self._turn

    @contextlib.contextmanager
    def writing(self, turn: int) -> Iterator[None]:
        """Raises WeightsError if the turn is over."""
        with self._changed:
            while turn == self._turn and any(other != turn for other in self._writes):
                self._changed.wait()
            if turn != self._turn:
                raise WeightsError("the update has ended")
            self._writes.append(turn)
        try:
            yield
        finally:
            with self._changed:
                self._writes.remove(turn)
                self._changed.notify_all()
