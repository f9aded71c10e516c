"""The process that parses large or slow bodies, one at a time, and the gateway's end of its pipes.

A ProcessPoolExecutor would start it on the event loop, leave it behind if the gateway is killed,
and have no way to stop a job.
"""

import asyncio
import contextlib
import os
import pickle
import signal
import subprocess
import sys
import traceback
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, TypeVar, cast

from gateway.api.validation.episode import EarlierWanted
from gateway.api.validation.validator import Catalog
from gateway.images.memory import enforce_ceiling
from gateway.images.wanted import ImagesWanted
from gateway.settings import GatewaySettings
from gateway.text.codec import Codec, ServedModel
from gateway.text.interruption import Interrupted
from tidegate.protocol.model import TokenizerFiles
from tidegate.runtime.errors import ApiError
from tidegate.runtime.threads import in_thread

T = TypeVar("T")
# A module's own function, so that it can be pickled. It raises ApiError. It may be stopped and run
# again, so it must change nothing.
Job = Callable[[bytes, Catalog], T]
Models = Mapping[str, ServedModel]  # by the fleet's name

_PARENT_CHECK_SECONDS = 0.5


def run_job(job: Job[T], body: bytes, catalog: Catalog) -> T:
    try:
        return job(body, catalog)
    except (Exception, KeyboardInterrupt, Interrupted):
        raise
    except BaseException as error:
        # A panic in the tokenizer's Rust is no `Exception`, so nothing would answer the caller.
        raise RuntimeError("parsing a body panicked") from error


class ParsingChild:
    """For one task at a time."""

    def __init__(self, settings: GatewaySettings) -> None:
        self._settings = settings
        self._process: subprocess.Popen[bytes] | None = None
        self._codecs: dict[str, Codec] = {}  # those that the process has, or is loading
        self._ready: asyncio.Future[None] | None = None

    async def run(self, job: Job[T], body: bytes, catalog: Catalog) -> T:
        """Kills the process if this is cancelled."""
        models = catalog.models
        await self._until_ready(job, models)
        process = self._process
        assert process
        cards = {fleet: (model.card, model.adapters) for fleet, model in models.items()}
        message = (job, body, replace(catalog, models={}), cards)
        try:
            result = await in_thread(lambda: _exchange(process, message))
        except BaseException as error:
            process.kill()
            self._process = None
            if isinstance(error, ApiError) and process.returncode == -signal.SIGPROF:
                raise _too_slow(self._settings.parse_timeout) from None
            raise
        if isinstance(result, Exception):
            raise result
        return cast(T, result)

    async def _until_ready(self, job: Job[T], models: Models) -> None:
        """A start goes on if its caller leaves, since the next caller needs it too."""
        if self._ready and not self._ready.done():
            await asyncio.wait([self._ready])
        is_alive = self._process and self._process.poll() is None
        codecs = {fleet: model.codec for fleet, model in models.items()}
        if not is_alive or self._codecs != codecs:
            self._codecs = codecs
            self._ready = in_thread(lambda: self._start(job, models))
            await asyncio.shield(self._ready)

    def _start(self, job: Job[T], models: Models) -> None:
        if self._process:
            _end(self._process)
        command = [sys.executable, "-P", "-m", __name__]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        files = {fleet: model.files for fleet, model in models.items()}
        # Unpickling the job imports its modules, which must not count against its deadline.
        _exchange(self._process, (files, self._settings, job))


def _too_slow(seconds: float) -> ApiError:
    message = (
        f"parsing, rendering and tokenising this body took longer than the limit of {seconds:g} s "
        "(--parse-timeout); send fewer messages, tools or prompts"
    )
    return ApiError(400, message, code="parse_timeout")


def _exchange(process: subprocess.Popen[bytes], message: object) -> Any:
    assert process.stdin and process.stdout
    try:
        pickle.dump(message, process.stdin)
        process.stdin.flush()
        return pickle.load(process.stdout)
    except Exception:  # half a message may be left in a pipe, and would reach the next caller
        _end(process)
        raise ApiError(500, "the process that reads large bodies died") from None


def _end(process: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(BrokenPipeError), process:  # which closes its pipes, and reaps it
        process.kill()


def _serve_parent() -> None:
    """Ends when the parent does: the pipe closes, and during a job a timer notices."""
    parent = os.getppid()

    def exit_if_orphaned(*_: object) -> None:
        if os.getppid() != parent:
            os._exit(0)

    signal.signal(signal.SIGALRM, exit_if_orphaned)
    enforce_ceiling()
    files, settings, _job = pickle.load(sys.stdin.buffer)
    tokenizers = {fleet: (each, Codec(each)) for fleet, each in files.items()}
    _reply(None)
    while True:
        _reply(_next_result(tokenizers, settings))


def _next_result(
    tokenizers: Mapping[str, tuple[TokenizerFiles, Codec]], settings: GatewaySettings
) -> object:
    job, body, catalog, cards = pickle.load(sys.stdin.buffer)
    models = {
        fleet: ServedModel(card, *tokenizers[fleet], adapters)
        for fleet, (card, adapters) in cards.items()
    }
    signal.setitimer(signal.ITIMER_REAL, _PARENT_CHECK_SECONDS, _PARENT_CHECK_SECONDS)
    # It counts processor time, so a busy host refuses nothing. Its signal ends the process.
    signal.setitimer(signal.ITIMER_PROF, settings.parse_timeout)
    try:
        return run_job(job, body, replace(catalog, models=models))
    except (ApiError, EarlierWanted, ImagesWanted) as error:
        return error.with_traceback(None)
    except Exception:  # it is sent as text, since not every exception pickles
        return RuntimeError(traceback.format_exc())
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.setitimer(signal.ITIMER_PROF, 0)


def _reply(result: object) -> None:
    # Under PYTHONUNBUFFERED, sys.stdout would lose the rest of a write that a signal cuts short.
    with open(sys.stdout.fileno(), "wb", closefd=False) as pipe:
        pickle.dump(result, pipe)


if __name__ == "__main__":
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # as its parent does
    with contextlib.suppress(EOFError, BrokenPipeError, KeyboardInterrupt):
        _serve_parent()
