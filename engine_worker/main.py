"""The `tidegate-worker` command."""

import argparse
import asyncio
import contextlib
import logging
import os
import secrets
import socket
from concurrent.futures import ThreadPoolExecutor
from typing import cast

from engine_worker.backends.stepped.backend import Backend, SteppedBackend
from engine_worker.backends.stepped.loading import LoadedModel, load_model
from engine_worker.backends.vllm.attaching import attach
from engine_worker.checkpoints.config import ConfigError
from engine_worker.checkpoints.tensor import WeightsError
from engine_worker.engines.interface import StartupError
from engine_worker.membership.routes import build_app
from engine_worker.membership.worker import Worker
from readiness.records import Report, Role
from readiness.view import FleetView
from tidegate.runtime.keys import is_loopback
from tidegate.runtime.lifetime import Fatal, run_process, run_until_drained
from tidegate.runtime.logs import configure_logs
from tidegate.runtime.redis_client import open_store
from tidegate.runtime.server import listen, serving, url_of
from tidegate.runtime.settings import add_flags, read_settings, variable
from tidegate.runtime.worker_settings import WorkerSettings

log = logging.getLogger("tidegate.worker")

# One frame can hold the scores of a whole long prompt.
_MAX_UNSENT_BYTES = 1 << 30


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="tidegate-worker",
        description="Run one engine worker. Each flag is also a variable, TIDEGATE_<FLAG>.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "model",
        nargs="?",
        default=os.environ.get(variable("model")),
        metavar="MODEL",
        help="a hub id or a folder",
    )
    add_flags(parser, WorkerSettings)
    flags = parser.parse_args()
    if not flags.model:
        parser.error("MODEL is required")
    settings = read_settings(WorkerSettings, parser, flags)
    configure_logs("worker", settings.log_level, settings.log_format)
    run_process(parser.prog, lambda: _run(flags.model, settings))


async def _run(source: str, settings: WorkerSettings) -> None:
    if not (is_loopback(settings.host) or settings.worker_key or settings.insecure):
        raise Fatal(f"a worker on {settings.host} needs --worker-key, or --insecure")
    view = FleetView(open_store(settings), settings.lease, fresh_redis=settings.fresh_redis)
    listener = listen(settings.host, settings.port, settings.listen_fd)
    url = _advertised_url(settings, listener.getsockname()[1])
    # Begun before the model loads, so that the two waits overlap.
    following = asyncio.create_task(view.run())
    with contextlib.ExitStack() as cleanup:
        try:
            model, runner, ranks = await _start_engine(source, settings, cleanup)
        except (StartupError, ConfigError, WeightsError) as error:
            raise Fatal(error) from error
        id = f"{socket.gethostname()[-40:]}-{secrets.token_hex(3)}"
        identity = Report(id, url, cast(Role, settings.role), vllm_ranks=ranks)
        worker = Worker(identity, model, runner, view, settings)
        app = build_app(worker, settings)
        async with serving(app, listener, max_unsent_bytes=_MAX_UNSENT_BYTES, max_stall_seconds=60):
            log.info("listening", extra={"fields": {"id": id, "url": url}})
            loops = [
                runner.run(worker),
                worker.keep_links(),
                worker.found_fleet(),
                worker.updater.run(),
            ]
            await run_until_drained([following, *loops], worker.drain)


async def _start_engine(
    source: str, settings: WorkerSettings, cleanup: contextlib.ExitStack
) -> tuple[LoadedModel, Backend, int]:
    """The model, its runner, and the number of vLLM's ranks behind it."""
    if settings.engine == "vllm":
        return await attach(source, settings, cleanup)
    if settings.upstream:
        raise StartupError("--upstream needs --engine vllm")
    steps = ThreadPoolExecutor(1, "steps")
    model = await asyncio.get_running_loop().run_in_executor(steps, load_model, source, settings)
    return (
        model,
        SteppedBackend(model.engine, model.blocks, model.card.max_model_len, steps, settings),
        0,
    )


def _advertised_url(settings: WorkerSettings, port: int) -> str:
    if settings.advertise and "://" in settings.advertise:
        return settings.advertise.rstrip("/")
    if settings.advertise and settings.advertise.count(":") == 1:
        return f"http://{settings.advertise}"
    everywhere = settings.host in ("0.0.0.0", "::")
    return url_of(
        settings.advertise or (socket.gethostname() if everywhere else settings.host), port
    )


if __name__ == "__main__":
    main()
