"""`tidegate serve`: a whole fleet on one machine."""

import asyncio
import contextlib
import logging
import math
import os
import re
import secrets
import shutil
import subprocess
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from typing import TypeVar

import httpx

from gateway.api.stored.service import open_response_store
from gateway.callers import Keys
from gateway.cli.display import banner
from gateway.cli.gateways import start_gateways
from gateway.cli.state_folder import state_folder
from gateway.cli.supervisor import Child, Supervisor, Terminated, python_module
from gateway.settings import GatewaySettings
from gateway.tracing import check_tracing
from readiness.changes import Snapshot
from readiness.records import Intent
from readiness.rules import Write
from readiness.store import REDIS_ERRORS, Store
from tidegate.runtime.cores import usable_cores
from tidegate.runtime.keys import is_loopback
from tidegate.runtime.lifetime import Fatal
from tidegate.runtime.listener import listen, url_of
from tidegate.runtime.logs import configure_logs
from tidegate.runtime.redis_client import open_store, without_password
from tidegate.runtime.settings import (
    ProcessSettings,
    as_environment,
    count,
    number,
    setting,
    switch,
)
from tidegate.runtime.worker_settings import WorkerSettings

log = logging.getLogger("tidegate.serve")

T = TypeVar("T")
Settings = TypeVar("Settings", bound=ProcessSettings)

_LOOPBACK = "127.0.0.1"
_WORKER_COUNTS = re.compile(r"^tidegate_workers\S* (\S+)", re.MULTILINE)


@dataclass(frozen=True, kw_only=True)
class ServeSettings:
    workers: int = setting(1, "workers to start", count)
    prefill_workers: int = setting(0, "more workers that only compute prompts", number(int, 0))
    state_dir: str | None = setting(
        None,
        "folder that keeps the fleet's pause, history and choice of weights over a restart "
        "(default: one for each model and port, under XDG_STATE_HOME)",
    )
    fresh: bool = setting(False, "forget that state, and start from MODEL", switch)


def serve(
    model: str, settings: ServeSettings, gateway: GatewaySettings, worker: WorkerSettings
) -> None:
    configure_logs("serve", gateway.log_level, gateway.log_format)
    # A broken keys file, --store or OTEL_ variable fails now, before a model is loaded.
    keys = Keys(gateway)
    check_tracing(gateway)
    if gateway.store:
        open_response_store(gateway)
    if gateway.redis and (settings.state_dir or settings.fresh):
        raise Fatal("with --redis the state is kept there; use another --fleet to start afresh")
    listener = listen(gateway.host, gateway.port)
    port = listener.getsockname()[1]
    url = _local_url(gateway.host, port)
    model_name = worker.served_model_name or model
    # Workers stay on loopback unless --advertise says how other machines reach them.
    if not worker.advertise or is_loopback(worker.host):
        worker = replace(worker, host=_LOOPBACK)

    gateways: list[Child] = []
    workers: list[Child] = []
    with contextlib.ExitStack() as stack:
        folder = saved = None
        if not gateway.redis:
            folder = state_folder(settings.state_dir, model, worker, port)
            stack.enter_context(folder.in_use())
            if settings.fresh:
                folder.forget()
            saved = folder.saved_intent(model_name)
            gateway = replace(gateway, state_file=str(folder.file))
        supervisor = stack.enter_context(contextlib.closing(Supervisor()))
        try:
            if gateway.redis:
                _require_redis(gateway)
            else:
                redis_url = _start_private_redis(supervisor)
                worker_key = gateway.worker_key or secrets.token_hex(16)
                gateway = _with_private_redis(gateway, redis_url, worker_key)
                worker = _with_private_redis(worker, redis_url, worker_key)
                supervisor.wait_until(lambda: not _redis_error(gateway))
            if saved:  # before any worker can name its boot weights as the fleet's
                _ask_redis(gateway, lambda store: store.write(Write(revision="", intent=saved)))

            workers = _start_workers(supervisor, model, settings, worker)
            gateways = start_gateways(supervisor, gateway, listener)
            worker_urls = [_local_url(worker.host, child.port) for child in workers]
            _wait_for_fleet(supervisor, url, worker_urls)
            fleet = _wait_for_weights(supervisor, gateway)
            # The gateway may not yet route to a worker that has only just caught up.
            _wait_for_fleet(supervisor, url, worker_urls)

            restored_from = folder.path if folder and saved else None
            print(banner(url, model_name, fleet, keys, restored_from), flush=True)
            supervisor.keep_alive()
        except Terminated:
            # The gateways' streams need the workers in order to finish, so the workers go last.
            supervisor.drain(gateways, gateway.drain_delay + gateway.drain_timeout)
            supervisor.drain(workers, 0)


def _local_url(host: str, port: int) -> str:
    """Where this machine reaches a server that listens on `host`."""
    listens_everywhere = host in ("0.0.0.0", "::")
    return url_of(_LOOPBACK if listens_everywhere else host, port)


def _start_private_redis(supervisor: Supervisor) -> str:
    """Returns its URL, without waiting for it to answer."""
    # Whoever can write to Redis can steer the fleet, and every user of the machine can reach a TCP
    # port. So it listens only on a socket in the supervisor's private folder.
    folder = supervisor.folder
    socket_path = str(folder / "redis.sock")
    url = f"unix://{socket_path}"
    program = shutil.which("redis-server") or shutil.which("valkey-server")
    if program:
        address = ["--port", "0", "--unixsocket", socket_path]
        files = ["--save", "", "--dir", str(folder), "--logfile", str(folder / "redis.log")]
        supervisor.start(Child("redis", [program, *address, *files]))
        log.info("started a private Redis", extra={"fields": {"url": url}})
    else:
        supervisor.start(Child("redis", python_module("gateway.cli.embedded_redis", socket_path)))
        log.warning(
            "no redis-server or valkey-server is on PATH; using an embedded one (fakeredis)",
            extra={"fields": {"url": url}},
        )
    return url


def _with_private_redis(settings: Settings, url: str, worker_key: str) -> Settings:
    return replace(
        settings, redis=url, redis_password=None, worker_key=worker_key, fresh_redis=True
    )


def _require_redis(settings: ProcessSettings) -> None:
    assert settings.redis
    error = _redis_error(settings)
    if error:
        raise Fatal(f"can't reach Redis at {without_password(settings.redis)}: {error}")


def _redis_error(settings: ProcessSettings) -> Exception | None:
    try:
        _ask_redis(settings, lambda store: store.redis.ping())
    except REDIS_ERRORS as error:
        return error
    return None


def _ask_redis(settings: ProcessSettings, question: Callable[[Store], Awaitable[T]]) -> T:
    async def ask() -> T:
        store = open_store(settings)
        async with store.redis:
            return await question(store)

    return asyncio.run(ask())


def _start_workers(
    supervisor: Supervisor, model: str, counts: ServeSettings, settings: WorkerSettings
) -> list[Child]:
    main_role = "decode" if counts.prefill_workers else settings.role
    roles = [main_role] * counts.workers + ["prefill"] * counts.prefill_workers
    children = []
    for index, environment in enumerate(worker_environments(settings, roles)):
        child = Child(
            name=f"worker-{index}",
            command=python_module("engine_worker.main", "--", model),
            environment=environment,
            open_listener=lambda: listen(settings.host, 0),
        )
        supervisor.start(child)
        children.append(child)
    return children


def worker_environments(settings: WorkerSettings, roles: list[str]) -> list[dict[str, str]]:
    """For each role, the variables that give a worker its settings and its share of the machine."""
    workers = len(roles)
    gpus = []
    if workers > 1:
        # Left alone, each worker would take every core and most of the first GPU.
        cores_each = max(1, usable_cores() // workers)
        settings = replace(settings, threads=settings.threads or cores_each)
        if settings.device in ("auto", "cuda"):
            gpus = _visible_gpus()
    if gpus:
        workers_per_gpu = math.ceil(workers / len(gpus))
        memory_each = settings.gpu_memory_utilization / workers_per_gpu
        settings = replace(settings, gpu_memory_utilization=memory_each)

    environments = []
    for index, role in enumerate(roles):
        environment = as_environment(replace(settings, role=role))
        if gpus:
            environment["CUDA_VISIBLE_DEVICES"] = gpus[index % len(gpus)]
        environments.append(environment)
    return environments


def _visible_gpus() -> list[str]:
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        return [gpu for gpu in os.environ["CUDA_VISIBLE_DEVICES"].split(",") if gpu]
    if not shutil.which("nvidia-smi"):
        return []
    listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True).stdout
    return re.findall(r"UUID: (GPU-[^)]+)", listing)


def _wait_for_fleet(supervisor: Supervisor, url: str, worker_urls: list[str]) -> None:
    with httpx.Client(timeout=0.5, trust_env=False) as client:

        def workers_are_live() -> bool:
            return all(_get(client, f"{worker_url}/live") for worker_url in worker_urls)

        supervisor.wait_until(workers_are_live)
        supervisor.wait_until(lambda: _workers_have_joined(client, url, len(worker_urls)))


def _workers_have_joined(client: httpx.Client, url: str, expected: int) -> bool:
    # The fleet may have been paused before this start, so waiting for /ready to pass could take for
    # ever. The members are counted instead.
    ready = _get(client, f"{url}/ready")
    metrics = _get(client, f"{url}/metrics?scope=gateway")
    if not ready or not metrics:
        return False
    if ready.json()["reason"] in ("starting", "no_workers"):
        return False
    joined = sum(float(in_state) for in_state in _WORKER_COUNTS.findall(metrics.text))
    return joined >= expected


def _wait_for_weights(supervisor: Supervisor, settings: ProcessSettings) -> Snapshot:
    """Until every worker has the fleet's weights, or has said why it can't get them."""
    fleet = Snapshot(Intent(), {}, 0)

    def has_settled() -> bool:
        nonlocal fleet
        try:
            fleet = _ask_redis(settings, Store.read)
        except REDIS_ERRORS:
            return False
        stale = [report for report in fleet.reports.values() if report.state == "stale"]
        is_fetching = any(not report.error for report in stale)
        return not is_fetching or fleet.intent.sleep is not None

    supervisor.wait_until(has_settled)
    return fleet


def _get(client: httpx.Client, url: str) -> httpx.Response | None:
    try:
        return client.get(url)
    except httpx.TransportError:
        return None
