"""The processes under test: Redis, workers, gateways and HAProxy, all on loopback."""

import socket
import sys
from pathlib import Path
from typing import Any

from loadtest.harness.checkpoints import write_checkpoint
from loadtest.harness.fleet import ROOT, Process, RedisServer, Server, as_flags

# One entry per worker, on top of EVERY_WORKER. A replacement gets the settings of the one it replaces.
WORKERS: dict[str, dict[str, Any]] = {
    "worker-1": {},
    "worker-2": {},
    "worker-3": {},
    # While it is up the fleet is split, and while it is down the others compute their own prompts.
    "prefill-1": {"role": "prefill"},
}
EVERY_WORKER: dict[str, Any] = {
    "engine": "simulated",
    "step_ms": 10,
    "threads": 1,
    "served_model_name": "tiny",
    "kv_cache_memory": "256MiB",
    # Shorter than the longer streams, so that a SIGTERM finishes some and hands others over.
    "drain_timeout": 0.3,
}
# As examples/haproxy.cfg names them.
GATEWAYS = ("gateway-1", "gateway-2")


class Stack:
    def __init__(self, folder: Path, lease: float, sabotage: str | None) -> None:
        self.folder, self.lease, self._sabotage = folder, lease, sabotage
        self.servers: dict[str, Server] = {}  # the newest of each name
        self.launched: list[tuple[str, Server]] = []
        self.inference_port = self.control_port = 0
        self._model = write_checkpoint(folder / "model")
        self._haproxy: Process | None = None
        self.redis = RedisServer(folder)

    def start(self) -> None:
        for name in (*WORKERS, *GATEWAYS):
            self.launch(name)
        with _listener() as inference, _listener() as control:
            self.inference_port, self.control_port = (
                inference.getsockname()[1],
                control.getsockname()[1],
            )
            environment = {
                "INFERENCE_BIND": f"fd@{inference.fileno()}",
                "CONTROL_BIND": f"fd@{control.fileno()}",
                **{
                    g.upper().replace("-", "_"): f"127.0.0.1:{self.servers[g].port}"
                    for g in GATEWAYS
                },
            }
            self._haproxy = Process(
                ["haproxy", "-db", "-f", str(ROOT / "examples" / "haproxy.cfg")],
                self.folder / "haproxy.log",
                environment,
                [inference.fileno(), control.fileno()],
            )

    def launch(self, name: str) -> Server:
        previous = self.servers.get(name)
        # Only a process that starts together with Redis may skip the wait for other members.
        settings = {"redis": self.redis.url, "lease": self.lease, "fresh_redis": previous is None}
        if name in WORKERS:
            program, port = ["engine_worker.main", str(self._model)], 0
            settings |= EVERY_WORKER | WORKERS[name]
        else:
            module = (
                ["loadtest.chaos.sabotage", self._sabotage]
                if self._sabotage
                else ["gateway.cli.main"]
            )
            program, port = [*module, "gateway"], previous.port if previous else 0
            settings["drain_delay"] = self.lease
            settings["handoff_order"] = ("context-first", "generation-first")[GATEWAYS.index(name)]
        log = self.folder / f"{name}.{sum(name == other for other, _ in self.launched)}.log"
        server = self.servers[name] = Server(
            [sys.executable, "-m", *program, *as_flags(settings)], log, port
        )
        self.launched.append((name, server))
        return server

    def close(self) -> None:
        if self._haproxy:
            self._haproxy.kill()
        for _, server in self.launched:
            server.kill()
            server.http.close()
        self.redis.kill()


def _listener() -> socket.socket:
    return socket.create_server(("127.0.0.1", 0), backlog=1024)
