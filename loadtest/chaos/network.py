"""Faults of Redis and of the ways between processes. Each returns once it has been mended."""

import asyncio
import random
import tempfile

from loadtest.chaos.history import Fault, History
from loadtest.chaos.outages import Injector
from loadtest.chaos.stack import PROXIED_WORKER, Stack
from loadtest.chaos.watch import Watcher
from loadtest.harness.processes import RedisServer


class NetworkFaults:
    def __init__(self, stack: Stack, history: History, watcher: Watcher) -> None:
        self._stack = stack
        self._history = history
        self._watcher = watcher

    def of_redis(self) -> dict[str, Injector]:
        return {
            "restart-redis": self._restart_redis,
            "restore-redis": self._restore_redis,
            "failover-redis": self._fail_redis_over,
            "slow-redis": self._slow_redis,
            "full-redis": self._fill_redis,
            "cut-workers-off": self._cut_workers_off,
        }

    def of_links(self) -> dict[str, Injector]:
        return {"slow-link": self._slow_link, "one-way-link": self._one_way_link}

    async def _restart_redis(self, fault: Fault, rng: random.Random) -> None:
        """It comes back empty."""
        self._stack.redis.kill()
        self._stack.redis.snapshot.unlink(missing_ok=True)
        await self._sleep_leases(rng, 0, 1)
        await self._start_redis(fault)

    async def _restore_redis(self, fault: Fault, rng: random.Random) -> None:
        """It comes back as it was a while ago."""
        await asyncio.to_thread(self._stack.redis.client.save)
        await self._sleep_leases(rng, 1, 1.5)
        self._stack.redis.kill()
        await self._start_redis(fault)

    async def _start_redis(self, fault: Fault) -> None:
        await asyncio.to_thread(self._stack.redis.start)
        fault.period.ended = self._history.now()
        await self._watcher.until(lambda snapshot: snapshot.intent, "the intent to be written back")

    async def _fail_redis_over(self, fault: Fault, rng: random.Random) -> None:
        """New connections reach an empty primary. Open ones stay on the old, now a replica."""
        stack = self._stack
        old = stack.redis
        new = await asyncio.to_thread(RedisServer, tempfile.mkdtemp(dir=stack.folder))
        try:
            stack.use_redis(new)
            await asyncio.to_thread(old.client.replicaof, "127.0.0.1", new.port)
            await self._watcher.until(lambda snapshot: snapshot.members, "the fleet to move over")
        finally:
            old.kill()

    async def _slow_redis(self, fault: Fault, rng: random.Random) -> None:
        delay = rng.uniform(0.1, 0.6) * self._stack.lease
        for proxy in self._stack.redis_proxies:
            proxy.reply_delay = delay
        await self._sleep_leases(rng, 1.5, 2.5)
        for proxy in self._stack.redis_proxies:
            proxy.reply_delay = 0

    async def _fill_redis(self, fault: Fault, rng: random.Random) -> None:
        client = self._stack.redis.client
        await asyncio.to_thread(client.config_set, "maxmemory", 1)
        await self._sleep_leases(rng, 1.2, 2)
        await asyncio.to_thread(client.config_set, "maxmemory", 0)

    async def _cut_workers_off(self, fault: Fault, rng: random.Random) -> None:
        """Every worker loses Redis, and no gateway does."""
        self._stack.workers_to_redis.cut()
        await self._sleep_leases(rng, 1.2, 2.5)
        self._stack.workers_to_redis.target_port = self._stack.redis.port

    async def _slow_link(self, fault: Fault, rng: random.Random) -> None:
        fault.target = PROXIED_WORKER
        self._stack.link_proxy.up_bytes_per_second = rng.uniform(10_000, 50_000)
        await self._sleep_leases(rng, 1.2, 2)
        self._stack.link_proxy.up_bytes_per_second = None

    async def _one_way_link(self, fault: Fault, rng: random.Random) -> None:
        fault.target = PROXIED_WORKER
        proxy = self._stack.link_proxy
        proxy.drops_up = rng.random() < 0.5
        proxy.drops_down = not proxy.drops_up
        await self._sleep_leases(rng, 1.2, 2)
        # TCP would have sent the dropped bytes again, so the connections that lost some must go.
        proxy.cut()
        proxy.drops_up = False
        proxy.drops_down = False
        proxy.target_port = self._stack.servers[PROXIED_WORKER].port

    async def _sleep_leases(self, rng: random.Random, least: float, most: float) -> None:
        await asyncio.sleep(rng.uniform(least, most) * self._stack.lease)
