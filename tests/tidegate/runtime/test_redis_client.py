"""Redis URLs."""

import pytest

from loadtest.harness.processes import Process, RedisServer, free_port, is_listening
from loadtest.harness.waiting import wait_for
from tidegate.runtime.redis_client import connect


@pytest.mark.parametrize("url", ["rediss://host", "rediss+sentinel://host/service"])
@pytest.mark.parametrize(("text", "value"), [("false", False), ("0", False), ("true", True)])
def test_a_tls_switch_means_what_it_says(url, text, value):
    pool = connect(f"{url}?ssl_check_hostname={text}", timeout=1).connection_pool
    assert pool.connection_kwargs["ssl_check_hostname"] is value


@pytest.mark.parametrize("scheme", ["valkey", "valkeys", "valkey+sentinel", "valkeys+sentinel"])
def test_valkeys_schemes_mean_the_same_as_rediss(scheme):
    def pool(scheme):
        return connect(f"{scheme}://app:secret@host/2", timeout=1).connection_pool

    ours, usual = pool(scheme), pool(scheme.replace("valkey", "redis"))
    assert ours.connection_class is usual.connection_class
    assert ours.connection_kwargs["password"] == "secret"


@pytest.fixture(scope="module")
def primary(tmp_path_factory):
    """It has the user that docs/security.md describes, and one for its Sentinel."""
    users = [
        "--user default off",
        "--user app on >app-secret ~tidegate:* &tidegate:* +@all -@dangerous -@admin",
        "--user watcher on >watcher-secret &* +@all",
    ]
    server = RedisServer(tmp_path_factory.mktemp("redis"), *" ".join(users).split())
    yield server
    server.kill()


@pytest.mark.parametrize(
    ("user", "query"),
    [
        (None, ""),
        ("app on >app-secret", ""),
        ("app on >other", "?sentinel_password=other"),
        ("finder on >other", "?sentinel_username=finder&sentinel_password=other"),
        ("finder on >app-secret", "?sentinel_username=finder"),
    ],
)
async def test_sentinel_and_its_primary_may_each_have_a_user(primary, tmp_path, user, query):
    port = free_port()
    lines = [
        "bind 127.0.0.1",
        f"port {port}",
        f"sentinel monitor main 127.0.0.1 {primary.port} 1",
        "sentinel auth-user main watcher",
        "sentinel auth-pass main watcher-secret",
    ]
    if user:
        lines += ["user default off", f"user {user} +sentinel|masters"]
    config = tmp_path / "sentinel.conf"
    config.write_text("\n".join(lines))
    sentinel = Process(["redis-server", config, "--sentinel"], tmp_path / "sentinel.log")
    try:
        wait_for(lambda: is_listening(port), describe=sentinel.output)
        url = f"redis+sentinel://app@127.0.0.1:{port}/main{query}"
        async with connect(url, timeout=10, password="app-secret") as client:
            assert await client.acl_whoami() in ("app", b"app")
    finally:
        sentinel.kill()
