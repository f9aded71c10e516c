"""Waiting on conditions."""

import time


def wait_for(condition, seconds=30, describe=None):
    """The first true value that `condition` returns."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise AssertionError(
                f"still waiting after {seconds} s: {describe() if describe else condition}"
            )
        time.sleep(0.01)
    return value


def hold(condition, seconds):
    """For promises about the passing of time, such as a lease that must outlast something."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        assert condition()
        time.sleep(0.02)
