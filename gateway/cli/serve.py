"""`tidegate serve`, a whole fleet on one machine, and `tidegate gateway --processes`."""

import asyncio
import contextlib
import logging
import os
import re
import secrets
import shlex
import shutil
import socket
import subprocess
import sys
from dataclasses import dataclass, replace

import httpx
import orjson

from gateway.cli.supervisor import Child, Supervisor, Terminated
from gateway.settings import GatewaySettings
from readiness.store import REDIS_ERRORS
from tidegate.runtime.keys import bearer, is_loopback
from tidegate.runtime.lifetime import Fatal
from tidegate.runtime.logs import configure_logs
from tidegate.runtime.redis_client import open_store, without_password
from tidegate.runtime.server import listen, url_of
from tidegate.runtime.settings import ProcessSettings, as_environment, count, number, setting
from tidegate.runtime.worker_settings import WorkerSettings

log = logging.getLogger("tidegate.serve")

_LOOPBACK = "127.0.0.1"
_PYTHON = [sys.executable, "-P", "-m"]
_EXIT_SECONDS = 5


@dataclass(frozen=True, kw_only=True)
class ServeSettings:
    workers: int = setting(1, "workers to start", count)
    prefill_workers: int = setting(0, "more workers that only compute prompts", number(int, 0))


def serve(model: str, own: ServeSettings, gateway: GatewaySettings, worker: WorkerSettings) -> None:
    configure_logs("serve", gateway.log_level, gateway.log_format)
    listener = listen(gateway.host, gateway.port)
    url = url_of(
        _LOOPBACK if gateway.host in ("0.0.0.0", "::") else gateway.host, listener.getsockname()[1]
    )
    gateways: list[Child] = []
    workers: list[Child] = []
    with contextlib.closing(Supervisor()) as supervisor:
        try:
            if not gateway.redis:
                redis, key = _start_redis(supervisor), gateway.worker_key or secrets.token_hex(16)
                gateway = replace(
                    gateway, redis=redis, redis_password=None, worker_key=key, fresh_redis=True
                )
                worker = replace(
                    worker, redis=redis, redis_password=None, worker_key=key, fresh_redis=True
                )
                supervisor.wait_until(lambda: not _redis_error(gateway))
            elif error := _redis_error(gateway):
                raise Fatal(f"can't reach Redis at {without_password(gateway.redis)}: {error}")
            worker_urls: list[str] = []
            roles = ["decode" if own.prefill_workers else worker.role] * own.workers + [
                "prefill"
            ] * own.prefill_workers
            workers = [
                supervisor.start(child) for child in _workers(model, roles, worker, worker_urls)
            ]
            gateways = _start_gateways(supervisor, gateway, listener)
            with httpx.Client(
                timeout=0.5, trust_env=False, headers=bearer(gateway.api_key)
            ) as client:
                supervisor.wait_until(
                    lambda: all(_get(client, f"{worker_url}/live") for worker_url in worker_urls)
                )
                supervisor.wait_until(lambda: _has_settled(client, url, len(roles)))
            print(
                _welcome(url, worker.served_model_name or model, bool(gateway.api_key)), flush=True
            )
            supervisor.keep_alive()
        except Terminated:
            # Gateways first, since their streams need the workers.
            supervisor.drain(gateways, gateway.drain_delay + gateway.drain_timeout + _EXIT_SECONDS)
            supervisor.drain(workers, _EXIT_SECONDS)


def supervise_gateway(settings: GatewaySettings) -> None:
    open_store(settings)  # one line for a bad --redis, before any child starts
    listener = listen(settings.host, settings.port)
    with contextlib.closing(Supervisor()) as supervisor:
        children = _start_gateways(supervisor, settings, listener)
        with contextlib.suppress(Terminated):
            supervisor.keep_alive()
        supervisor.drain(children, settings.drain_delay + settings.drain_timeout + _EXIT_SECONDS)


def _start_redis(supervisor: Supervisor) -> str:
    if program := shutil.which("redis-server") or shutil.which("valkey-server"):
        # A socket in a private folder, so that no other user of the machine can steer the fleet.
        path = supervisor.folder / "redis.sock"
        options = [
            "--port",
            "0",
            "--unixsocket",
            str(path),
            "--save",
            "",
            "--dir",
            str(supervisor.folder),
        ]
        supervisor.start(
            Child("redis", [program, *options, "--logfile", str(supervisor.folder / "redis.log")])
        )
        url = f"unix://{path}"
        log.info("started a private Redis", extra={"fields": {"url": url}})
        return url
    with listen(_LOOPBACK, 0) as probe:
        port = probe.getsockname()[1]
    supervisor.start(Child("redis", [*_PYTHON, "gateway.cli.embedded_redis", str(port)]))
    url = f"redis://{_LOOPBACK}:{port}"
    log.warning(
        "no redis-server or valkey-server is on PATH; using an embedded one (fakeredis)",
        extra={"fields": {"url": url}},
    )
    return url


def _redis_error(settings: ProcessSettings) -> Exception | None:
    async def ping() -> None:
        async with open_store(settings).redis as redis:
            await redis.ping()

    try:
        asyncio.run(ping())
    except REDIS_ERRORS as error:
        return error
    return None


def _workers(
    model: str, roles: list[str], settings: WorkerSettings, urls: list[str]
) -> list[Child]:
    """Shares out the cores and the GPUs. Each worker's URL is added to `urls` when it starts."""
    total = len(roles)
    host = settings.host if settings.advertise and not is_loopback(settings.host) else _LOOPBACK

    def listener() -> socket.socket:
        bound = listen(host, 0)
        urls.append(
            url_of(_LOOPBACK if host in ("0.0.0.0", "::") else host, bound.getsockname()[1])
        )
        return bound

    gpus = _gpus() if total > 1 and settings.device in ("auto", "cuda") else []
    settings = replace(settings, host=host)
    if total > 1:
        settings = replace(
            settings, threads=settings.threads or max(1, (os.cpu_count() or 1) // total)
        )
    if gpus:
        sharers = -(-total // len(gpus))
        settings = replace(
            settings, gpu_memory_utilization=settings.gpu_memory_utilization / sharers
        )
    children = []
    for index, role in enumerate(roles):
        environment = as_environment(replace(settings, role=role)) | (
            {"CUDA_VISIBLE_DEVICES": gpus[index % len(gpus)]} if gpus else {}
        )
        children.append(
            Child(
                f"worker-{index}",
                [*_PYTHON, "engine_worker.main", "--", model],
                environment,
                listener,
            )
        )
    return children


def _gpus() -> list[str]:
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        return [gpu for gpu in os.environ["CUDA_VISIBLE_DEVICES"].split(",") if gpu]
    if not shutil.which("nvidia-smi"):
        return []
    listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True).stdout
    return re.findall(r"UUID: (GPU-[^)]+)", listing)


def _start_gateways(
    supervisor: Supervisor, settings: GatewaySettings, listener: socket.socket
) -> list[Child]:
    children = []
    for index in range(settings.processes):
        environment = as_environment(replace(settings, processes=1, process_index=index))
        if settings.processes > 1:
            environment["PROMETHEUS_MULTIPROC_DIR"] = str(supervisor.folder)
        command = [*_PYTHON, "gateway.cli.main", "gateway"]
        children.append(
            supervisor.start(Child(f"gateway-{index}", command, environment, listener.dup))
        )
    return children


def _get(client: httpx.Client, url: str) -> httpx.Response | None:
    try:
        return client.get(url)
    except httpx.TransportError:
        return None


def _has_settled(client: httpx.Client, url: str, workers: int) -> bool:
    """Whether the workers have joined. A fleet on the user's own Redis may be paused, and so never ready."""
    ready, metrics = _get(client, f"{url}/ready"), _get(client, f"{url}/metrics?scope=gateway")
    if not ready or not metrics or ready.json()["reason"] in ("starting", "no_workers"):
        return False
    return (
        sum(map(float, re.findall(r"^tidegate_workers\S* (\S+)", metrics.text, re.MULTILINE)))
        >= workers
    )


def _welcome(url: str, model: str, has_key: bool) -> str:
    body = orjson.dumps(
        {
            "messages": [{"role": "user", "content": "Why are there tides?"}],
            "max_tokens": 64,
            "stream": True,
        }
    )
    key = ' -H "Authorization: Bearer $TIDEGATE_API_KEY"' if has_key else ""
    return (
        f"\nServing {model} at {url}/v1\n\n"
        f"  curl -N {url}/v1/chat/completions -H 'Content-Type: application/json'{key} "
        f"-d {shlex.quote(body.decode())}\n"
    )
