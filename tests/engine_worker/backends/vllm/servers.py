"""A vLLM server, real or not, and a relay that injects the same faults into either."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading

import httpx
from prometheus_client.parser import text_string_to_metric_families

from loadtest.harness.processes import clean_environment, free_port
from loadtest.harness.waiting import wait_for

STAND_IN = [sys.executable, "-m", "tests.engine_worker.backends.vllm.stand_in"]
_FAILURE = b'{"error": {"message": "the relay broke this call", "code": 500}}'


class Relay:
    def __init__(self, target):
        self.failing = None  # a request that holds these bytes is answered with 500
        self.delayed = 0  # pieces of token streams that have been kept in transit
        self._target, self._sockets, self._cut = target, set(), False
        self._passing = threading.Event()
        self._passing.set()
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    @contextlib.contextmanager
    def breaking(self, marker):
        self.failing = marker.encode()
        try:
            yield
        finally:
            self.failing = None

    @contextlib.contextmanager
    def delaying_tokens(self):
        self.delayed = 0
        self._passing.clear()
        try:
            yield
        finally:
            self._passing.set()

    @contextlib.contextmanager
    def cut(self):
        self._cut = True
        _hang_up(*self._sockets)
        try:
            yield
        finally:
            self._cut = False

    def close(self):
        _hang_up(self._listener, *self._sockets)
        self._listener.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(
                    target=self._forward, args=[self._listener.accept()[0]], daemon=True
                ).start()

    def _forward(self, client):
        with contextlib.suppress(OSError), client, socket.create_connection(self._target) as server:
            for end in (client, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._sockets.add(client)
            back = threading.Thread(target=self._send_back, args=[server, client], daemon=True)
            back.start()
            with contextlib.suppress(OSError):
                while not self._cut and (data := client.recv(1 << 16)):
                    if (failing := self.failing) and failing in data:
                        head = b"HTTP/1.1 500 X\r\nconnection: close\r\ncontent-length: %d\r\n\r\n"
                        client.sendall(head % len(_FAILURE) + _FAILURE)
                        _hang_up(server)
                    else:
                        server.sendall(data)
            _hang_up(client, server)
            back.join()
            self._sockets.discard(client)

    def _send_back(self, server, client):
        with contextlib.suppress(OSError):
            while data := server.recv(1 << 16):
                if b"data: " in data and not self._passing.is_set():
                    self.delayed += 1
                    self._passing.wait()
                client.sendall(data)
        _hang_up(client)


def _hang_up(*sockets):
    for each in sockets:
        with contextlib.suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)


class Vllm:
    """Already running at `url`, or else started by `command` plus the model and the address."""

    def __init__(self, model, log, command=STAND_IN, url=None):
        self._model, self._log, self._command = model, log, None if url else command
        self.url = url or f"http://127.0.0.1:{free_port()}"
        self.http = httpx.Client(base_url=self.url, timeout=120, trust_env=False, verify=False)
        self.relay = Relay((self.http.base_url.host, self.http.base_url.port))
        self._start()

    def held(self):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        names = ("vllm:num_requests_running", "vllm:num_requests_waiting")
        return sum(
            sample.value for family in families for sample in family.samples if sample.name in names
        )

    def is_paused(self):
        return self.http.get("/is_paused").json()["is_paused"]

    @contextlib.contextmanager
    def down(self):
        """It comes back on its boot weights. One that we can't kill is cut off and reset."""
        with self.relay.cut():
            self._stop()
            try:
                yield
            finally:
                self._start()

    def restart(self, command, model=None):
        with self.down():
            self._command, self._model = command, model or self._model

    @contextlib.contextmanager
    def hung(self):
        self._process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._process.send_signal(signal.SIGCONT)

    def close(self):
        self.relay.close()
        self._stop()
        self.http.close()

    def _start(self):
        if not self._command:
            reload = {"method": "reload_weights", "kwargs": {"weights_path": str(self._model)}}
            self.http.post("/collective_rpc", json=reload).raise_for_status()
            self.http.post(
                "/update_weight_version", json={"new_version": "default"}
            ).raise_for_status()
            self.http.post("/reset_prefix_cache?reset_running_requests=true").raise_for_status()
            self.http.post("/resume").raise_for_status()
            return
        command = [
            *self._command,
            str(self._model),
            "--host=127.0.0.1",
            f"--port={self.http.base_url.port}",
        ]
        with self._log.open("ab") as log:
            self._process = subprocess.Popen(
                command, stdout=log, stderr=log, env=clean_environment(), start_new_session=True
            )
        wait_for(self._answers, 600, self._log.read_text)

    def _answers(self):
        assert self._process.poll() is None, self._log.read_text()[-3000:]
        with contextlib.suppress(httpx.TransportError):
            return self.http.get("/health").is_success

    def _stop(self):
        if self._command:
            os.killpg(self._process.pid, signal.SIGKILL)  # its engine is a process of its own
            self._process.wait()
