"""One gateway process, from listening to draining."""

import asyncio
import logging
import time

from gateway.api.app import build_app
from gateway.api.state import Gateway
from gateway.settings import GatewaySettings
from readiness.view import FleetView
from tidegate.runtime.errors import ApiError
from tidegate.runtime.lifetime import run_until_drained
from tidegate.runtime.redis_client import open_store
from tidegate.runtime.server import listen, serving, url_of

log = logging.getLogger("tidegate.gateway")


async def run_gateway(settings: GatewaySettings) -> None:
    view = FleetView(open_store(settings), settings.lease, fresh_redis=settings.fresh_redis)
    listener = listen(settings.host, settings.port, settings.listen_fd)
    gateway = Gateway(settings, view)
    app = build_app(gateway)

    async def until_idle(seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while (gateway.requests or sending()) and time.monotonic() < deadline:
            await asyncio.sleep(0.05)

    async def drain() -> None:
        log.info("draining", extra={"fields": {"requests": len(gateway.requests)}})
        gateway.draining = app.closing = True
        # Load balancers go on sending for a while after /ready has failed.
        await asyncio.sleep(settings.drain_delay)
        gateway.closing = True
        await until_idle(settings.drain_timeout)
        for request in list(gateway.requests):
            request.fail(
                ApiError(
                    503, "the gateway shut down before the request had finished", code="draining"
                )
            )
        await until_idle(1)

    async with serving(
        app,
        listener,
        max_unsent_bytes=settings.max_unsent_size,
        max_stall_seconds=settings.unsent_timeout,
    ) as sending:
        log.info(
            "listening", extra={"fields": {"url": url_of(settings.host, listener.getsockname()[1])}}
        )
        await run_until_drained([view.run(), gateway.workers.tick()], drain)
