"""Leaving a fleet in good order, after SIGTERM."""

import asyncio
import contextlib
import logging
import time

from engine_worker.membership.worker import Worker
from readiness.store import REDIS_ERRORS

log = logging.getLogger("tidegate.worker")

_POLL_SECONDS = 0.05


async def drain(worker: Worker, timeout: float) -> None:
    """Leave routing, finish what can be finished in time, and hand the rest back."""
    sequences = worker.scheduler.sequences
    log.info("draining", extra={"fields": {"choices": len(sequences)}})
    worker.member.draining = True
    worker.wake_and_announce()
    deadline = time.monotonic() + timeout
    await worker.view.refresh()
    while sequences and time.monotonic() < deadline:
        await asyncio.sleep(_POLL_SECONDS)
    worker.member.end(list(sequences), "moved")

    # A renewal that was still on its way would bring the lease back, so wait for one more cycle.
    worker.reporter.stop_renewing()
    await worker.view.refresh()
    with contextlib.suppress(*REDIS_ERRORS):
        await worker.view.store.leave(worker.id)
