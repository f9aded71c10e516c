"""`tidegate serve`: a fleet for each model, on one machine and behind one port."""

import contextlib
import re
import secrets
from dataclasses import replace
from typing import Any

import httpx

from gateway.api.stored.storage import open_storages
from gateway.callers import Keys
from gateway.cli.banner import Served, banner
from gateway.cli.gateways import start_gateways
from gateway.cli.models import Model
from gateway.cli.serving_redis import ask_redis, redis_error, require_redis, start_private_redis
from gateway.cli.shares import Share, share_out
from gateway.cli.state_folder import StateFolder, state_folder
from gateway.cli.supervisor import Child, Supervisor, Terminated, python_module
from gateway.settings import MAY_DIFFER_BY_FLEET, GatewaySettings
from gateway.tracing import check_tracing
from readiness.changes import Snapshot
from readiness.records import Intent
from readiness.rules import Write
from readiness.store import REDIS_ERRORS, Store
from tidegate.protocol.model import ModelCard, parse_card
from tidegate.runtime.keys import bearer, is_loopback
from tidegate.runtime.lifetime import Fatal
from tidegate.runtime.listener import listen, url_of
from tidegate.runtime.logs import configure_logs
from tidegate.runtime.settings import ProcessSettings, as_environment, variable

_LOOPBACK = "127.0.0.1"
_WORKER_COUNTS = re.compile(r"^tidegate_workers\S* (\S+)", re.MULTILINE)


def serve(models: list[Model], shared: Model) -> None:
    """`shared` has the settings that hold for every model."""
    gateway = shared.gateway
    configure_logs("serve", gateway.log_level, gateway.log_format)
    # A broken keys file, --store or OTEL_ variable fails now, before a model is loaded.
    keys = Keys(gateway)
    check_tracing(gateway)
    if gateway.store:
        open_storages(gateway)
    if gateway.redis and any(each.settings.state_dir or each.settings.fresh for each in models):
        raise Fatal("with --redis the state is kept there; use another --fleet to start afresh")
    listener = listen(gateway.host, gateway.port)
    port = listener.getsockname()[1]
    url = _local_url(gateway.host, port)

    gateways: list[Child] = []
    workers: list[Child] = []
    with contextlib.ExitStack() as stack:
        folders = {} if gateway.redis else _open_state_folders(stack, models, port)
        saved = {
            model.fleet: folders[model.fleet].saved_intent(model.name)
            for model in models
            if folders
        }
        supervisor = stack.enter_context(contextlib.closing(Supervisor()))
        try:
            if gateway.redis:
                require_redis(gateway)
                models = keeping_the_default_fleet(models)
            else:
                models = _on_a_private_redis(supervisor, models, folders)
            for model in models:  # before any worker can name its boot weights as the fleet's
                _restore(model, saved.get(model.fleet))

            workers_of: dict[str, list[Child]] = {model.fleet: [] for model in models}
            for share in share_out(supervisor, models, shared.worker.gpu_memory_utilization):
                siblings = workers_of[share.model.fleet]
                siblings.append(_worker(share, len(siblings), is_alone=len(models) == 1))
                supervisor.start(siblings[-1])
            workers = [child for siblings in workers_of.values() for child in siblings]
            gateways = start_gateways(supervisor, _gateway_for(models), listener)

            served = []
            for model in models:
                card, snapshot = _wait_until_up(supervisor, url, model, workers_of[model.fleet])
                restored_from = folders[model.fleet].path if saved.get(model.fleet) else None
                served.append(Served(card, model.fleet, snapshot, restored_from))
            print(banner(url, served, keys), flush=True)
            supervisor.keep_alive()
        except Terminated:
            # The gateways' streams need the workers in order to finish, so the workers go last.
            supervisor.drain(gateways, gateway.drain_delay + gateway.drain_timeout)
            supervisor.drain(workers, 0)


def _local_url(host: str, port: int) -> str:
    """Where this machine reaches a server that listens on `host`."""
    listens_everywhere = host in ("0.0.0.0", "::")
    return url_of(_LOOPBACK if listens_everywhere else host, port)


def _open_state_folders(
    stack: contextlib.ExitStack, models: list[Model], port: int
) -> dict[str, StateFolder]:
    """By fleet."""
    state_dirs = [model.settings.state_dir for model in models]
    folders: dict[str, StateFolder] = {}
    for model in models:
        is_shared = state_dirs.count(model.settings.state_dir) > 1
        folder = state_folder(model, port, shares_state_dir=is_shared)
        if folder in folders.values():
            raise Fatal(
                f"{model.source} and another model would keep their state in {folder.path}; "
                "give each a name of its own, as in NAME=MODEL"
            )
        stack.enter_context(folder.in_use())
        folders[model.fleet] = folder
    for model in models:
        if model.settings.fresh:
            folders[model.fleet].forget()
    return folders


def _on_a_private_redis(
    supervisor: Supervisor, models: list[Model], folders: dict[str, StateFolder]
) -> list[Model]:
    private: dict[str, Any] = {
        "redis": start_private_redis(supervisor),
        "redis_password": None,
        "worker_key": models[0].gateway.worker_key or secrets.token_hex(16),
        "fresh_redis": True,
    }
    moved = []
    for model in models:
        gateway = replace(model.gateway, state_file=str(folders[model.fleet].file), **private)
        moved.append(replace(model, gateway=gateway, worker=replace(model.worker, **private)))
    supervisor.wait_until(lambda: not redis_error(moved[0].gateway))
    return moved


def keeping_the_default_fleet(models: list[Model]) -> list[Model]:
    """A model that was served alone on the user's Redis has its state under that name."""
    if any(model.fleet == "default" for model in models) or len(models) == 1:
        return models
    owner = ask_redis(models[0].in_fleet("default").worker, Store.read).intent.model
    return [
        model.in_fleet("default")
        if owner and owner.name == model.name and not model.settings.fleet
        else model
        for model in models
    ]


def _restore(model: Model, saved: Intent | None) -> None:
    if saved:
        ask_redis(model.worker, lambda store: store.write(Write(revision="", intent=saved)))


def _gateway_for(models: list[Model]) -> GatewaySettings:
    if len(models) == 1:
        return models[0].gateway
    per_fleet = []
    for model in models:
        # With its name, a gateway can tell a model that is still loading from an unknown one.
        names = model.gateway.served_model_name or (model.name,)
        values = as_environment(replace(model.gateway, served_model_name=names))
        for name in MAY_DIFFER_BY_FLEET:
            if value := values[variable(name)]:
                per_fleet.append(f"{model.fleet}:{name}={value}")
    defaults = {name: getattr(GatewaySettings, name) for name in MAY_DIFFER_BY_FLEET}
    fleets = ",".join(model.fleet for model in models)
    return replace(models[0].gateway, fleet=fleets, per_fleet=tuple(per_fleet), **defaults)


def _worker(share: Share, index: int, *, is_alone: bool) -> Child:
    model = share.model
    host = _worker_host(model)
    return Child(
        name=f"worker-{index}" if is_alone else f"{model.fleet}-worker-{index}",
        command=python_module("engine_worker.main", "--", model.source),
        environment=share.environment() | {variable("host"): host},
        open_listener=lambda: listen(host, 0),
        model=None if is_alone else model.name,
    )


def _worker_host(model: Model) -> str:
    """Workers stay on loopback unless --advertise says how other machines reach them."""
    worker = model.worker
    return worker.host if worker.advertise and not is_loopback(worker.host) else _LOOPBACK


def _wait_until_up(
    supervisor: Supervisor, url: str, model: Model, workers: list[Child]
) -> tuple[ModelCard, Snapshot]:
    fleet_url = f"{url}/fleets/{model.fleet}"
    cards = []
    with httpx.Client(timeout=0.5, trust_env=False) as client:

        def has_loaded(worker: Child) -> bool:
            worker_url = _local_url(_worker_host(model), worker.port)
            reply = _get(client, f"{worker_url}/model", model.worker.worker_key)
            if reply:
                cards.append(parse_card(reply.content))
            return reply is not None

        supervisor.wait_until(lambda: all(map(has_loaded, workers)))
        supervisor.wait_until(lambda: _workers_have_joined(client, fleet_url, len(workers)))
        snapshot = _wait_for_weights(supervisor, model.worker)
        # The gateway may not yet route to a worker that has only just caught up.
        supervisor.wait_until(lambda: _workers_have_joined(client, fleet_url, len(workers)))
    return cards[0], snapshot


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
            fleet = ask_redis(settings, Store.read)
        except REDIS_ERRORS:
            return False
        stale = [report for report in fleet.reports.values() if report.state == "stale"]
        is_fetching = any(not report.error for report in stale)
        return not is_fetching or fleet.intent.sleep is not None

    supervisor.wait_until(has_settled)
    return fleet


def _get(client: httpx.Client, url: str, key: str | None = None) -> httpx.Response | None:
    try:
        return client.get(url, headers=bearer(key))
    except httpx.TransportError:
        return None
