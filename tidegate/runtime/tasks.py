"""Tasks that nobody awaits."""

import asyncio
from collections.abc import Coroutine
from typing import Any

# The event loop holds tasks only weakly, so one that nobody else held could be collected.
_running: set[asyncio.Task[None]] = set()


def run_in_background(work: Coroutine[Any, Any, None]) -> None:
    task = asyncio.create_task(work)
    _running.add(task)
    task.add_done_callback(_running.discard)
