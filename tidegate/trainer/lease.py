"""Keeping an update open only for as long as its trainer lives."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import tenacity

from tidegate.runtime.threads import start_thread
from tidegate.trainer.control import ControlClient, FleetError

LEASE_SECONDS = 10
_RENEWALS_PER_LEASE = 5


@contextlib.contextmanager
def renewing(control: ControlClient, update_id: int) -> Iterator[None]:
    ended = threading.Event()
    interval = LEASE_SECONDS / _RENEWALS_PER_LEASE
    body = {"update_id": update_id, "lease": LEASE_SECONDS}

    def renew_until_ended() -> None:
        while not ended.wait(interval):
            # If the update has gone, the push's own next call says why. A 0.1.0 gateway has no
            # such route, and no lease to renew.
            with contextlib.suppress(FleetError):
                control.post_once("/renew_weight_update", body, seconds=interval)

    start_thread(renew_until_ended)
    try:
        yield
    finally:
        ended.set()


def post_when_free(control: ControlClient, path: str, body: object = None) -> dict[str, Any]:
    """Open an update. If another trainer has one open, wait to see whether that trainer is dead."""

    def is_leased(error: BaseException) -> bool:
        return isinstance(error, FleetError) and error.code == "update_leased"

    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception(is_leased),
        stop=tenacity.stop_after_delay(1.5 * LEASE_SECONDS),
        wait=tenacity.wait_fixed(0.25),
        reraise=True,
    )
    return retrying(control.post, path, body)
