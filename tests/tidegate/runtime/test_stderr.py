"""A process's log, with readers that lag, stop or leave."""

import json
import os
import pty
import socket
import subprocess
import sys

import pytest

from loadtest.harness.processes import clean_environment

# Logs a number of lines, says so on standard output, and ends when its input does.
PROGRAM = """
import logging, sys
from tidegate.runtime.lifetime import Fatal, run_process
from tidegate.runtime.logs import configure_logs

async def main():
    for number in range(int(sys.argv[1])):
        logging.getLogger("tidegate").info("line", extra={"fields": {"number": number}})
    print("logged", flush=True)
    sys.stdin.read()
    exec(sys.argv[2])

configure_logs("test", "info", "json")
run_process("test", main)
"""
CHANNELS = {
    "pipe": os.pipe,
    "socket": lambda: [end.detach() for end in socket.socketpair()],
    "terminal": pty.openpty,
}


@pytest.fixture
def log_unread():
    """Returns once the program has logged its lines, of which none has been read."""
    started = []

    def start(lines, ending="pass", channel="pipe"):
        read_end, write_end = CHANNELS[channel]()
        process = subprocess.Popen(
            [sys.executable, "-c", PROGRAM, str(lines), ending],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=write_end,
            env=clean_environment(),
        )
        os.close(write_end)
        started.append(process)
        assert process.stdout.readline() == b"logged\n"
        return process, os.fdopen(read_end)

    yield start
    for process in started:
        process.kill()
        process.wait()


@pytest.mark.parametrize("channel", CHANNELS)
def test_lines_beyond_the_backlog_are_dropped_and_counted(log_unread, channel):
    _, log = log_unread(25_000, channel=channel)
    numbers = []
    with log:
        for entry in map(json.loads, log):
            if entry["event"] == "dropped log lines":
                break
            numbers.append(entry["number"])
    assert numbers == sorted(numbers)
    assert len(numbers) + entry["lines"] == 25_000


@pytest.mark.parametrize(
    ("ending", "status", "last_words"),
    [
        ("pass", 0, '"number":4999'),
        ("raise Fatal('the cause')", 2, "test: error: the cause"),
        ("1 / 0", 1, "ZeroDivisionError"),
    ],
)
def test_no_line_is_lost_at_exit(log_unread, ending, status, last_words):
    process, log = log_unread(5000, ending)
    process.stdin.close()
    with log:
        lines = log.readlines()
    assert [json.loads(line)["number"] for line in lines[:5000]] == list(range(5000))
    assert last_words in lines[-1]
    assert process.wait(30) == status


def test_exit_does_not_wait_for_ever_for_a_reader(log_unread):
    process, log = log_unread(5000, "raise Fatal('the cause')")
    with log:
        process.stdin.close()
        assert process.wait(30) == 2
