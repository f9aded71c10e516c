"""Compiling a large grammar in a child process first, to see whether a worker would survive it.

llguidance follows a chain of `$ref` by recursion, and a stack overflow kills the whole process.
Some grammars also take minutes to compile, and a thread can't be stopped.
"""

import contextlib
import hashlib
import resource
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from subprocess import DEVNULL, PIPE

from llguidance import LLMatcher, LLTokenizer

TRIAL_STACK_BYTES = 8 << 20
_CPU_SECONDS = 20
# A trial costs a tenth of a second, so a grammar that is below all of these gets none. A schema
# can't be deeper than it has objects, and the trial's stack holds more than 700 levels.
_SAFE_OBJECTS = 400
_SAFE_LENGTH = 32 << 10
_SAFE_PATTERNS = 16
_POLL_SECONDS = 0.05
_REMEMBERED = 64

# By the grammar's hash, the oldest first. An agent sends the same tools with every turn.
_exit_statuses: dict[bytes, int] = {}
_exit_statuses_lock = threading.Lock()


def needs_trial(lark: str) -> bool:
    is_large = len(lark) > _SAFE_LENGTH or lark.count("{") > _SAFE_OBJECTS
    # llguidance intersects each pair of such patterns, however short they are.
    has_many_patterns = '"patternProperties"' in lark or lark.count('"pattern"') > _SAFE_PATTERNS
    return is_large or has_many_patterns


def check_survivable(lark: str, is_wanted: Callable[[], bool]) -> None:
    """Raises ValueError if it isn't. Whether the grammar is valid is for the real compilation.

    Once `is_wanted` is false, it returns with no verdict.
    """
    if not needs_trial(lark):
        return
    status = _exit_status(lark.encode(), is_wanted)
    if status == -signal.SIGXCPU:
        raise ValueError(f"it takes more than {_CPU_SECONDS} s to compile")
    if status in (-signal.SIGSEGV, -signal.SIGBUS, -signal.SIGABRT):
        raise ValueError("it is too deeply nested or too large to compile")


def _exit_status(lark: bytes, is_wanted: Callable[[], bool]) -> int | None:
    key = hashlib.sha256(lark).digest()
    status = _exit_statuses.get(key)
    if status is None:
        status = _try_in_a_child(lark, is_wanted)
    if status is not None:
        with _exit_statuses_lock:
            _exit_statuses[key] = status
            if len(_exit_statuses) > _REMEMBERED:
                del _exit_statuses[next(iter(_exit_statuses))]
    return status


def _try_in_a_child(lark: bytes, is_wanted: Callable[[], bool]) -> int | None:
    command = [sys.executable, "-P", "-m", __name__, str(_CPU_SECONDS)]
    with subprocess.Popen(command, stdin=PIPE, stdout=DEVNULL, stderr=DEVNULL) as child:
        assert child.stdin
        with contextlib.suppress(BrokenPipeError), child.stdin:
            child.stdin.write(lark)
        while is_wanted():
            with contextlib.suppress(subprocess.TimeoutExpired):
                return child.wait(_POLL_SECONDS)
        child.kill()
    return None


def _compile(lark: str) -> None:
    matcher = LLMatcher(LLTokenizer("byte"), LLMatcher.grammar_from_lark(lark), log_level=0)
    if not matcher.is_error():
        matcher.compute_bitmask()


def _run_trial(lark: str, cpu_seconds: int) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_CPU, (cpu_seconds, cpu_seconds + 1))
    threading.stack_size(TRIAL_STACK_BYTES)
    thread = threading.Thread(target=_compile, args=[lark])
    thread.start()
    thread.join()


if __name__ == "__main__":
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # as its parent does
    _run_trial(sys.stdin.buffer.read().decode(), int(sys.argv[1]))
