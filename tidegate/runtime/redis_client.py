"""A Redis client from a URL.

The schemes are redis://, rediss://, unix://, redis+sentinel:// and rediss+sentinel://. Each may say
valkey for redis, as hosted Valkey services write their URLs.
"""

import re
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, unquote, urlsplit

from redis.asyncio import BlockingConnectionPool, Redis
from redis.asyncio.connection import parse_url
from redis.asyncio.retry import Retry
from redis.asyncio.sentinel import Sentinel, SentinelConnectionPool
from redis.backoff import NoBackoff

from readiness.store import Store
from tidegate.runtime.lifetime import Fatal
from tidegate.runtime.settings import ProcessSettings

_SENTINEL_PORT = 26379


def redis_timeout(lease: float) -> float:
    return max(lease * 0.4, 1.0)


def open_store(settings: ProcessSettings, *, brief: bool = False) -> Store:
    """The fleet's keys in the Redis that `settings` name. Nothing is connected until first use."""
    if not settings.redis:
        raise Fatal("--redis is required")
    try:
        redis = connect(settings.redis, redis_timeout(settings.lease), settings.redis_password)
    except ValueError as error:
        raise Fatal(f"--redis: {error}") from error
    return Store(redis, settings.fleet, brief=brief)


def connect(url: str, timeout: float, password: str | None = None) -> Redis:
    """Raises ValueError for a malformed URL. `password` serves where the URL has none."""
    options: dict[str, Any] = {
        "socket_timeout": timeout,
        "socket_connect_timeout": timeout,
        # A retry could run a command twice, or reconnect unnoticed and so hide a restart of Redis.
        "retry": Retry(NoBackoff(), 0),
        "protocol": 2,
    }
    url = re.sub("^valkey", "redis", url, flags=re.IGNORECASE)
    if urlsplit(url).scheme in ("redis+sentinel", "rediss+sentinel"):
        return _through_sentinel(url, password, options)
    # The default pool raises when all of its connections are in use. This one waits for a free one.
    pool = BlockingConnectionPool.from_url(url, timeout=timeout, password=password, **options)
    return Redis.from_pool(pool)


def without_password(url: str) -> str:
    parts = urlsplit(url)
    _, _, hosts = parts.netloc.rpartition("@")
    return f"{parts.scheme}://{hosts}{parts.path}"


class _BlockingSentinelPool(SentinelConnectionPool, BlockingConnectionPool):  # type: ignore[misc]
    """Finds the primary through Sentinel, and waits when all of its connections are in use."""


class _Login(NamedTuple):
    username: str | None = None
    password: str | None = None


def _through_sentinel(url: str, password: str | None, options: dict[str, Any]) -> Redis:
    parts = urlsplit(url)
    credentials, _, hosts = parts.netloc.rpartition("@")
    user, _, url_password = credentials.partition(":")
    service, _, database = parts.path.strip("/").partition("/")
    if not hosts or not service:
        raise ValueError(
            "a Sentinel URL is "
            "redis+sentinel://[[user]:password@]host[:port][,host[:port]]/service[/db]"
        )
    query = dict(parse_qsl(parts.query))
    if parts.scheme.startswith("rediss"):
        # The library's own parser knows each option's type, so that "false" doesn't count as true.
        typed = parse_url(f"rediss://host?{parts.query}")
        tls_options = {name: value for name, value in typed.items() if name.startswith("ssl_")}
        options = {**options, "ssl": True, **tls_options}
    addresses = [_sentinel_address(host) for host in hosts.split(",")]
    login = _Login(unquote(user) or None, unquote(url_password) or password)
    sentinel = Sentinel([])
    # It asks these in turn, and begins next time with the one that answered.
    sentinel.sentinels = [
        Redis(host=host, port=port, **sentinel_login._asdict(), **options)
        for sentinel_login in _sentinel_logins(query, login)
        for host, port in addresses
    ]
    master: Redis = sentinel.master_for(
        service,
        connection_pool_class=_BlockingSentinelPool,
        timeout=options["socket_timeout"],
        **login._asdict(),
        db=int(database or 0),
        **options,
    )
    return master


def _sentinel_logins(query: dict[str, str], primary: _Login) -> list[_Login]:
    """Sentinels have users of their own. Unless the URL names one, none or the primary's may do."""
    username = query.get("sentinel_username")
    password = query.get("sentinel_password")
    if username:
        return [_Login(username, password or primary.password)]
    logins = [_Login(None, password), _Login(primary.username, password or primary.password)]
    return list(dict.fromkeys(logins))


def _sentinel_address(host: str) -> tuple[str, int]:
    parts = urlsplit(f"//{host}")
    return parts.hostname or "", parts.port or _SENTINEL_PORT
