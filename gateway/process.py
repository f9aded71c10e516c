"""One gateway process, from listening to draining."""

import asyncio
import logging
import time
from collections.abc import Callable

from gateway.api.app import build_app
from gateway.api.state import Gateway
from gateway.settings import GatewaySettings
from tidegate.runtime.errors import ApiError
from tidegate.runtime.guard import Guard
from tidegate.runtime.lifetime import run_until_drained
from tidegate.runtime.listener import listen, url_of
from tidegate.runtime.redis_client import open_store
from tidegate.runtime.server import serving

log = logging.getLogger("tidegate.gateway")

_POLL_SECONDS = 0.05


async def run_gateway(settings: GatewaySettings) -> None:
    store = open_store(settings)
    listener = listen(settings.host, settings.port, settings.listen_fd)
    gateway = Gateway(settings, store)
    app = build_app(gateway)
    async with serving(
        app,
        listener,
        max_unsent_bytes=settings.max_unsent_size,
        max_stall_seconds=settings.unsent_timeout,
    ) as is_sending:
        url = url_of(settings.host, listener.getsockname()[1])
        log.info("listening", extra={"fields": {"url": url}})
        await run_until_drained(
            [gateway.follow_fleet(), gateway.workers.wake_waiting_each_beat()],
            lambda: _drain(gateway, app, is_sending),
        )


async def _drain(gateway: Gateway, app: Guard, is_sending: Callable[[], bool]) -> None:
    async def until_idle(seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while (gateway.requests or is_sending()) and time.monotonic() < deadline:
            await asyncio.sleep(_POLL_SECONDS)

    log.info("draining", extra={"fields": {"requests": len(gateway.requests)}})
    gateway.draining = True
    app.closing = True
    # Load balancers go on sending for a while after /ready has failed.
    await asyncio.sleep(gateway.settings.drain_delay)
    gateway.closing = True
    await until_idle(gateway.settings.drain_timeout)
    message = "the gateway shut down before the request had finished"
    for request in list(gateway.requests):
        request.fail(ApiError(503, message, code="draining"))
    await until_idle(1)
