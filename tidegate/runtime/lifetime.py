"""Running a process: its event loop, its background tasks, its signals and its exit."""

import asyncio
import gc
import logging
import os
import signal
import traceback
from collections.abc import Awaitable, Callable, Coroutine
from pathlib import Path
from typing import Any, NoReturn

import uvloop

from readiness.records import FormatError
from tidegate.runtime.stderr import stderr

log = logging.getLogger("tidegate.process")

# The exit status after a fault that a restart would not cure.
MISCONFIGURED = 2
# Several processes with the same fault would each print it. So a supervisor names a file in this
# variable, its child writes the fatal error there, and the supervisor prints one line.
ERROR_FILE = "TIDEGATE_ERROR_FILE"


class Fatal(Exception):
    """Ends the process with this one line and no traceback."""


def fail(program: str, message: object) -> NoReturn:
    line = " ".join(str(message).split())
    error_file = os.environ.get(ERROR_FILE)
    if error_file:
        Path(error_file).write_text(line)
    else:
        stderr.write(f"{program}: error: {line}")
    exit_process(MISCONFIGURED)


def exit_process(status: int) -> NoReturn:
    """Skips the interpreter's clean-up, which would wait for a stuck step or transfer."""
    stderr.flush()
    os._exit(status)


def ignore_hangups() -> None:
    """Log rotators and closing terminals send SIGHUP, which by default would cut every stream."""
    signal.signal(signal.SIGHUP, lambda *_: log.warning("ignoring SIGHUP"))


async def run_until_drained(
    loops: list[Awaitable[None]], drain: Callable[[], Awaitable[None]]
) -> None:
    """Run `loops` until SIGTERM and then `drain`. A loop's failure is the process's."""
    terminated = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, terminated.set)

    async def drain_on_signal() -> None:
        await terminated.wait()
        await drain()

    draining = asyncio.create_task(drain_on_signal())
    tasks: set[asyncio.Future[None]] = {draining, *map(asyncio.ensure_future, loops)}
    # The objects that exist by now live as long as the process. Scanning them would only lengthen
    # every garbage collection, so they are set aside.
    gc.freeze()
    gc.set_threshold(50_000, 20, 20)
    while not draining.done():
        done, tasks = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in done:
            task.result()


def run_process(program: str, main: Callable[[], Coroutine[Any, Any, None]]) -> NoReturn:
    async def run_and_exit() -> None:
        try:
            await main()
        except (Fatal, FormatError) as error:
            fail(program, error)
        except Exception:
            stderr.write(traceback.format_exc().rstrip())
            exit_process(1)
        exit_process(0)

    ignore_hangups()
    signal.signal(signal.SIGINT, lambda *_: exit_process(130))
    # There is nothing to drain during start-up. `run_until_drained` replaces this handler.
    signal.signal(signal.SIGTERM, lambda *_: exit_process(0))
    uvloop.run(run_and_exit())
    raise AssertionError("unreachable")
