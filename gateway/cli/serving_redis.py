"""The Redis of `tidegate serve`: a private one, or the user's."""

import asyncio
import logging
import shutil
from collections.abc import Awaitable, Callable
from typing import TypeVar

from gateway.cli.supervisor import Child, Supervisor, python_module
from readiness.store import REDIS_ERRORS, Store
from tidegate.runtime.lifetime import Fatal
from tidegate.runtime.redis_client import open_store, without_password
from tidegate.runtime.settings import ProcessSettings

log = logging.getLogger("tidegate.serve")

T = TypeVar("T")


def start_private_redis(supervisor: Supervisor) -> str:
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


def require_redis(settings: ProcessSettings) -> None:
    assert settings.redis
    error = redis_error(settings)
    if error:
        raise Fatal(f"can't reach Redis at {without_password(settings.redis)}: {error}")


def redis_error(settings: ProcessSettings) -> Exception | None:
    try:
        ask_redis(settings, lambda store: store.redis.ping())
    except REDIS_ERRORS as error:
        return error
    return None


def ask_redis(settings: ProcessSettings, question: Callable[[Store], Awaitable[T]]) -> T:
    async def ask() -> T:
        store = open_store(settings)
        async with store.redis:
            return await question(store)

    return asyncio.run(ask())
