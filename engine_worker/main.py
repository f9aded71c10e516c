"""The `tidegate-worker` command."""

import argparse
import contextlib
import logging
import os
import secrets
import socket
from collections.abc import Iterator

from engine_worker.backends.grammar import GrammarCompiler
from engine_worker.backends.pooled.loading import load_pooled_backend, names_a_pooling_model
from engine_worker.backends.stepped.loading import load_stepped_backend
from engine_worker.backends.vllm.attaching import attach
from engine_worker.checkpoints.config import ConfigError
from engine_worker.checkpoints.library import hide_torch
from engine_worker.checkpoints.tensor import WeightsError
from engine_worker.engines.interface import StartupError
from engine_worker.membership.agreement import claim_fleet
from engine_worker.membership.routes import build_app
from engine_worker.membership.worker import Worker
from readiness.store import Store
from readiness.view import Bystander, FleetView, Trust
from tidegate.runtime.keys import is_loopback
from tidegate.runtime.lifetime import Fatal, run_process, run_until_drained
from tidegate.runtime.listener import listen, url_of
from tidegate.runtime.logs import configure_logs
from tidegate.runtime.redis_client import open_store
from tidegate.runtime.server import serving
from tidegate.runtime.settings import add_flags, read_settings, variable
from tidegate.runtime.tasks import run_in_background
from tidegate.runtime.threads import in_thread
from tidegate.runtime.worker_settings import WorkerSettings

log = logging.getLogger("tidegate.worker")

# One message can hold the scores of a whole long prompt.
_MAX_UNSENT_BYTES = 1 << 30


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="tidegate-worker",
        description="Run one engine worker. Each flag is also a variable, TIDEGATE_<FLAG>.",
        usage="%(prog)s [FLAGS] MODEL",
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
    # Under `tidegate serve`, several models' workers write to one log.
    fleet = None if settings.fleet == WorkerSettings.fleet else settings.fleet
    configure_logs("worker", settings.log_level, settings.log_format, fleet=fleet)
    if settings.engine != "torch":
        hide_torch()
    if "OMP_WAIT_POLICY" not in os.environ:
        # torch reads this at import. By default its idle threads spin through the whole pause
        # between two steps, on the cores that the gateway needs just then.
        os.environ.setdefault("GOMP_SPINCOUNT", "3000")
    run_process(parser.prog, lambda: _run(flags.model, settings))


async def _run(source: str, settings: WorkerSettings) -> None:
    if not (is_loopback(settings.host) or settings.worker_key or settings.insecure):
        raise Fatal(f"a worker on {settings.host} needs --worker-key, or --insecure")
    store = open_store(settings, brief=True)
    trust = Trust(settings.lease, fresh_redis=settings.fresh_redis)
    listener = listen(settings.host, settings.port, settings.listen_fd)
    url = _advertised_url(settings, listener.getsockname()[1])
    id = f"{socket.gethostname()[-40:]}-{secrets.token_hex(3)}"
    with contextlib.ExitStack() as cleanup:
        try:
            with _watching_redis(store, trust):
                if await in_thread(lambda: names_a_pooling_model(source, settings.revision)):
                    loaded = await load_pooled_backend(source, settings)
                elif settings.engine == "vllm":
                    loaded = await attach(source, settings, cleanup)
                else:
                    loaded = await load_stepped_backend(source, settings)
        except (StartupError, ConfigError, WeightsError) as error:
            raise Fatal(error) from error
        # The sidecar needs this too: vLLM compiles a grammar only once its response has begun.
        grammars = GrammarCompiler(loaded.card, loaded.tokenizer)
        worker = Worker(id, url, loaded, grammars.constrain, store, trust, settings)
        app = build_app(worker, settings)
        async with serving(app, listener, max_unsent_bytes=_MAX_UNSENT_BYTES, max_stall_seconds=60):
            log.info("listening", extra={"fields": {"id": id, "url": url}})
            await run_until_drained(
                [
                    worker.view.run(channels={}),
                    worker.backend.run(),
                    worker.updater.run(),
                    worker.agreement.run(),
                    worker.reporter.keep_links(),
                    worker.reporter.watch_for_gateways(),
                    claim_fleet(worker.view, worker.member, loaded.boot, settings.fleet),
                    *([worker.adapter_jobs.record_modules()] if worker.adapter_jobs else []),
                ],
                lambda: worker.drain(settings.drain_timeout),
            )


@contextlib.contextmanager
def _watching_redis(store: Store, trust: Trust) -> Iterator[None]:
    """Redis is trusted only after a lease of watching it. That can pass while the model loads."""
    view = FleetView(store, trust, Bystander())

    async def watch() -> None:
        # Whatever ends this view will end the worker's own too, and is reported then.
        with contextlib.suppress(Exception):
            await view.run(channels={})

    run_in_background(watch())
    try:
        yield
    finally:
        view.stop()


def _advertised_url(settings: WorkerSettings, port: int) -> str:
    advertise = settings.advertise
    if not advertise:
        listens_everywhere = settings.host in ("0.0.0.0", "::")
        return url_of(socket.gethostname() if listens_everywhere else settings.host, port)
    if "://" in advertise:
        return advertise.rstrip("/")
    has_port = advertise.count(":") == 1
    return f"http://{advertise}" if has_port else url_of(advertise, port)


if __name__ == "__main__":
    main()
