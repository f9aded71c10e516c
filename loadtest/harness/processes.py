"""Single processes on loopback: any program, a Redis server, and a gateway or a worker."""

import contextlib
import json
import os
import signal
import socket
import subprocess
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import httpx
import psutil
import redis
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from loadtest.harness.waiting import wait_for

ROOT = Path(__file__).parents[2]


def port_of(listener: socket.socket) -> int:
    port: int = listener.getsockname()[1]
    return port


def free_port() -> int:
    """A port that the system gives to nobody else for a minute. Binding it takes SO_REUSEADDR."""
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        socket.create_connection(listener.getsockname()),
    ):
        # The end that closes first stays in TIME_WAIT, which holds its port.
        listener.accept()[0].close()
        return port_of(listener)


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def as_flags(settings: Mapping[str, object]) -> list[str]:
    """True gives a flag without a value. False and None give no flag, and a list repeats it."""
    flags = []
    for name, value in settings.items():
        flag = "--" + name.replace("_", "-")
        if value is True:
            flags.append(flag)
        elif isinstance(value, list):
            flags += [f"{flag}={each}" for each in value]
        elif value is not False and value is not None:
            flags.append(f"{flag}={value}")
    return flags


def clean_environment(**extra: str) -> dict[str, str]:
    """Our environment without Tidegate's settings, and with this checkout on Python's path."""
    environment = {}
    for name, value in os.environ.items():
        if not name.startswith("TIDEGATE_"):
            environment[name] = value
    environment["PYTHONPATH"] = str(ROOT) + os.pathsep + os.environ.get("PYTHONPATH", "")
    return environment | extra


class Process:
    """A running program whose output goes to a log file."""

    # The tests put a quicker way to start a program here.
    launch: ClassVar[Callable[..., subprocess.Popen[bytes]]] = subprocess.Popen

    def __init__(
        self,
        command: Sequence[str | Path],
        log: Path | str,
        environment: Mapping[str, str] | None = None,
        pass_fds: Sequence[int] = (),
    ) -> None:
        self.log = Path(log)
        with self.log.open("ab") as file:
            self.popen = Process.launch(
                command,
                stdout=file,
                stderr=file,
                env=clean_environment(**(environment or {})),
                pass_fds=pass_fds,
            )
        self.pid = self.popen.pid

    def signal(self, number: int) -> None:
        self.popen.send_signal(number)

    def kill(self) -> None:
        self.popen.kill()
        self.popen.wait()

    @contextlib.contextmanager
    def frozen(self) -> Iterator[None]:
        self.signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.signal(signal.SIGCONT)

    def output(self) -> str:
        return self.log.read_text(errors="replace")

    def records(self) -> list[dict[str, Any]]:
        """The log's JSON lines."""
        # The process may be in the middle of a line, so what follows the last newline is left out.
        whole_lines = self.output().split("\n")[:-1]
        return [json.loads(line) for line in whole_lines if line.startswith('{"time"')]

    def events(self, name: str) -> list[dict[str, Any]]:
        """The records whose event is `name`."""
        return [record for record in self.records() if record["event"] == name]


class RedisServer:
    def __init__(self, folder: Path | str, *options: str) -> None:
        self._folder = Path(folder)
        self._options = options
        self.snapshot = self._folder / "dump.rdb"
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}"
        self.client = redis.Redis.from_url(self.url)
        self.start()

    def start(self) -> None:
        """The server saves nothing by itself, so it starts empty unless there is a `snapshot`."""
        command = ["redis-server", "--bind", "127.0.0.1", "--port", str(self.port)]
        command += ["--save", "", "--dir", str(self._folder)]
        command += self._options
        self.process = Process(command, log=self._folder / f"redis-{self.port}.log")
        wait_for(lambda: is_listening(self.port), describe=self.process.output)

    def kill(self) -> None:
        self.process.kill()
        self.client.connection_pool.disconnect()


class Server(Process):
    """A gateway or a worker, with an HTTP client for it."""

    def __init__(
        self,
        command: Sequence[str],
        log: Path | str,
        port: int = 0,
        key: str | None = None,
        environment: Mapping[str, str] | None = None,
    ) -> None:
        # Another process could take a free port before the server binds it, so we bind it here
        # and the server inherits the socket.
        with socket.create_server(("127.0.0.1", port)) as listener:
            self.port = port_of(listener)
            command = [*command, f"--listen-fd={listener.fileno()}"]
            super().__init__(command, log, environment, pass_fds=[listener.fileno()])
        self.url = f"http://127.0.0.1:{self.port}"
        self.http = httpx.Client(
            base_url=self.url,
            headers={"authorization": f"Bearer {key}"} if key else {},
            timeout=60,
            limits=httpx.Limits(max_connections=None),
            trust_env=False,
            verify=False,
        )

    def close(self) -> None:
        self.kill()
        self.http.close()

    def gateway_children(self) -> dict[int, psutil.Process]:
        """The live children of a gateway with --processes, by their index."""
        children = {}
        for child in psutil.Process(self.pid).children():
            # One that has just been killed has no environment any more.
            with contextlib.suppress(psutil.Error):
                index = child.environ().get("TIDEGATE_PROCESS_INDEX")
                if index:
                    children[int(index)] = child
        return children

    def get(self, path: str, **options: Any) -> httpx.Response:
        return self.http.get(path, **options)

    def post(self, path: str, body: object = None, **options: Any) -> httpx.Response:
        return self.http.post(path, json=body, **options)

    def call(self, path: str, body: object = None, **params: object) -> Any:
        """A POST that must succeed. Returns the reply's JSON."""
        response = self.post(path, body, params=params)
        assert response.status_code == 200, response.text
        return response.json()

    def status(self) -> Any:
        return self.get("/status").raise_for_status().json()

    def reason(self) -> str | None:
        """Why the server is not ready, or None if it is."""
        reason: str | None = self.get("/ready").json()["reason"]
        return reason

    def stats(self) -> Any:
        return self.get("/stats").json()

    def samples(self) -> list[Sample]:
        samples = []
        for family in text_string_to_metric_families(self.get("/metrics").text):
            samples += family.samples
        return samples

    def metric(self, name: str, **labels: str) -> float:
        return total_of(self.samples(), name, **labels)


def total_of(samples: list[Sample], name: str, **labels: str) -> float:
    """The sum of the metric's samples that have at least these labels."""
    total: float = 0
    for sample in samples:
        if sample.name == name and labels.items() <= sample.labels.items():
            total += sample.value
    return total
