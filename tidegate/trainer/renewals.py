"""Keeping an update open, or a fleet paused, only for as long as its trainer lives."""

import contextlib
import logging
import threading
from collections.abc import Iterator
from typing import Any

import tenacity

from tidegate.runtime.threads import start_thread
from tidegate.trainer.control import ControlClient, FleetError

log = logging.getLogger("tidegate.trainer")

# How long the fleet waits for the next renewal. Its routes call this `lease`.
DEADLINE_SECONDS = 10
_RENEWALS_PER_DEADLINE = 5


@contextlib.contextmanager
def holding_pause(control: ControlClient, mode: str, clear_cache: bool) -> Iterator[None]:
    """Its end leaves in force any pause that someone else has asked for."""
    pause = f"/pause?mode={mode}&clear_cache={clear_cache}&lease={DEADLINE_SECONDS}"
    pause_id = control.post(pause, repeatable=True).get("pause_id")
    if pause_id is None:  # a gateway of the last release has paused, with no deadline
        try:
            yield
        finally:
            control.post("/resume", repeatable=True)
        return
    try:
        with renewing(control, f"/pause?lease={DEADLINE_SECONDS}&pause_id={pause_id}"):
            yield
    finally:
        control.post(f"/resume?pause_id={pause_id}", repeatable=True)


@contextlib.contextmanager
def renewing(control: ControlClient, path: str, body: object = None) -> Iterator[None]:
    ended = threading.Event()
    interval = DEADLINE_SECONDS / _RENEWALS_PER_DEADLINE

    def renew_until_ended() -> None:
        while not ended.wait(interval):
            try:
                control.post_once(path, body, seconds=interval)
            except FleetError as error:
                if error.code == "pause_ended" and not ended.is_set():
                    log.warning("The fleet may be sampling again: %s", error)
                    return

    start_thread(renew_until_ended)
    try:
        yield
    finally:
        ended.set()


def post_when_free(control: ControlClient, path: str, body: object = None) -> dict[str, Any]:
    """Open an update. If another trainer has one open, wait to see whether that trainer is dead."""

    def is_taken(error: BaseException) -> bool:
        return isinstance(error, FleetError) and error.code == "update_leased"

    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception(is_taken),
        stop=tenacity.stop_after_delay(1.5 * DEADLINE_SECONDS),
        wait=tenacity.wait_fixed(0.25),
        reraise=True,
    )
    return retrying(control.post, path, body)
