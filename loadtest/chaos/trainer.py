"""The run's trainer. It is a process of its own, so that it can be killed.

Torch is slow to load, so one process serves for every push until then.
"""

import asyncio
import sys
from pathlib import Path

import orjson

from loadtest.chaos.history import Json
from loadtest.chaos.stack import Stack
from loadtest.chaos.watch import WAIT_SECONDS, Stalled
from loadtest.harness.processes import clean_environment


class Trainer:
    def __init__(self, stack: Stack) -> None:
        self._url = f"http://{stack.trainer_proxy.address}"
        self._log = stack.folder / "trainer.log"
        self._process: asyncio.subprocess.Process | None = None

    async def start(self) -> None:
        """Unless it is running. Returns once it can push."""
        if self._process:
            return
        with self._log.open("ab") as log:
            self._process = await asyncio.create_subprocess_exec(
                *[sys.executable, "-m", "loadtest.chaos.trainer_program", self._url],
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
                stderr=log,
                env=clean_environment(OMP_NUM_THREADS="1"),
            )
        await self._read_answer("the trainer to start")

    async def push(self, checkpoint: Path, label: str) -> Json:
        """The `label` that the push returned, or else the `error` and `status` that it raised."""
        assert self._process and self._process.stdin
        order = {"checkpoint": str(checkpoint), "label": label}
        self._process.stdin.write(orjson.dumps(order, option=orjson.OPT_APPEND_NEWLINE))
        return await self._read_answer(f"the push of {label}")

    async def kill(self) -> None:
        process = self._process
        self._process = None
        if process and process.returncode is None:
            process.kill()
            await process.wait()

    async def _read_answer(self, what: str) -> Json:
        assert self._process and self._process.stdout
        try:
            line = await asyncio.wait_for(self._process.stdout.readline(), WAIT_SECONDS)
        except TimeoutError:
            raise Stalled(f"waited {WAIT_SECONDS} s for {what}") from None
        if not line:
            raise Stalled(f"waited for {what}, but the trainer exited; see {self._log.name}")
        answer: Json = orjson.loads(line)
        return answer
