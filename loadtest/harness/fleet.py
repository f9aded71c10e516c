"""A real fleet on loopback: a Redis server, gateway processes and worker processes."""

import json
import sys
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, Self

from loadtest.harness.processes import (
    RedisServer,
    Server,
    as_flags,
    total_of,
)
from loadtest.harness.waiting import wait_for

_WORKER_DEFAULTS: dict[str, Any] = {
    "engine": "simulated",
    "step_ms": 2,
    "threads": 1,
    "served_model_name": "tiny",
}


class Fleet:
    """Settings become flags. `common` holds those that gateways and workers share."""

    def __init__(
        self,
        folder: Path | str,
        model: Path | str,
        shared_redis: RedisServer | None = None,
        **common: object,
    ) -> None:
        self.name = common.get("fleet", "default")
        self.folder = Path(folder)
        self.model = model
        self.redis = shared_redis or RedisServer(folder)
        self.common: dict[str, Any] = {"redis": self.redis.url, "fresh_redis": True, **common}
        self.gateways: list[Server] = []
        self.workers: list[Server] = []

    @property
    def gateway(self) -> Server:
        return self.gateways[0]

    def start(
        self,
        workers: int = 1,
        gateways: int = 1,
        gateway: Mapping[str, Any] | None = None,
        **worker: Any,
    ) -> Self:
        """`gateway` holds the arguments of `add_gateway`, and `worker` those of `add_worker`."""
        for _ in range(workers):
            self.add_worker(**worker)
        for _ in range(gateways):
            self.add_gateway(**(gateway or {}))
        self.wait_ready(workers)
        return self

    def add_worker(
        self,
        model: Path | str | None = None,
        module: str = "engine_worker.main",
        environment: Mapping[str, str] | None = None,
        **settings: Any,
    ) -> Server:
        settings = _WORKER_DEFAULTS | self.common | settings
        worker = Server(
            [sys.executable, "-m", module, str(model or self.model), *as_flags(settings)],
            log=self.folder / f"worker-{len(self.workers)}.log",
            key=settings.get("worker_key"),
            environment=environment,
        )
        self.workers.append(worker)
        return worker

    def add_gateway(
        self, port: int = 0, environment: Mapping[str, str] | None = None, **settings: Any
    ) -> Server:
        flags = as_flags(self.common | settings)
        keys = settings.get("admin_key") or settings.get("api_key")
        gateway = Server(
            [sys.executable, "-m", "gateway.cli.main", "gateway", *flags],
            log=self.folder / f"gateway-{len(self.gateways)}.log",
            port=port,
            key=keys[0] if isinstance(keys, list) else keys,
            environment=environment,
        )
        self.gateways.append(gateway)
        return gateway

    def wait_ready(self, workers: int) -> None:
        """Until every live gateway is ready, with a link to each of that many serving workers."""
        for gateway in _alive(self.gateways):
            wait_for(partial(_is_ready, gateway, workers), seconds=120, describe=self.logs)

    def ready_key(self) -> bool:
        return bool(self.redis.client.exists(f"tidegate:{self.name}:ready"))

    def intent(self) -> Any:
        stored = self.redis.client.hget(f"tidegate:{self.name}:state", "intent")
        return json.loads(stored or "{}")

    def total(self, name: str) -> int:
        """The sum of one figure of /stats over the live workers."""
        return sum(worker.stats()[name] for worker in _alive(self.workers))

    def busy_worker(self) -> Server:
        """Wait until some worker runs a request, and return it."""

        def first_busy() -> Server | None:
            for worker in _alive(self.workers):
                if worker.stats()["running"]:
                    return worker
            return None

        return wait_for(first_busy)

    def wait_clean(self) -> None:
        """Until nothing runs, waits or holds blocks, in any process."""
        wait_for(lambda: not any(self._leftovers().values()), describe=self._leftovers)

    def _leftovers(self) -> dict[str, int]:
        counts = {name: self.total(name) for name in ("running", "waiting", "kv_blocks_used")}
        statuses = [gateway.status() for gateway in _alive(self.gateways)]
        counts["requests"] = sum(status["gateway_requests"] for status in statuses)
        return counts

    def logs(self) -> str:
        """The end of every process's log."""
        sections = []
        for server in self.workers + self.gateways:
            sections.append(f"--- {server.log.name}\n{server.output()[-3000:]}")
        return "\n".join(sections)

    def close(self) -> None:
        for server in self.gateways + self.workers:
            server.close()
        self.redis.kill()


def _is_ready(gateway: Server, workers: int) -> bool:
    # First, since reading the metrics costs far more, on the cores that the workers need to start.
    if gateway.reason() is not None:
        return False
    samples = gateway.samples()
    # A gateway exports this metric once for each worker that it has a link to.
    linked = sum(sample.name == "vllm:cache_config_info" for sample in samples)
    serving = total_of(samples, "tidegate_workers", state="serving")
    return linked == serving == workers and gateway.reason() is None


def _alive(servers: list[Server]) -> list[Server]:
    return [server for server in servers if server.popen.poll() is None]
