"""Where a body is parsed, so that no body stalls other streams or the probes.

A small one is parsed on the event loop, which is cheaper than a hand-over. A middling one goes to a
thread, since the tokenizer releases the interpreter. A large one goes to a child process, since the
JSON parser and the validator don't.
"""

import asyncio
import contextlib
import pickle
import signal
import subprocess
import sys
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar, cast

from gateway.api.validation.validator import Validator
from gateway.dispatch.workers import ServedModel
from gateway.settings import GatewaySettings
from gateway.text.codec import Codec
from tidegate.runtime.errors import ApiError

T = TypeVar("T")
# A module's own function, so that it can be pickled. It raises ApiError.
Job = Callable[[bytes, Validator], T]

INLINE_BYTES = 2 << 10
_THREAD_BYTES = 512 << 10


class Offload:
    def __init__(self, settings: GatewaySettings) -> None:
        self._settings = settings
        self._threads = ThreadPoolExecutor(2, "parsing")
        # The child takes one body at a time, which bounds the memory that large ones need. A
        # ProcessPoolExecutor would start it on the event loop, and leave it behind if we're killed.
        self._child_thread = ThreadPoolExecutor(1, "parsing-child")
        self._child: subprocess.Popen[bytes] | None = None
        self._child_codec: Codec | None = None

    def run_inline(self, job: Job[T], body: bytes, model: ServedModel) -> T:
        return _run(job, body, Validator(model.card, model.codec, self._settings))

    def start(self, job: Job[T], body: bytes, model: ServedModel) -> asyncio.Future[T]:
        loop = asyncio.get_running_loop()
        if len(body) <= _THREAD_BYTES:
            return loop.run_in_executor(self._threads, self.run_inline, job, body, model)
        return loop.run_in_executor(self._child_thread, self._run_in_child, job, body, model)

    def _run_in_child(self, job: Job[T], body: bytes, model: ServedModel) -> T:
        child = self._live_child()
        assert child.stdin and child.stdout
        new_tokenizer = None if model.codec is self._child_codec else model.files
        self._child_codec = model.codec
        try:
            pickle.dump((job, body, model.card, self._settings, new_tokenizer), child.stdin)
            child.stdin.flush()
            result = pickle.load(child.stdout)
        except Exception:  # half a message may be left in a pipe, and would reach the next caller
            child.kill()
            child.wait()
            raise ApiError(500, "the process that reads large bodies died") from None
        if isinstance(result, Exception):
            raise result
        return cast(T, result)

    def _live_child(self) -> subprocess.Popen[bytes]:
        if not self._child or self._child.poll() is not None:
            command = [sys.executable, "-P", "-m", __name__]
            self._child = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            self._child_codec = None
        return self._child


def _run(job: Job[T], body: bytes, validator: Validator) -> T:
    try:
        return job(body, validator)
    except (Exception, KeyboardInterrupt):
        raise
    except BaseException as error:
        # A panic in the tokenizer's Rust is no `Exception`, so nothing would answer the caller.
        raise RuntimeError("parsing a body panicked") from error


def _serve_parent() -> None:
    """Ends when the parent does, since that closes the pipe."""
    while True:
        job, body, card, settings, new_tokenizer = pickle.load(sys.stdin.buffer)
        if new_tokenizer:
            codec = Codec(new_tokenizer)
        try:
            result = _run(job, body, Validator(card, codec, settings))
        except ApiError as error:
            result = error.with_traceback(None)
        except Exception:  # it is sent as text, since not every exception pickles
            result = RuntimeError(traceback.format_exc())
        pickle.dump(result, sys.stdout.buffer)
        sys.stdout.buffer.flush()
        del body, result  # or they would stay in memory until the next large body


if __name__ == "__main__":
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # as its parent does
    with contextlib.suppress(EOFError, BrokenPipeError, KeyboardInterrupt):
        _serve_parent()
