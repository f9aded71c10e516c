"""Compiling a large grammar in a child process first, to see whether a worker would survive it.

llguidance follows a chain of `$ref` by recursion, and a stack overflow kills the whole process.
Some grammars also take minutes to compile, and a thread can't be stopped.
"""

import functools
import resource
import signal
import subprocess
import sys
import threading

from llguidance import LLMatcher, LLTokenizer

TRIAL_STACK_BYTES = 8 << 20
_CPU_SECONDS = 20
# A trial costs a tenth of a second, so a grammar that is below both of these gets none. A schema
# can't be deeper than it has objects, and the trial's stack holds more than 700 levels.
_SAFE_OBJECTS = 400
_SAFE_LENGTH = 32 << 10


def check_survivable(lark: str) -> None:
    """Raises ValueError if it isn't. Whether the grammar is valid is for the real compilation."""
    if len(lark) <= _SAFE_LENGTH and lark.count("{") <= _SAFE_OBJECTS:
        return
    status = _exit_status(lark, _CPU_SECONDS)
    if status == -signal.SIGXCPU:
        raise ValueError(f"it takes more than {_CPU_SECONDS} s to compile")
    if status in (-signal.SIGSEGV, -signal.SIGBUS, -signal.SIGABRT):
        raise ValueError("it is too deeply nested or too large to compile")


# An agent sends the same tools with every turn.
@functools.lru_cache(maxsize=64)
def _exit_status(lark: str, cpu_seconds: int) -> int:
    command = [sys.executable, "-P", "-m", __name__, str(cpu_seconds)]
    child = subprocess.run(command, input=lark.encode(), capture_output=True, check=False)
    return child.returncode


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
