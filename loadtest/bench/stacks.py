"""The servers under measurement."""

import contextlib
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import httpx
import psutil

from loadtest.harness.checkpoints import REAL_MODEL
from loadtest.harness.fleet import Fleet, Process, free_port, is_listening
from loadtest.harness.waiting import wait_for


@dataclass(frozen=True)
class Relay:
    """A process between a client and a source of tokens."""

    port: int
    process: psutil.Process
    source_port: int

    def cpu_seconds(self) -> float:
        return sum(self.process.cpu_times()[:2])


@contextlib.contextmanager
def new_fleet(model: str = REAL_MODEL) -> Iterator[Fleet]:
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(Fleet(folder, model)) as fleet:
        yield fleet


@contextlib.contextmanager
def simulated_fleet(step_ms: float) -> Iterator[tuple[Relay, Fleet]]:
    with new_fleet() as fleet:
        fleet.start(
            step_ms=step_ms,
            served_model_name="bench",
            max_num_seqs=8192,
            max_num_batched_tokens=1 << 16,
        )
        yield (
            Relay(fleet.gateway.port, psutil.Process(fleet.gateway.pid), fleet.workers[0].port),
            fleet,
        )


@contextlib.contextmanager
def router_relay(program: str, step_ms: float) -> Iterator[Relay]:
    source, port = free_port(), free_port()
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        command = [sys.executable, "-m", "loadtest.bench.upstream", str(source), str(step_ms)]
        stack.callback(Process(command, Path(folder, "upstream.log")).kill)
        wait_for(lambda: is_listening(source))
        flags = f"--host 127.0.0.1 --port {port} --prometheus-host 127.0.0.1 --prometheus-port {free_port()}"
        flags += (
            f" --worker-urls http://127.0.0.1:{source} --policy round_robin --log-level warning"
        )
        router = Process([program, *flags.split()], Path(folder, "router.log"))
        stack.callback(router.kill)
        health = f"http://127.0.0.1:{port}/health"
        wait_for(
            lambda: is_listening(port) and httpx.get(health, trust_env=False).is_success,
            60,
            router.output,
        )
        yield Relay(port, psutil.Process(router.pid), source)
