"""A restart of `tidegate serve`, whose fleet runs beside the main one and on a Redis of its own."""

import asyncio
import contextlib
import random
import signal
import sys
from collections.abc import AsyncIterator
from pathlib import Path

from loadtest.chaos.history import Fault, History, Json
from loadtest.chaos.http_client import fetch
from loadtest.chaos.outages import Injector
from loadtest.chaos.stack import write_model
from loadtest.chaos.watch import WAIT_SECONDS, Stalled
from loadtest.harness.processes import Process, as_flags, free_port
from loadtest.harness.simulation import expected_tokens

_PROMISE = "a commit lasts"
_PROMPT = [5, 6, 7]
_LONGEST_ROLLOUT = 0.3  # in seconds; a signal within that time may meet one at any stage


class Restarts:
    def __init__(self, folder: Path, model: Path, history: History) -> None:
        self._folder = folder / "serve"
        self._model = model
        self._history = history
        self._checkpoints: dict[str, Path] = {}
        self._starts = 0
        self._port = 0

    def faults(self) -> dict[str, Injector]:
        return {"restart-serve": self._restart}

    async def _restart(self, fault: Fault, rng: random.Random) -> None:
        """One rollout is finished before the signal, and the next is under way."""
        ending = rng.choice([signal.SIGKILL, signal.SIGINT, signal.SIGTERM])
        fault.target = ending.name
        async with self._serving() as serve:
            finished = await self._new_version()
            if (status := await self._roll_out(finished)) != 200:
                self._history.breach(_PROMISE, f"serve answered {status} to a rollout")
            interrupted = await self._new_version()
            rolling_out = asyncio.create_task(self._roll_out(interrupted))
            await asyncio.sleep(rng.uniform(0, _LONGEST_ROLLOUT))
            serve.signal(ending)
            was_confirmed = await rolling_out == 200
            await asyncio.to_thread(serve.popen.wait, WAIT_SECONDS)
        async with self._serving():
            await self._check([interrupted] if was_confirmed else [finished, interrupted])

    async def _check(self, allowed: list[str]) -> None:
        sampling = {"max_tokens": 8, "temperature": 0, "ignore_eos": True}
        body = {"token_ids": _PROMPT, "sampling_params": sampling}
        status, reply = await self._call("/inference/v1/generate", body)
        if status != 200:
            self._history.breach(_PROMISE, f"serve answered {status} after {self._log.name}")
            return
        (choice,) = reply["choices"]
        spans = choice["weight_versions"]
        version = spans[0]["version"]
        _, past = await self._call("/weight_history")
        commits = [each for each in past["updates"] if each["result"] == "committed"]
        if version not in allowed:
            self._history.breach(_PROMISE, f"serve came back on {version}, not one of {allowed}")
        elif choice["token_ids"] != expected_tokens(_PROMPT, spans, self._checkpoints):
            self._history.breach(_PROMISE, f"serve came back with other weights as {version}")
        elif not commits or commits[0]["weight_version"] != version:
            self._history.breach(_PROMISE, f"serve came back with no {version} in its history")

    @contextlib.asynccontextmanager
    async def _serving(self) -> AsyncIterator[Process]:
        self._folder.mkdir(exist_ok=True)
        self._starts += 1
        self._port = free_port()
        settings = {"engine": "simulated", "port": self._port, "state_dir": self._folder}
        command = [sys.executable, "-m", "gateway.cli.main", "serve", str(self._model)]
        serve = Process([*command, *as_flags(settings), "--drain-delay=0"], self._log)
        try:
            await self._until_ready(serve)
            yield serve
        finally:
            serve.kill()
        if "Traceback" in serve.output():
            self._history.breach("no crash", f"{self._log.name} has a traceback")

    async def _until_ready(self, serve: Process) -> None:
        deadline = self._history.now() + WAIT_SECONDS
        while "Serving" not in serve.output() or (await self._call("/ready"))[0] != 200:
            if serve.popen.poll() is not None or self._history.now() > deadline:
                raise Stalled(f"serve has not become ready; see {self._log.name}")
            await asyncio.sleep(0.1)

    async def _new_version(self) -> str:
        number = len(self._checkpoints) + 1
        version = f"v{number}"
        folder = self._folder / version
        self._checkpoints[version] = await asyncio.to_thread(write_model, folder, seed=number)
        return version

    async def _roll_out(self, version: str) -> int:
        body = {"model_path": str(self._checkpoints[version]), "weight_version": version}
        status, _ = await self._call("/roll_out_weights", body)
        return status

    async def _call(self, path: str, body: Json | None = None) -> tuple[int, Json]:
        return await fetch(self._port, path, body, seconds=WAIT_SECONDS)

    @property
    def _log(self) -> Path:
        return self._folder / f"serve.{self._starts}.log"
