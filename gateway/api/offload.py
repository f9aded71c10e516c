"""Where a body is planned, so that no body stalls other streams or the probes.

A small one is planned on the event loop, which is cheaper than a hand-over. A middling one goes to a
thread, since the tokeniser releases the interpreter. A large one goes to a child process, since the
JSON parser and the validator don't.
"""

import asyncio
import contextlib
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal

from gateway.api.planning import Planner
from gateway.dispatch.workers import ServedModel
from gateway.settings import GatewaySettings
from gateway.text.codec import Codec
from tidegate.runtime.errors import ApiError

Job = Literal["chat", "completion", "generate", "tokenize", "detokenize"]
INLINE_BYTES = 2 << 10
_THREAD_BYTES = 512 << 10


class Offload:
    def __init__(self, settings: GatewaySettings) -> None:
        self._settings = settings
        self._threads = ThreadPoolExecutor(2, "planning")
        # One at a time, which bounds the memory that large bodies take. Not a ProcessPoolExecutor,
        # which starts its process on the caller's thread and leaves it behind when the caller is killed.
        self._child_thread = ThreadPoolExecutor(1, "planning-child")
        self._child: subprocess.Popen[bytes] | None = None
        self._child_codec: Codec | None = None

    def inline(self, job: Job, body: bytes, model: ServedModel) -> Any:
        return getattr(Planner(model.card, model.codec, self._settings), job)(body)

    def start(self, job: Job, body: bytes, model: ServedModel) -> "asyncio.Future[Any]":
        loop = asyncio.get_running_loop()
        if len(body) <= _THREAD_BYTES:
            return loop.run_in_executor(self._threads, self.inline, job, body, model)
        return loop.run_in_executor(self._child_thread, self._in_child, job, body, model)

    def _in_child(self, job: Job, body: bytes, model: ServedModel) -> Any:
        if not self._child or self._child.poll() is not None:
            command = [sys.executable, "-P", "-m", __name__]
            self._child = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            self._child_codec = None
        assert self._child.stdin and self._child.stdout
        files, self._child_codec = (
            None if model.codec is self._child_codec else model.files,
            model.codec,
        )
        try:
            pickle.dump((job, body, model.card, self._settings, files), self._child.stdin)
            self._child.stdin.flush()
            result = pickle.load(self._child.stdout)
        except (OSError, EOFError, pickle.UnpicklingError):
            self._child.kill()
            self._child.wait()
            raise ApiError(500, "the process that reads large bodies died") from None
        if isinstance(result, ApiError):
            raise result
        return result


def _serve_parent() -> None:
    """Ends when the parent does, by the pipe's closing."""
    while True:
        job, body, card, settings, files = pickle.load(sys.stdin.buffer)
        if files:
            codec = Codec(files)
        try:
            result = getattr(Planner(card, codec, settings), job)(body)
        except ApiError as error:
            result = error.with_traceback(None)
        pickle.dump(result, sys.stdout.buffer)
        sys.stdout.buffer.flush()
        del body, result


if __name__ == "__main__":
    with contextlib.suppress(EOFError, BrokenPipeError, KeyboardInterrupt):
        _serve_parent()
