"""The hub client's progress bars share standard error with the JSON log."""

import contextlib
import os
import pty
import subprocess
import sys
import termios

import pytest

from loadtest.harness.checkpoints import REAL_MODEL

LOCATE = """
import sys
from engine_worker.checkpoints.files import locate
model, *files = sys.argv[1:]
folder = locate(model, files)
assert all((folder / name).is_file() for name in files)
"""
BAR = "%|"


def start_locating(cache, files, stderr):
    environment = os.environ | {"HF_HUB_CACHE": str(cache)}
    environment.pop("HF_HUB_DISABLE_PROGRESS_BARS", None)
    command = [sys.executable, "-c", LOCATE, REAL_MODEL, *files]
    return subprocess.Popen(command, env=environment, stderr=stderr, text=True)


def output_in_a_pipe(cache, *files):
    process = start_locating(cache, files, subprocess.PIPE)
    _, output = process.communicate()
    assert process.returncode == 0, output
    return output


def output_at_a_terminal(cache, *files):
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 120))
    process = start_locating(cache, files, terminal)
    os.close(terminal)

    output = b""
    # On Linux, reading a terminal fails once its last writer has closed it.
    with open(screen, "rb", buffering=0) as reader, contextlib.suppress(OSError):
        while data := reader.read(4096):
            output += data
    assert process.wait() == 0, output
    return output.decode()


def test_a_log_gets_no_bars_from_a_download_or_a_cached_start(tmp_path):
    assert BAR not in output_in_a_pipe(tmp_path, "config.json")
    assert BAR not in output_in_a_pipe(tmp_path, "config.json")


@pytest.mark.slow
def test_a_terminal_gets_bars_only_while_a_file_is_missing(tmp_path):
    assert BAR in output_at_a_terminal(tmp_path, "config.json")
    assert BAR not in output_at_a_terminal(tmp_path, "config.json")
    assert BAR in output_at_a_terminal(tmp_path, "config.json", "generation_config.json")
