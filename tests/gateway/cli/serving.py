"""Running `tidegate serve` and the other commands as a user does."""

import subprocess
import sys
from pathlib import Path

import httpx

from loadtest.harness.processes import Process, clean_environment, free_port, is_listening
from loadtest.harness.waiting import wait_for

TIDEGATE = str(Path(sys.executable).with_name("tidegate"))
# `serve` starts several interpreters afresh, which is slow on a busy machine.
START_SECONDS = 120


def tidegate(*arguments, **environment):
    command = [TIDEGATE, *map(str, arguments)]
    return subprocess.run(
        command,
        capture_output=True,
        text=True,
        timeout=START_SECONDS,
        env=clean_environment(**environment),
    )


def assert_one_clear_line(done, words):
    said = [line for line in done.stderr.splitlines() if not line.startswith('{"time"')]
    assert done.returncode and len(said) == 1 and words in said[0], done.stderr


def wait_for_banner(output):
    wait_for(lambda: "curl" in output(), seconds=START_SECONDS, describe=output)


class Serve(Process):
    def __init__(self, models, port, flags, log, environment):
        simulated = ["--engine=simulated", "--step-ms=1"]
        command = [TIDEGATE, "serve", *map(str, [*models, *simulated, f"--port={port}", *flags])]
        super().__init__(command, log, environment)
        self.url = f"http://127.0.0.1:{port}"
        self.http = httpx.Client(base_url=self.url, trust_env=False, verify=False, timeout=30)

    def run(self, *arguments):
        done = tidegate(*arguments, TIDEGATE_URL=self.url)
        assert done.returncode == 0, done.stderr
        return done.stdout


def servers(folder, model):
    """For a fixture. Each start takes the same port, so a second one is a restart."""
    port = free_port()
    started = []

    def start(*flags, models=(model,), **environment):
        wait_for(lambda: not is_listening(port))
        server = Serve(models, port, flags, folder / f"serve-{len(started)}.log", environment)
        started.append(server)
        wait_for_banner(server.output)
        return server

    yield start
    for server in started:
        server.kill()
