"""`tidegate gateway`: one gateway process, or several that share a port."""

import contextlib
import socket
from dataclasses import replace

from gateway.api.stored.storage import open_storages
from gateway.callers import Keys
from gateway.cli.supervisor import Child, Supervisor, Terminated, python_module
from gateway.process import run_gateway
from gateway.settings import GatewaySettings
from gateway.tracing import check_tracing
from tidegate.runtime.lifetime import run_process
from tidegate.runtime.listener import listen
from tidegate.runtime.logs import configure_logs
from tidegate.runtime.redis_client import open_store
from tidegate.runtime.settings import as_environment, variable


def run_gateways(settings: GatewaySettings) -> None:
    # Siblings write to one log, so each says which of them it is.
    process_index = settings.process_index if settings.siblings_lock else None
    configure_logs("gateway", settings.log_level, settings.log_format, process_index=process_index)
    if settings.processes > 1:
        _supervise(settings)
    else:
        run_process("tidegate", lambda: run_gateway(settings))


def _supervise(settings: GatewaySettings) -> None:
    # With a bad setting, every child would fail and be restarted for ever. These fail once instead.
    open_store(settings)
    open_storages(settings)
    Keys(settings)
    check_tracing(settings)
    listener = listen(settings.host, settings.port, settings.listen_fd)
    with contextlib.closing(Supervisor()) as supervisor:
        children = start_gateways(supervisor, settings, listener)
        with contextlib.suppress(Terminated):
            supervisor.keep_alive()
        supervisor.drain(children, settings.drain_delay + settings.drain_timeout)


def start_gateways(
    supervisor: Supervisor, settings: GatewaySettings, listener: socket.socket
) -> list[Child]:
    children = []
    for index in range(settings.processes):
        environment = as_environment(replace(settings, processes=1, process_index=index))
        if settings.processes > 1:
            environment["PROMETHEUS_MULTIPROC_DIR"] = str(supervisor.folder)
            environment[variable("siblings_lock")] = str(supervisor.folder / "gateways.lock")
        child = Child(
            name=f"gateway-{index}",
            command=python_module("gateway.cli.main", "gateway"),
            environment=environment,
            open_listener=listener.dup,
        )
        supervisor.start(child)
        children.append(child)
    return children
