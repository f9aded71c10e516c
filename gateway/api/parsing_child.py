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
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar, cast

from gateway.api.validation.catalog import Catalog
from gateway.api.validation.episode import EarlierWanted
from gateway.images.memory import enforce_ceiling
from gateway.images.wanted import ImagesWanted
from gateway.text.codec import AdapterNames, Codec, ServedModel, codec_of
from gateway.text.interruption import Interrupted
from tidegate.protocol.model import ModelCard, TokenizerFiles
from tidegate.runtime.errors import ApiError
from tidegate.runtime.threads import in_thread

T = TypeVar("T")
# A module's own function, so that it can be pickled. It raises ApiError. It may be stopped and run
# again, so it must change nothing.
Job = Callable[[bytes, Catalog], T]
Tokenizers = dict[str, tuple[TokenizerFiles, Codec]]  # by the fleet's name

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
    """For one task at a time. The process loads a fleet's tokenizer when a body first needs it."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self.codecs: dict[str, Codec] = {}  # by fleet: those that the process has, or is loading
        self._ready: asyncio.Future[None] | None = None

    async def run(self, job: Job[T], body: bytes, catalog: Catalog) -> T:
        """Kills the process if this is cancelled."""
        fleet = catalog.likely_fleet(body)
        while True:
            await self._until_ready(job, fleet, catalog.models.get(fleet or ""))
            try:
                return await self._run_once(job, body, catalog)
            except _TokenizerWanted as wanted:
                [fleet] = wanted.args

    async def _run_once(self, job: Job[T], body: bytes, catalog: Catalog) -> T:
        process = self._process
        assert process
        cards = {
            fleet: (model.card, model.adapters) if model.codec is self.codecs.get(fleet) else None
            for fleet, model in catalog.models.items()
        }
        message = _Parse(job, body, replace(catalog, models={}), cards)
        try:
            result = await in_thread(lambda: _exchange(process, message))
        except BaseException as error:
            process.kill()
            self._process = None
            if isinstance(error, ApiError) and process.returncode == -signal.SIGPROF:
                raise _too_slow(catalog.settings.parse_timeout) from None
            raise
        if catalog.side_choice:
            result, catalog.side_choice.chosen = result
        if isinstance(result, Exception):
            raise result
        return cast(T, result)

    async def _until_ready(self, job: Job[T], fleet: str | None, model: ServedModel | None) -> None:
        """A start goes on if its caller leaves, since the next caller needs it too."""
        if self._ready and not self._ready.done():
            await asyncio.wait([self._ready])
        is_alive = bool(self._process and self._process.poll() is None)
        if not is_alive:
            self.codecs = {}
        files = {}
        if fleet and model and model.codec is not self.codecs.get(fleet):
            self.codecs[fleet] = model.codec
            files[fleet] = model.files
        if files or not is_alive:
            self._ready = in_thread(lambda: self._load(_Load(files, job), is_alive))
            await asyncio.shield(self._ready)

    def _load(self, message: "_Load", is_alive: bool) -> None:
        if not self._process or not is_alive:
            if self._process:
                _end(self._process)
            # Run as __main__, the module would have other classes than those that we pickle.
            command = [sys.executable, "-P", "-c", f"import {__name__}; {__name__}.main()"]
            self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        _exchange(self._process, message)


class _Load(NamedTuple):
    files: Mapping[str, TokenizerFiles]  # by fleet
    job: Job[Any]  # unpickling it imports its modules, which must not count against its deadline


class _Parse(NamedTuple):
    job: Job[Any]
    body: bytes
    catalog: Catalog  # without its models
    cards: Mapping[str, tuple[ModelCard, AdapterNames] | None]  # None if the tokenizer is lacking


class _TokenizerWanted(Exception):
    """Its argument is the fleet's name."""


class _Models(Mapping[str, ServedModel]):
    """A catalog's, in the child."""

    def __init__(self, message: _Parse, tokenizers: Tokenizers) -> None:
        self._cards = message.cards
        self._tokenizers = tokenizers

    def __getitem__(self, fleet: str) -> ServedModel:
        known = self._cards[fleet]
        if not known:
            raise _TokenizerWanted(fleet)
        card, adapters = known
        return ServedModel(card, *self._tokenizers[fleet], adapters)

    def __iter__(self) -> Iterator[str]:
        return iter(self._cards)

    def __len__(self) -> int:
        return len(self._cards)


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
    tokenizers: Tokenizers = {}
    while True:
        _reply(_next_result(tokenizers))


def _next_result(tokenizers: Tokenizers) -> object:
    message = pickle.load(sys.stdin.buffer)
    if isinstance(message, _Load):
        tokenizers.update({fleet: (each, codec_of(each)) for fleet, each in message.files.items()})
        return None
    result = _parse(message, tokenizers)
    choice = message.catalog.side_choice
    return (result, choice.chosen) if choice else result


def _parse(message: _Parse, tokenizers: Tokenizers) -> object:
    catalog = replace(message.catalog, models=_Models(message, tokenizers))
    signal.setitimer(signal.ITIMER_REAL, _PARENT_CHECK_SECONDS, _PARENT_CHECK_SECONDS)
    # It counts processor time, so a busy host refuses nothing. Its signal ends the process.
    signal.setitimer(signal.ITIMER_PROF, catalog.settings.parse_timeout)
    try:
        return run_job(message.job, message.body, catalog)
    except (ApiError, EarlierWanted, ImagesWanted, _TokenizerWanted) as error:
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


def main() -> None:
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # as its parent does
    with contextlib.suppress(EOFError, BrokenPipeError, KeyboardInterrupt):
        _serve_parent()
