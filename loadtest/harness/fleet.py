"""A real fleet on loopback: a Redis server, gateway processes and worker processes."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import httpx
import redis
from prometheus_client.parser import text_string_to_metric_families

from loadtest.harness.waiting import wait_for

ROOT = Path(__file__).parents[2]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def as_flags(settings):
    flags = []
    for name, value in settings.items():
        if value is not False and value is not None:
            flags.append(f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}"))
    return flags


def clean_environment(**extra):
    inherited = {
        name: value for name, value in os.environ.items() if not name.startswith("TIDEGATE_")
    }
    return (
        inherited
        | {"PYTHONPATH": os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])}
        | extra
    )


class Process:
    def __init__(self, command, log, environment=None, pass_fds=()):
        self.log = Path(log)
        with self.log.open("ab") as file:
            self.popen = subprocess.Popen(
                command,
                stdout=file,
                stderr=file,
                env=clean_environment(**environment or {}),
                pass_fds=pass_fds,
            )
        self.pid = self.popen.pid

    def signal(self, number):
        self.popen.send_signal(number)

    def kill(self):
        self.popen.kill()
        self.popen.wait()

    @contextlib.contextmanager
    def frozen(self):
        self.signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.signal(signal.SIGCONT)

    def output(self):
        return self.log.read_text(errors="replace")

    def events(self, name):
        lines = (
            json.loads(line)
            for line in self.output().split("\n")[:-1]
            if line.startswith('{"time"')
        )
        return [line for line in lines if line["event"] == name]


class RedisServer:
    def __init__(self, folder, *options):
        self.port, self._folder, self._options = free_port(), Path(folder), options
        self.url = f"redis://127.0.0.1:{self.port}"
        self.client = redis.Redis.from_url(self.url)
        self.start()

    def start(self):
        """Always empty, since it saves nothing."""
        command = [
            "redis-server",
            "--bind",
            "127.0.0.1",
            "--port",
            str(self.port),
            "--save",
            "",
            "--dir",
            str(self._folder),
        ]
        self.process = Process([*command, *self._options], self._folder / f"redis-{self.port}.log")
        wait_for(lambda: is_listening(self.port), describe=self.process.output)

    def kill(self):
        self.process.kill()
        self.client.connection_pool.disconnect()


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class Server(Process):
    """A gateway or a worker. It inherits its socket, so no other process can take the port first."""

    def __init__(self, command, log, port=0, key=None, environment=None):
        with socket.create_server(("127.0.0.1", port)) as listener:
            self.port = listener.getsockname()[1]
            super().__init__(
                [*command, f"--listen-fd={listener.fileno()}"],
                log,
                environment,
                [listener.fileno()],
            )
        self.url = f"http://127.0.0.1:{self.port}"
        self.http = httpx.Client(
            base_url=self.url,
            headers={"authorization": f"Bearer {key}"} if key else {},
            timeout=60,
            limits=httpx.Limits(max_connections=None),
            trust_env=False,
            verify=False,
        )

    def get(self, path, **options):
        return self.http.get(path, **options)

    def post(self, path, body=None, **options):
        return self.http.post(path, json=body, **options)

    def call(self, path, body=None, **params):
        """A POST that must succeed."""
        response = self.post(path, body, params=params)
        assert response.status_code == 200, response.text
        return response.json()

    def status(self):
        return self.get("/status").raise_for_status().json()

    def reason(self):
        return self.get("/ready").json()["reason"]

    def stats(self):
        return self.get("/stats").json()

    def samples(self):
        families = text_string_to_metric_families(self.get("/metrics").text)
        return [sample for family in families for sample in family.samples]

    def metric(self, name, **labels):
        return sum(
            s.value for s in self.samples() if s.name == name and labels.items() <= s.labels.items()
        )


class Fleet:
    """`common` holds the settings that gateways and workers share."""

    def __init__(self, folder, model, **common):
        self.folder, self.model = Path(folder), model
        self.redis = RedisServer(folder)
        self.common = {"redis": self.redis.url, "fresh_redis": True, **common}
        self.gateways, self.workers = [], []

    @property
    def gateway(self):
        return self.gateways[0]

    def start(self, workers=1, gateways=1, gateway=None, **worker):
        for _ in range(workers):
            self.add_worker(**worker)
        for _ in range(gateways):
            self.add_gateway(**gateway or {})
        self.wait_ready(workers)
        return self

    def add_worker(self, model=None, module="engine_worker.main", environment=None, **settings):
        defaults = {"engine": "simulated", "step_ms": 2, "threads": 1, "served_model_name": "tiny"}
        settings = defaults | self.common | settings
        command = [sys.executable, "-m", module, str(model or self.model), *as_flags(settings)]
        log = self.folder / f"worker-{len(self.workers)}.log"
        self.workers.append(
            Server(command, log, key=settings.get("worker_key"), environment=environment)
        )
        return self.workers[-1]

    def add_gateway(self, port=0, environment=None, **settings):
        command = [
            sys.executable,
            "-m",
            "gateway.cli.main",
            "gateway",
            *as_flags(self.common | settings),
        ]
        log = self.folder / f"gateway-{len(self.gateways)}.log"
        key = settings.get("admin_key") or settings.get("api_key")
        self.gateways.append(Server(command, log, port, key, environment))
        return self.gateways[-1]

    def wait_ready(self, workers):
        """Until every live gateway is ready, with a link to each of that many serving workers."""

        def ready(gateway):
            linked = sum(sample.name == "vllm:cache_config_info" for sample in gateway.samples())
            serving = gateway.metric("tidegate_workers", state="serving")
            return gateway.reason() is None and linked == serving == workers

        for gateway in _alive(self.gateways):
            wait_for(lambda: ready(gateway), 120, self.logs)  # noqa: B023

    def ready_key(self):
        return bool(self.redis.client.exists("tidegate:default:ready"))

    def intent(self):
        return json.loads(self.redis.client.hget("tidegate:default:state", "intent") or "{}")

    def total(self, name):
        return sum(worker.stats()[name] for worker in _alive(self.workers))

    def busy_worker(self):
        return wait_for(
            lambda: next((w for w in _alive(self.workers) if w.stats()["running"]), None)
        )

    def wait_clean(self):
        """Nothing runs, waits or holds blocks, in any process."""

        def leftovers():
            counts = {name: self.total(name) for name in ("running", "waiting", "kv_blocks_used")}
            return counts | {
                "requests": sum(g.status()["gateway_requests"] for g in _alive(self.gateways))
            }

        wait_for(lambda: not any(leftovers().values()), describe=leftovers)

    def logs(self):
        return "\n".join(
            f"--- {p.log.name}\n{p.output()[-3000:]}" for p in self.workers + self.gateways
        )

    def close(self):
        for server in self.gateways + self.workers:
            server.kill()
            server.http.close()
        self.redis.kill()


def _alive(processes):
    return [process for process in processes if process.popen.poll() is None]
