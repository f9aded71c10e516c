"""Child processes that are restarted when they crash, and never outlive their supervisor."""

import logging
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType

from tidegate.runtime.lifetime import ERROR_FILE, Fatal
from tidegate.runtime.settings import variable

log = logging.getLogger("tidegate.serve")

_POLL_SECONDS = 0.05
_FIRST_BACKOFF, _LONGEST_BACKOFF = 0.5, 30.0


@dataclass(eq=False)
class Child:
    name: str
    command: list[str]
    environment: dict[str, str] = field(default_factory=dict)
    # Gives the socket that it inherits. The supervisor's copy is closed once the child has it.
    listener: Callable[[], socket.socket] | None = None
    process: subprocess.Popen[bytes] | None = None
    started_at: float = 0.0
    restart_at: float = 0.0
    backoff: float = _FIRST_BACKOFF


class Terminated(Exception):
    """SIGTERM has arrived."""


class Supervisor:
    def __init__(self) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="tidegate-"))
        self.children: list[Child] = []
        self._terminated = False
        reaper = [
            sys.executable,
            "-I",
            "-S",
            str(Path(__file__).with_name("reaper.py")),
            str(self.folder),
        ]
        self._reaper = subprocess.Popen(reaper, stdin=subprocess.PIPE, process_group=0)
        signal.signal(signal.SIGTERM, self._on_sigterm)
        # A shell starts its background jobs with SIGINT ignored.
        signal.signal(signal.SIGINT, signal.default_int_handler)

    def start(self, child: Child) -> Child:
        self.children.append(child)
        self._spawn(child)
        return child

    def wait_until(self, condition: Callable[[], bool]) -> None:
        """For start-up, when a child's exit is fatal."""
        while not condition():
            self._pause()
            for child in self.children:
                if child.process and child.process.poll() is not None:
                    raise Fatal(self._last_words(child))

    def keep_alive(self) -> None:
        """Restart whatever exits, until SIGTERM."""
        while True:
            self._pause()
            for child in self.children:
                now = time.monotonic()
                if child.process and child.process.poll() is not None:
                    if now - child.started_at > 2 * _LONGEST_BACKOFF:
                        child.backoff = _FIRST_BACKOFF
                    fields = {"cause": self._last_words(child), "in_seconds": child.backoff}
                    log.warning(f"restarting {child.name}", extra={"fields": fields})
                    child.process, child.restart_at = None, now + child.backoff
                    child.backoff = min(2 * child.backoff, _LONGEST_BACKOFF)
                elif not child.process and now >= child.restart_at:
                    child.environment[variable("fresh_redis")] = ""  # by now Redis has a history
                    self._spawn(child)

    def drain(self, children: list[Child], seconds: float) -> None:
        processes = [child.process for child in children if child.process]
        for process in processes:
            process.terminate()
        deadline = time.monotonic() + seconds
        while any(process.poll() is None for process in processes) and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)

    def close(self) -> None:
        """Kill whatever is left, and return once it has gone."""
        processes = [child.process for child in self.children if child.process]
        for process in processes:
            process.kill()
        for process in processes:
            process.wait()
        self._reaper.communicate()

    def _spawn(self, child: Child) -> None:
        environment = (
            os.environ | child.environment | {ERROR_FILE: str(self.folder / f"{child.name}.error")}
        )
        listener = child.listener() if child.listener else None
        if listener:
            environment[variable("listen_fd")] = str(listener.fileno())
        child.started_at = time.monotonic()
        child.process = subprocess.Popen(
            child.command,
            env=environment,
            stdin=subprocess.DEVNULL,
            pass_fds=[listener.fileno()] if listener else [],
            process_group=self._reaper.pid,
        )
        if listener:
            listener.close()

    def _last_words(self, child: Child) -> str:
        assert child.process
        path, status = self.folder / f"{child.name}.error", child.process.returncode
        if path.exists():
            words = path.read_text()
            path.unlink()
            return words
        how = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
        return f"{child.name} {how}"

    def _pause(self) -> None:
        time.sleep(_POLL_SECONDS)
        if self._terminated:
            raise Terminated

    def _on_sigterm(self, number: int, frame: FrameType | None) -> None:
        self._terminated = True
