"""The receiving child, with the test in its worker's place."""

import sys
from subprocess import PIPE, Popen

import orjson
import pytest

from engine_worker.updates.receiver.messages import GroupSetup
from loadtest.harness.processes import clean_environment
from readiness.records import TransferProtocol


@pytest.mark.slow
def test_it_ends_quietly_when_its_reply_finds_the_worker_gone():
    """A worker's death closes both pipes, and the child may notice either of them first."""
    command = [sys.executable, "-m", "engine_worker.updates.receiver"]
    setup = GroupSetup("", 0, 1, 2, "gloo", "cpu", TransferProtocol("vllm-ipc"))
    with Popen(command, stdin=PIPE, stdout=PIPE, stderr=PIPE, env=clean_environment()) as child:
        child.stdout.close()
        child.stdin.write(orjson.dumps(setup) + b"\n")
        child.stdin.flush()
        assert child.stderr.read() == b""
        assert child.wait() == 0
