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
from loadtest.harness.fleet import Fleet
from loadtest.harness.processes import Process, free_port, is_listening
from loadtest.harness.versions import Version
from loadtest.harness.waiting import wait_for


@dataclass(frozen=True)
class Relay:
    """A process between a client and a source of tokens: a gateway, or vllm-router."""

    port: int
    process: psutil.Process
    source_port: int
    # A gateway's source is a worker, which speaks over a link. The router's speaks OpenAI's API.
    source_is_worker: bool

    def cpu_seconds(self) -> float:
        times = self.process.cpu_times()
        return times.user + times.system

    def memory_bytes(self) -> int:
        return self.process.memory_info().rss


@contextlib.contextmanager
def new_fleet() -> Iterator[Fleet]:
    """A fleet for the real model, with no gateway or worker yet."""
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.closing(Fleet(folder, REAL_MODEL)) as fleet,
    ):
        yield fleet


@contextlib.contextmanager
def simulated_fleet(version: Version, step_ms: float) -> Iterator[Fleet]:
    """One gateway and one simulated worker, both of `version`."""
    with new_fleet() as fleet:
        yield fleet.start(
            gateway={"environment": version.environment},
            environment=version.environment,
            step_ms=step_ms,
            served_model_name="bench",
            max_num_seqs=8192,
            max_num_batched_tokens=1 << 16,
        )


def gateway_relay(fleet: Fleet) -> Relay:
    return Relay(
        port=fleet.gateway.port,
        process=psutil.Process(fleet.gateway.pid),
        source_port=fleet.workers[0].port,
        source_is_worker=True,
    )


@contextlib.contextmanager
def router_relay(program: str, step_ms: float) -> Iterator[Relay]:
    """vllm-router in front of a bare server that streams at the simulated worker's pace."""
    source_port = free_port()
    port = free_port()

    def is_healthy() -> bool:
        if not is_listening(port):
            return False
        return httpx.get(f"http://127.0.0.1:{port}/health", trust_env=False).is_success

    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as cleanup:
        command = [sys.executable, "-m", "loadtest.bench.upstream", str(source_port), str(step_ms)]
        source = Process(command, log=Path(folder, "upstream.log"))
        cleanup.callback(source.kill)
        wait_for(lambda: is_listening(source_port))

        command = [program, "--host", "127.0.0.1", "--port", str(port)]
        command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", str(free_port())]
        command += ["--worker-urls", f"http://127.0.0.1:{source_port}"]
        command += ["--policy", "round_robin", "--log-level", "warning"]
        router = Process(command, log=Path(folder, "router.log"))
        cleanup.callback(router.kill)
        wait_for(is_healthy, seconds=60, describe=router.output)

        yield Relay(
            port=port,
            process=psutil.Process(router.pid),
            source_port=source_port,
            source_is_worker=False,
        )
