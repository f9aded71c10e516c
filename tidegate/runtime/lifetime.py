"""Running a process: its event loop, its background tasks, its signals and its exit."""

import asyncio
import gc
import os
import signal
import sys
import traceback
from collections.abc import Awaitable, Callable, Coroutine
from pathlib import Path
from typing import Any, NoReturn

import uvloop

from readiness.records import FormatError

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
        print(f"{program}: error: {line}", file=sys.stderr, flush=True)
    os._exit(MISCONFIGURED)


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
    """Exits without the interpreter's clean-up, which would wait for a stuck step or transfer."""

    async def run_and_exit() -> None:
        try:
            await main()
        except (Fatal, FormatError) as error:
            fail(program, error)
        except Exception:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)

    signal.signal(signal.SIGINT, lambda *_: os._exit(130))
    # There is nothing to drain during start-up. `run_until_drained` replaces this handler.
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    uvloop.run(run_and_exit())
    raise AssertionError("unreachable")
