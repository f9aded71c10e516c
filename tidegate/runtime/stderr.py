"""Writing to standard error without ever waiting for its reader.

A line goes straight out when the system takes it at once. Otherwise it joins a backlog, which a
thread writes. O_NONBLOCK is no way to do this: the flag is shared with every process that has the
same standard error, such as the user's shell.
"""

import contextlib
import os
import select
import stat
import threading
import time
from collections import deque
from collections.abc import Callable

_STDERR = 2
_MAX_BACKLOG_BYTES = 1 << 20
# Waking the thread costs more than a write does, so it lets lines gather for this long.
_GATHER_SECONDS = 0.02
_PATIENCE_SECONDS = 2.0


class LineWriter:
    def __init__(self) -> None:
        # Called for each line that is dropped.
        self.on_drop: Callable[[], object] = lambda: None
        # Called with the number of dropped lines, once the reader takes lines again.
        self.on_recovery: Callable[[int], object] = lambda lines: None
        self._write_at_once = _choose_write()
        self._backlog: deque[bytes] = deque()
        self._backlog_bytes = 0  # includes what the thread is writing
        self._unreported_drops = 0
        # Re-entrant, because a signal's handler may log while the main thread is logging.
        self._lock = threading.RLock()
        self._has_backlog = threading.Event()
        self._thread: threading.Thread | None = None

    def write(self, line: str) -> None:
        data = f"{line}\n".encode(errors="backslashreplace")
        with self._lock:
            if not self._backlog_bytes:
                data = data[self._try_write(data) :]
            if data:
                self._write_later(data)

    def flush(self) -> None:
        """Wait for the backlog, but give up on a reader that has stopped taking it."""
        least = self._backlog_bytes
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while self._backlog_bytes and time.monotonic() < deadline:
            time.sleep(0.005)
            if self._backlog_bytes < least:
                least = self._backlog_bytes
                deadline = time.monotonic() + _PATIENCE_SECONDS

    def _try_write(self, data: bytes) -> int:
        """How many bytes went out."""
        if not self._write_at_once:
            return 0
        try:
            return self._write_at_once(data)
        except BlockingIOError:
            return 0
        except OSError:
            # Terminals, and pipes before Linux 6.4, refuse a write that may not wait.
            self._write_at_once = None
            return 0

    def _write_later(self, data: bytes) -> None:
        if self._backlog_bytes >= _MAX_BACKLOG_BYTES:
            self._count_drop()
            return
        self._backlog.append(data)
        self._backlog_bytes += len(data)
        if not self._thread:
            self._thread = threading.Thread(target=self._write_backlog, name="stderr", daemon=True)
            self._thread.start()
        if not self._has_backlog.is_set():
            self._has_backlog.set()

    def _count_drop(self) -> None:
        self._unreported_drops += 1
        self.on_drop()

    def _write_backlog(self) -> None:
        while True:
            self._has_backlog.wait()
            time.sleep(_GATHER_SECONDS)
            self._has_backlog.clear()
            while self._backlog:
                self._write_batch(self._take_batch())

    def _take_batch(self) -> list[bytes]:
        """Other processes may share the pipe, and only writes within PIPE_BUF are never mixed."""
        batch = [self._backlog.popleft()]
        size = len(batch[0])
        while self._backlog and size + len(self._backlog[0]) <= select.PIPE_BUF:
            size += len(self._backlog[0])
            batch.append(self._backlog.popleft())
        return batch

    def _write_batch(self, batch: list[bytes]) -> None:
        data = b"".join(batch)
        written = _write_and_wait(data)
        with self._lock:
            self._backlog_bytes -= len(data)
            if not written:
                for _ in batch:
                    self._count_drop()
            elif self._unreported_drops and self._backlog_bytes < _MAX_BACKLOG_BYTES // 2:
                lines = self._unreported_drops
                self._unreported_drops = 0
                self.on_recovery(lines)


def _choose_write() -> Callable[[bytes], int] | None:
    """A write that doesn't wait for a reader, if the system has one."""
    with contextlib.suppress(OSError):
        if stat.S_ISREG(os.fstat(_STDERR).st_mode):
            return lambda data: os.write(_STDERR, data)
    if hasattr(os, "RWF_NOWAIT"):
        return lambda data: os.pwritev(_STDERR, [data], -1, os.RWF_NOWAIT)
    return None


def _write_and_wait(data: bytes) -> bool:
    """False if the write failed, as it does when the reader has exited or the disk is full."""
    while data:
        try:
            data = data[os.write(_STDERR, data) :]
        except BlockingIOError:  # another process has set O_NONBLOCK
            select.select([], [_STDERR], [])
        except OSError:
            return False
    return True


stderr = LineWriter()
