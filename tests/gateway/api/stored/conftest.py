"""A store by itself, on a real Redis and on the one that `tidegate serve` embeds."""

import contextlib
import os
import sys

import pytest
import redis

from gateway.api.stored import script
from gateway.api.stored.episode_store import EpisodeStore
from gateway.api.stored.storage import Storage
from gateway.api.stored.store import ResponseStore
from gateway.settings import GatewaySettings
from loadtest.harness.processes import Process, RedisServer
from loadtest.harness.waiting import wait_for
from tidegate.runtime.redis_client import connect


@pytest.fixture(scope="package")
def real(tmp_path_factory):
    server = RedisServer(tmp_path_factory.mktemp("redis"))
    yield server
    server.kill()


@pytest.fixture(scope="package")
def embedded_url(tmp_path_factory):
    socket = tmp_path_factory.mktemp("e") / "s"
    command = [sys.executable, "-m", "gateway.cli.embedded_redis", str(socket)]
    process = Process(command, log=socket.with_name("log"))
    wait_for(socket.exists, describe=process.output)
    yield f"unix://{socket}"
    process.kill()


@pytest.fixture(params=["real", pytest.param("embedded", marks=pytest.mark.slow)])
def url(request, real):
    return real.url if request.param == "real" else request.getfixturevalue("embedded_url")


class Opened:
    """A store under a fleet's name of its own, and a look at its keys."""

    def __init__(self, url, idle_seconds=3600, **settings):
        settings = GatewaySettings(fleet=os.urandom(4).hex(), **settings)
        self.redis = connect(url, timeout=30)
        self.store = ResponseStore(Storage(self.redis, settings))
        self.episodes = EpisodeStore(self.store.storage, settings.fleet, idle_seconds)
        self.client = redis.Redis.from_url(url, protocol=2)
        keys = script.keys_of(settings.fleet)
        self.records, self.ends, self.episode_sizes, self.episode_ends = keys
        self.fleet = settings.fleet

    def size(self):
        """As the store counts it, which must be what its records add up to."""
        fields = self.client.hgetall(self.records)
        counted = int(fields.pop(b"bytes", 0))
        values = [value for key, value in fields.items() if b":" not in key]
        assert counted == sum(len(value) + script.RECORD_OVERHEAD for value in values)
        return counted

    def is_empty(self):
        return not self.client.keys(f"tidegate:{self.fleet}:*")

    def episode_bytes(self):
        return int(self.client.hget(self.episode_sizes, "bytes") or 0)

    async def get(self, name, owner="a"):
        return await self.store.get(owner, name, whole=True)


@pytest.fixture
async def open_store():
    async with contextlib.AsyncExitStack() as cleanup:

        def open(url, **settings):
            opened = Opened(url, **settings)
            cleanup.callback(opened.client.close)
            cleanup.push_async_callback(opened.redis.aclose)
            return opened

        yield open
