"""Stops a thread's work on a caller's text, at points that the work itself chooses.

A thread can't be killed. So each loop whose time can outgrow its input calls `stop_if_asked`.
"""

import time
from contextvars import ContextVar

# Most work ends sooner, and never reads its thread's time.
_BRIEF_SECONDS = 0.001


class Interrupted(BaseException):
    """No `Exception`, so that nothing takes it for a fault of the input."""


class Budget:
    """Some processor time for one piece of work. Another thread may withdraw it."""

    def __init__(self, seconds: float) -> None:
        self.withdrawn = False
        self._seconds = seconds

    def __enter__(self) -> None:
        """Within this, `stop_if_asked` raises once the budget is spent or withdrawn."""
        self._began_at = time.monotonic()
        self._next_look = self._began_at + _BRIEF_SECONDS
        self._spent_at: float | None = None  # in the thread's time
        self._token = _budget.set(self)

    def __exit__(self, *_: object) -> None:
        _budget.reset(self._token)

    def covers(self, seconds: float) -> bool:
        return seconds <= self._seconds

    def is_spent(self) -> bool:
        # Reading a thread's time is a system call, and that time can't outrun the clock's.
        now = time.monotonic()
        if now < self._next_look:
            return False
        if self._spent_at is None:  # all the time before this first look counts as work
            self._spent_at = time.thread_time() + self._seconds - (now - self._began_at)
        left = self._spent_at - time.thread_time()
        self._next_look = now + left
        return left <= 0


_budget: ContextVar[Budget | None] = ContextVar("budget", default=None)


def expect_work(seconds: float) -> None:
    """Before a call that can't be stopped. Raises Interrupted if no such budget could cover it."""
    budget = _budget.get()
    if budget and not budget.covers(seconds):
        raise Interrupted


def stop_if_asked() -> None:
    """Raises Interrupted."""
    budget = _budget.get()
    if budget and (budget.withdrawn or budget.is_spent()):
        raise Interrupted
