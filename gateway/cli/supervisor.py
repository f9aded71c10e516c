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

from tidegate.runtime.lifetime import ERROR_FILE, Fatal, ignore_hangups
from tidegate.runtime.settings import variable

log = logging.getLogger("tidegate.serve")

_POLL_SECONDS = 0.05
_FIRST_BACKOFF = 0.5
_LONGEST_BACKOFF = 30.0
# A child that ran for this long was not in a crash loop, so its backoff starts over.
_STABLE_SECONDS = 2 * _LONGEST_BACKOFF
# What a child gets for exiting, on top of the time that it may spend draining.
_EXIT_SECONDS = 5


@dataclass(eq=False)
class Child:
    name: str
    command: list[str]
    environment: dict[str, str] = field(default_factory=dict)
    # Called at each start, for the socket that the child inherits. The supervisor closes its own
    # copy once the child has it.
    open_listener: Callable[[], socket.socket] | None = None
    model: str | None = None  # named beside the cause of its exit, where there are several

    # The supervisor keeps the rest up to date.
    process: subprocess.Popen[bytes] | None = None  # None while it waits for a restart
    port: int = 0  # of the socket that it inherited
    started_at: float = 0.0
    restart_at: float = 0.0
    backoff: float = _FIRST_BACKOFF

    def has_exited(self) -> bool:
        return self.process is not None and self.process.poll() is not None


def python_module(module: str, *arguments: str) -> list[str]:
    """The command that runs a module. Without -P, files in the working folder could shadow ours."""
    return [sys.executable, "-P", "-m", module, *arguments]


class Terminated(Exception):
    """SIGTERM has arrived."""


class Supervisor:
    def __init__(self) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="tidegate-"))
        self.children: list[Child] = []
        self._terminated = False
        self._reaper = _start_reaper(self.folder)
        ignore_hangups()
        signal.signal(signal.SIGTERM, self._on_sigterm)
        # A shell starts its background jobs with SIGINT ignored, and Python leaves it so. The usual
        # handler is put back, so that SIGINT stops the supervisor however it was started.
        signal.signal(signal.SIGINT, signal.default_int_handler)

    def start(self, child: Child) -> None:
        self.children.append(child)
        self._spawn(child)

    def wait_until(self, condition: Callable[[], bool]) -> None:
        """For start-up, when a child's exit is fatal. Raises Terminated on SIGTERM."""
        while not condition():
            self._sleep()
            for child in self.children:
                if child.has_exited():
                    raise Fatal(self._exit_cause(child))

    def run_to_the_end(self, children: list[Child]) -> None:
        """For start-up, when a child's failure is fatal. Raises Terminated on SIGTERM."""
        for child in children:
            self.start(child)
        running = list(children)
        while running:
            self._sleep()
            for child in [each for each in running if each.has_exited()]:
                if child.process and child.process.returncode:
                    raise Fatal(self._exit_cause(child))
                running.remove(child)
                self.children.remove(child)

    def keep_alive(self) -> None:
        """Restart whatever exits, until SIGTERM raises Terminated."""
        while True:
            self._sleep()
            for child in self.children:
                if child.has_exited():
                    self._schedule_restart(child)
                elif not child.process and time.monotonic() >= child.restart_at:
                    # A process that is told that Redis is new trusts its list of members at once.
                    # That was safe at the first start, but Redis may have lost some since.
                    child.environment[variable("fresh_redis")] = ""
                    self._spawn(child)

    def drain(self, children: list[Child], drain_seconds: float) -> None:
        """Send SIGTERM, and wait for the children to drain and exit. `close` kills the late."""
        processes = [child.process for child in children if child.process]
        for process in processes:
            process.terminate()
        deadline = time.monotonic() + drain_seconds + _EXIT_SECONDS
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
        environment = os.environ | child.environment
        environment[ERROR_FILE] = str(self._error_file(child))
        inherited = []
        listener = child.open_listener() if child.open_listener else None
        if listener:
            inherited.append(listener.fileno())
            environment[variable("listen_fd")] = str(listener.fileno())
            child.port = listener.getsockname()[1]
        child.started_at = time.monotonic()
        child.process = subprocess.Popen(
            child.command,
            env=environment,
            stdin=subprocess.DEVNULL,
            pass_fds=inherited,
            process_group=self._reaper.pid,
        )
        if listener:
            listener.close()

    def _schedule_restart(self, child: Child) -> None:
        now = time.monotonic()
        if now - child.started_at > _STABLE_SECONDS:
            child.backoff = _FIRST_BACKOFF
        fields = {"cause": self._exit_cause(child), "in_seconds": child.backoff}
        log.warning(f"restarting {child.name}", extra={"fields": fields})
        child.process = None
        child.restart_at = now + child.backoff
        child.backoff = min(2 * child.backoff, _LONGEST_BACKOFF)

    def _error_file(self, child: Child) -> Path:
        return self.folder / f"{child.name}.error"

    def _exit_cause(self, child: Child) -> str:
        ending = self._ending(child)
        return f"{child.model}: {ending}" if child.model else ending

    def _ending(self, child: Child) -> str:
        """The fatal error that the child left in its file, or else how it ended."""
        assert child.process
        error_file = self._error_file(child)
        if error_file.exists():
            message = error_file.read_text()
            error_file.unlink()
            return message
        status = child.process.returncode
        if status < 0:
            return f"{child.name} was killed by signal {-status}"
        return f"{child.name} exited with status {status}"

    def _sleep(self) -> None:
        time.sleep(_POLL_SECONDS)
        if self._terminated:
            raise Terminated

    def _on_sigterm(self, number: int, frame: FrameType | None) -> None:
        self._terminated = True


def _start_reaper(folder: Path) -> subprocess.Popen[bytes]:
    script = Path(__file__).with_name("reaper.py")
    command = [sys.executable, "-I", "-S", str(script), str(folder)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, process_group=0)
