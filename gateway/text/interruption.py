"""Stops a thread's work on a caller's text, at points that the work itself chooses.

A thread can't be killed. So each loop whose time can outgrow its input calls `stop_if_asked`.
"""

import time
from contextvars import ContextVar


class Interrupted(BaseException):
    """No `Exception`, so that nothing takes it for a fault of the input."""


class Budget:
    """Some processor time for one piece of work. Another thread may withdraw it."""

    def __init__(self, seconds: float) -> None:
        self.withdrawn = False
        self._seconds = seconds

    def __enter__(self) -> None:
        """Within this, `stop_if_asked` raises once the budget is spent or withdrawn."""
        self._spent_at = time.thread_time() + self._seconds
        self._next_look = time.monotonic() + self._seconds
        self._token = _budget.set(self)

    def __exit__(self, *_: object) -> None:
        _budget.reset(self._token)

    def is_spent(self) -> bool:
        # Reading a thread's time is a system call, and that time can't outrun the clock's.
        if time.monotonic() < self._next_look:
            return False
        left = self._spent_at - time.thread_time()
        self._next_look = time.monotonic() + left
        return left <= 0


_budget: ContextVar[Budget | None] = ContextVar("budget", default=None)


def stop_if_asked() -> None:
    """Raises Interrupted."""
    budget = _budget.get()
    if budget and (budget.withdrawn or budget.is_spent()):
        raise Interrupted
