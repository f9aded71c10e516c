"""One gateway process, from listening to draining."""

import asyncio
import logging
import time
from collections.abc import Awaitable

from gateway.api.app import build_app
from gateway.api.state import Gateway
from gateway.settings import GatewaySettings
from tidegate.runtime.connection import Clients
from tidegate.runtime.errors import ApiError
from tidegate.runtime.guard import Guard
from tidegate.runtime.lifetime import run_until_drained
from tidegate.runtime.listener import listen, url_of
from tidegate.runtime.redis_client import open_store
from tidegate.runtime.server import serving
from tidegate.runtime.shared_port import SharedPort

log = logging.getLogger("tidegate.gateway")

_DRAIN_POLL_SECONDS = 0.05


async def run_gateway(settings: GatewaySettings) -> None:
    stores = {name: open_store(own) for name, own in settings.by_fleet.items()}
    gateway = Gateway(settings, stores)
    listener = listen(settings.host, settings.port, settings.listen_fd)
    app = build_app(gateway)
    port = SharedPort(settings.siblings_lock, gateway.servable) if settings.siblings_lock else None
    async with serving(
        app,
        listener,
        max_unsent_bytes=settings.max_unsent_size,
        max_stall_seconds=settings.unsent_timeout,
        max_head_seconds=settings.body_timeout,
        may_accept=lambda: not port or port.may_accept(),
    ) as clients:
        url = url_of(settings.host, listener.getsockname()[1])
        log.info("listening", extra={"fields": {"url": url}})
        if gateway.keys.open_to_the_network:
            routes = "inference" if gateway.keys.has_admin else "inference and control"
            log.warning("open to the network without a key", extra={"fields": {"routes": routes}})
        loops: list[Awaitable[None]] = [
            gateway.keys.follow_file(),
            gateway.splits.follow(),
            gateway.stored.keep_tidy(),
            gateway.stream_clock.keep_silent_streams_alive(),
        ]
        for fleet in gateway.fleets.values():
            loops += [fleet.follow(), fleet.workers.wake_waiting_each_heartbeat()]
        if port:
            loops.append(port.follow(clients))
        await run_until_drained(loops, lambda: _drain(gateway, app, clients))


async def _drain(gateway: Gateway, app: Guard, clients: Clients) -> None:
    def is_busy() -> bool:
        return bool(gateway.requests) or app.is_answering_posts() or clients.is_sending()

    async def until_idle(seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while is_busy() and time.monotonic() < deadline:
            await asyncio.sleep(_DRAIN_POLL_SECONDS)

    log.info("draining", extra={"fields": {"requests": len(gateway.requests)}})
    gateway.draining = True
    app.closing = True
    # Load balancers go on sending for a while after /ready has failed.
    await asyncio.sleep(gateway.settings.drain_delay)
    gateway.closing = True
    await until_idle(gateway.settings.drain_timeout)
    message = "the gateway shut down before the request had finished"
    for request in list(gateway.requests):
        request.output.fail(ApiError(503, message, code="draining"))
    await until_idle(1)
    if gateway.tracing:
        await gateway.tracing.flush()
