"""Waiting on conditions."""

import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def wait_for(
    condition: Callable[[], T | None],
    seconds: float = 30,
    describe: Callable[[], object] | None = None,
) -> T:
    """Return the first true value of `condition`. On a timeout, `describe` says what was seen."""
    deadline = time.monotonic() + seconds
    while True:
        value = condition()
        if value:
            return value
        if time.monotonic() > deadline:
            description = describe() if describe else condition
            raise AssertionError(f"still waiting after {seconds} s: {description}")
        time.sleep(0.01)


def hold(condition: Callable[[], object], seconds: float) -> None:
    """Assert that `condition` stays true, for promises such as "this outlasts a lease"."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        assert condition()
        time.sleep(0.02)
