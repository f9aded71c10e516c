"""One fleet's room in Redis, which its responses and episodes share under one cap in bytes."""

import asyncio
import contextlib
import logging
import re
from typing import Any

from redis.asyncio import Redis
from redis.exceptions import ResponseError

from gateway.api.stored import script
from gateway.api.stored.batching import Argument, BatchingClient
from gateway.settings import GatewaySettings
from readiness.store import REDIS_ERRORS
from tidegate.runtime.lifetime import Fatal
from tidegate.runtime.redis_client import connect, redis_timeout

log = logging.getLogger("tidegate.store")

_CHECK_SECONDS = 1
_CHECKS_PER_TIDYING = 10
_MOST_OF_REDIS = 3  # the store may take a third of the memory that nothing else uses


class Full(Exception):
    """The store can't take this, even if old responses give way."""


class Storage:
    """Its methods raise `REDIS_ERRORS`."""

    def __init__(self, redis: Redis, settings: GatewaySettings) -> None:
        self.client = BatchingClient(redis, script.SCRIPT)
        self.size = settings.store_size
        self.capacity = settings.store_size  # or less, if Redis is short of memory
        keys = script.keys_of(settings.fleet)
        digest = self.client.script_digest
        self._run_script: tuple[Argument, ...] = ("EVALSHA", digest, len(keys), *keys)
        self._lifetime_ms = round(settings.store_ttl * 1000)
        self._knows_redis_memory = False
        self._last_warning = ""

    def run(self, action: str, *arguments: Argument) -> asyncio.Future[Any]:
        limits = (self._lifetime_ms, self.capacity)
        return self.client.call(*self._run_script, action, *limits, *arguments)

    async def run_until_done(self, action: str, *arguments: Argument) -> int:
        while (result := await self.run(action, *arguments)) == script.CALL_AGAIN:
            pass
        return int(result)

    async def learn_capacity(self) -> None:
        """Comes before any write."""
        if not self._knows_redis_memory:
            await self.tidy()

    async def tidy(self) -> None:
        """Drop what has expired, and fit the cap to the memory that Redis has."""
        used = await self.run_until_done("tidy")
        with contextlib.suppress(ResponseError):  # not every server or user has this command
            memory = _numbers_in(await self.client.call("INFO", "memory"))
            self.capacity = self.size
            if memory.get(b"maxmemory"):
                free = memory[b"maxmemory"] - memory.get(b"used_memory", 0)
                self.capacity = min(self.size, max(0, free + used) // _MOST_OF_REDIS)
        self._knows_redis_memory = True

    async def keep_tidy(self) -> None:
        """A store that has failed is tried at each check, since requests may be passing it by."""
        checks = 0
        while True:
            await asyncio.sleep(_CHECK_SECONDS)
            checks += 1
            if self.client.failure or checks % _CHECKS_PER_TIDYING == 0:
                try:
                    await self.tidy()
                    self._last_warning = ""
                except REDIS_ERRORS as error:
                    self.warn_of(error)

    def warn_of(self, error: Exception) -> None:
        # Redis may quote a command's arguments in an error, and those hold prompts.
        cause = type(error).__name__
        if cause != self._last_warning:
            self._last_warning = cause
            log.warning("the store of responses fails", extra={"fields": {"cause": cause}})


def open_storages(settings: GatewaySettings) -> dict[str, Storage]:
    """By fleet. Each has its own connection, even to the fleet's Redis, made at its first use."""
    # The fleet's password is no business of another server's.
    password = None if settings.store else settings.redis_password
    url = settings.store or settings.redis or ""
    try:
        return {
            fleet: Storage(connect(url, redis_timeout(settings.lease), password), own)
            for fleet, own in settings.by_fleet.items()
        }
    except ValueError as error:
        raise Fatal(f"--store: {error}") from error


def _numbers_in(info: bytes) -> dict[bytes, int]:
    return {name: int(value) for name, value in re.findall(rb"(?m)^(\w+):(\d+)\r?$", info)}
