"""The fast paths that an engine has had to do without, and why."""

import logging

from engine_worker.engines.interface import StartupError

log = logging.getLogger("tidegate.worker")

# A compiler's error may quote a whole kernel, and a cause goes into every page of metrics.
_LONGEST_CAUSE = 400


class Fallbacks:
    def __init__(self, *, are_fatal: bool = False) -> None:
        self._are_fatal = are_fatal
        # By the component that failed. Other threads read it, so it is replaced and never changed.
        self.causes: dict[str, str] = {}

    def take(self, component: str, instead: str, cause: str) -> None:
        """`instead` says what the engine will do. Raises StartupError if fallbacks are fatal."""
        if self._are_fatal:
            raise StartupError(f"--require-fast-paths rules out {instead}: {_one_line(cause)}")
        log.warning("%s, which is slower: %s", instead[0].upper() + instead[1:], cause)
        self.causes = self.causes | {component: _one_line(cause)}

    def clear(self, component: str) -> None:
        """For a component that is tried again after a sleep."""
        self.causes = {other: cause for other, cause in self.causes.items() if other != component}


def _one_line(cause: str) -> str:
    """A long cause keeps its two ends, which have the kind of error and the last word on it."""
    line = " ".join(cause.encode(errors="backslashreplace").decode().split())
    if len(line) <= _LONGEST_CAUSE:
        return line
    half = _LONGEST_CAUSE // 2
    return f"{line[:half]} ... {line[-half:]}"
