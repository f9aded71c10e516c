"""The processes under test: Redis, workers, gateways and HAProxy, all on loopback."""

import resource
import sys
from collections.abc import Mapping
from pathlib import Path

import psutil

from loadtest.harness.checkpoints import CHAT_TEMPLATE, write_checkpoint
from loadtest.harness.haproxy import HAProxy
from loadtest.harness.processes import RedisServer, Server, as_flags
from loadtest.harness.proxy import Proxy
from loadtest.harness.versions import CHECKOUT, Version

EVERY_WORKER: dict[str, object] = {
    "step_ms": 10,
    "threads": 1,
    "served_model_name": "tiny",
    "kv_cache_memory": "256MiB",
    # Shorter than the longer streams, so that a SIGTERM finishes some and moves the others.
    "drain_timeout": 0.3,
}
# On top of EVERY_WORKER, by engine.
ENGINES: dict[str, dict[str, object]] = {
    "simulated": {},
    "torch": {
        # The pool is real memory here. This much still holds the longest request.
        "kv_cache_memory": "32MiB",
        # Every prompt then takes one step. If a commit could split one, the reference would have
        # to try every split.
        "max_num_batched_tokens": 65_536,
        "overlap": "on",  # as on a GPU
    },
}
# Each worker's settings on top of those. A replacement keeps the name and the settings.
WORKERS: dict[str, dict[str, object]] = {
    "worker-1": {},
    "worker-2": {},
    "worker-3": {},
    # While this one is up, prompts are handed off. While it is down, the others compute their own.
    "prefill-1": {"role": "prefill"},
}
# Gateways reach this worker through a proxy, in which its links can be made to fail.
PROXIED_WORKER = "worker-3"
# The gateways are named as in examples/haproxy.cfg.
_HANDOFF_ORDERS = {"gateway-1": "context-first", "gateway-2": "generation-first"}
GATEWAYS = tuple(_HANDOFF_ORDERS)
# This gateway is a supervisor, with two children that share its port.
SUPERVISED_GATEWAY = "gateway-2"
NAMES = (*WORKERS, *GATEWAYS)
# Above the 2.5 s that examples/haproxy.cfg may take to drop a gateway.
_DRAIN_DELAY = 3.5
# For each process and each of its children. One that a request makes ask for more fails.
_MEMORY_CAP = 2 << 30
# Like some published ones, it takes time with the square of the number of messages.
_TEMPLATE = "{% for a in messages %}{% for b in messages %}{% endfor %}{% endfor %}" + CHAT_TEMPLATE


def write_model(folder: Path, seed: int = 0) -> Path:
    return write_checkpoint(folder, seed=seed, chat_template=_TEMPLATE)


class Stack:
    def __init__(
        self,
        folder: Path,
        lease: float,
        engine: str,
        sabotage: str | None,
        versions: Mapping[str, Version],
        max_num_seqs: int | None = None,
    ) -> None:
        """`versions` is by name, for the processes that don't run this checkout."""
        self.folder = folder
        self.lease = lease
        self.engine = engine
        self.model = write_model(folder / "model")
        self.servers: dict[str, Server] = {}  # the newest of each name
        self.launched: list[tuple[str, Server]] = []  # all that ever ran, with their names
        # HAProxy's listeners. The first follows the gateways' readiness, and the second ignores it.
        self.inference_port = 0
        self.control_port = 0
        self._sabotage = sabotage
        self._max_num_seqs = max_num_seqs
        self.versions = versions
        self._haproxy: HAProxy | None = None
        self.link_proxy = Proxy()
        self.trainer_proxy = Proxy()  # to the control listener
        self.workers_to_redis = Proxy()
        self.gateways_to_redis = Proxy()
        self.redis_proxies = (self.workers_to_redis, self.gateways_to_redis)
        self.use_redis(RedisServer(folder))

    @property
    def takes_adapters(self) -> bool:
        """Not beside another release, whose workers may not know the flags."""
        return not self.versions

    def use_redis(self, redis: RedisServer) -> None:
        """New connections go to this server."""
        self.redis = redis
        for proxy in self.redis_proxies:
            proxy.target_port = redis.port

    def advertised_url(self, name: str) -> str:
        if name == PROXIED_WORKER:
            return f"http://{self.link_proxy.address}"
        return self.servers[name].url

    def process_count(self, gateway: str) -> int:
        # A supervisor would start its children without the sabotage.
        return 2 if gateway == SUPERVISED_GATEWAY and not self._sabotage else 1

    def processes(self, name: str) -> list[psutil.Process]:
        """The live processes of a worker or a gateway: itself, and any that it supervises."""
        server = self.servers[name]
        return [psutil.Process(server.pid), *server.gateway_children().values()]

    def start(self) -> None:
        for name in NAMES:
            self.launch(name)
        self._start_haproxy()

    def launch(self, name: str) -> None:
        """Start the worker or gateway of this name, for the first time or as a replacement."""
        previous = self.servers.get(name)
        to_redis = self.workers_to_redis if name in WORKERS else self.gateways_to_redis
        settings: dict[str, object] = {
            "redis": f"redis://{to_redis.address}",
            "lease": self.lease,
            # Only a process that starts together with Redis may skip the wait for other members.
            "fresh_redis": previous is None,
        }
        port = 0
        if name in WORKERS:
            program = ["engine_worker.main", str(self.model)]
            settings["engine"] = self.engine
            settings["max_num_seqs"] = self._max_num_seqs
            settings |= EVERY_WORKER | ENGINES[self.engine] | WORKERS[name]
            if self.takes_adapters:
                settings |= {"enable_lora": True, "max_loras": 2}
            if name == PROXIED_WORKER:
                settings["advertise"] = self.advertised_url(name)
        else:
            program = self._gateway_program()
            settings["processes"] = self.process_count(name)
            settings["drain_delay"] = _DRAIN_DELAY
            settings["handoff_order"] = _HANDOFF_ORDERS[name]
            if previous:
                port = previous.port  # where HAProxy looks for it

        predecessors = sum(other == name for other, _ in self.launched)
        server = Server(
            [sys.executable, "-m", *program, *as_flags(settings)],
            log=self.folder / f"{name}.{predecessors}.log",
            port=port,
            environment=self.versions.get(name, CHECKOUT).environment,
        )
        resource.prlimit(server.pid, resource.RLIMIT_DATA, (_MEMORY_CAP, _MEMORY_CAP))
        if name == PROXIED_WORKER:
            self.link_proxy.target_port = server.port
        self.servers[name] = server
        self.launched.append((name, server))

    def close(self) -> None:
        if self._haproxy:
            self._haproxy.kill()
        for _, server in self.launched:
            server.close()
        self.redis.kill()
        for proxy in (self.link_proxy, self.trainer_proxy, *self.redis_proxies):
            proxy.close()

    def _gateway_program(self) -> list[str]:
        if self._sabotage:
            return ["loadtest.chaos.sabotage", self._sabotage, "gateway"]
        return ["gateway.cli.main", "gateway"]

    def _start_haproxy(self) -> None:
        self._haproxy = HAProxy([self.servers[name] for name in GATEWAYS], self.folder)
        self.inference_port = self._haproxy.inference_port
        self.control_port = self._haproxy.control_port
        self.trainer_proxy.target_port = self.control_port
