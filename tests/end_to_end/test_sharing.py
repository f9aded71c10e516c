"""Keys, the keys file, and each caller's share of a worker."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from gateway.callers import Keys
from gateway.settings import GatewaySettings
from loadtest.harness.waiting import wait_for
from tests.support.calls import GENERATE, Call, generate, stream
from tidegate.runtime.lifetime import Fatal

FILE = """
admin_keys = ["sk-admin"]

[callers.batch]
keys = ["sk-batch"]

[callers.chat]
keys = ["sk-chat", "sk-chat-2"]
weight = 3
cache = "product"

[callers.search]
keys = ["sk-search"]
max_waiting = 2
cache = "product"

[callers."on \\"call\\""]
keys = ["sk-urgent"]
priority = true
"""


def bearer(key):
    return {"authorization": f"Bearer {key}"}


@pytest.fixture(scope="module")
def started(module_fleet):
    (module_fleet.folder / "keys.toml").write_text(FILE)
    gateway = {"keys_file": module_fleet.folder / "keys.toml", "admin_key": "sk-flag"}
    return module_fleet.start(gateway=gateway, max_num_seqs=1, max_waiting=60, step_ms=1)


@pytest.fixture
def shared(started):
    yield started
    started.gateway.call("/abort_requests")
    started.gateway.call("/resume")
    started.wait_clean()


def order_of_service(fleet, requests):
    """`requests` has each one's key and priority. They are all queued before any runs."""
    gateway = fleet.gateway
    before = len(gateway.events("request"))
    gateway.call("/pause", mode="keep")
    calls = []
    for number, (key, priority) in enumerate(requests):
        headers = bearer(key) | {"x-request-id": str(number)}
        body = generate(stream=True, max_tokens=8) | {"priority": priority}
        calls.append(Call(gateway, GENERATE, body, headers))
        assert calls[-1].response.status == 200
    gateway.call("/resume")
    for call in calls:
        call.finish()
    wait_for(lambda: len(gateway.events("request")) == before + len(requests))
    return [int(line["request_id"]) for line in gateway.events("request")[before:]]


def test_callers_are_served_by_their_weights(shared):
    order = order_of_service(shared, [("sk-batch", 0)] * 20 + [("sk-chat", 0)] * 20)
    assert sum(number >= 20 for number in order[:20]) in (14, 15, 16)


def test_priority_orders_a_callers_own_unless_its_key_allows_more(shared):
    order = order_of_service(
        shared, [("sk-batch", 0)] + [("sk-batch", -999)] * 8 + [("sk-chat", 5)]
    )
    assert order.index(9) <= 1
    assert order[-1] == 0
    order = order_of_service(shared, [("sk-chat", 0)] * 3 + [("sk-urgent", -1)] * 3)
    assert order == [3, 4, 5, 0, 1, 2]


def test_a_caller_past_its_limit_gets_429_and_a_full_queue_admits_the_others(shared):
    def send(key):
        calls.append(stream(shared.gateway, headers=bearer(key)))
        return calls[-1].response

    calls = []
    assert [send("sk-search").status for _ in range(4)] == [200, 200, 200, 429]
    assert calls[-1].response.getheader("retry-after") == "1"
    assert calls[-1].json()["error"]["type"] == "rate_limit_error"
    body = {"model": "m", "max_tokens": 1, "messages": [{"role": "user", "content": "a"}]}
    body["model"] = shared.gateway.status()["model"]
    refused = shared.gateway.post("/v1/messages", body, headers=bearer("sk-search"))
    assert (refused.status_code, refused.json()["error"]["type"]) == (429, "rate_limit_error")

    assert [send("sk-batch").status for _ in range(60)].count(503) == 2
    assert [send("sk-chat").status for _ in range(10)] == [200] * 10


def test_only_callers_that_name_one_cache_share_prefixes(shared):
    def cached(key):
        reply = shared.gateway.post(
            GENERATE, generate(range(10, 60), max_tokens=1), headers=bearer(key)
        )
        return reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"]

    keys = ["sk-chat", "sk-chat-2", "sk-search", "sk-batch", "sk-batch", "sk-admin"]
    assert [cached(key) for key in keys] == [0, 48, 48, 0, 48, 0]


def test_tokens_are_counted_by_caller_and_no_key_shows_anywhere(shared):
    def counted(kind):
        return shared.gateway.metric("tidegate_caller_tokens_total", caller='on "call"', kind=kind)

    before = counted("prompt"), counted("output")
    shared.gateway.post(GENERATE, generate(max_tokens=8), headers=bearer("sk-urgent"))
    wait_for(lambda: (counted("prompt"), counted("output")) == (before[0] + 3, before[1] + 8))
    assert shared.gateway.get("/status", headers=bearer("sk-urgent")).status_code == 401
    assert shared.gateway.get("/status", headers=bearer("sk-admin")).status_code == 200
    redis = shared.redis.client
    stored = b"".join(redis.dump(key) or b"" for key in redis.scan_iter()).decode("latin-1")
    assert "sk-" not in shared.logs() + shared.gateway.get("/metrics").text + stored


def test_repeated_flags_all_work_in_every_process_and_are_callers(fleet):
    keys = {"api_key": ["old", "new"], "admin_key": ["root-old", "root-new"], "processes": 2}
    gateway = fleet.start(gateway=keys).gateway
    for key in ("old", "new", "root-old", "root-new", "other"):
        status = gateway.post(GENERATE, generate(max_tokens=1), headers=bearer(key)).status_code
        assert status == (401 if key == "other" else 200)
    wait_for(lambda: len(gateway.events("request")) == 4)
    assert {line["caller"] for line in gateway.events("request")} == {"key-1", "key-2", "admin"}


def test_keys_rotate_under_load_as_in_a_mounted_secret(fleet, tmp_path):
    secret = tmp_path / "secret"
    secret.mkdir()
    (secret / "keys.toml").symlink_to("..data/keys.toml")

    def publish(text):
        """As a kubelet does: a new folder, and then a swap of the link to it."""
        folder = tmp_path / f"version-{len(list(tmp_path.glob('version-*')))}"
        folder.mkdir()
        (folder / "keys.toml").write_text(text)
        (secret / "next").symlink_to(folder)
        (secret / "next").replace(secret / "..data")

    def statuses(key):
        return {each.get("/v1/models", headers=bearer(key)).status_code for each in fleet.gateways}

    def keep_asking(gateway):
        seen = []
        while not done.is_set():
            body = generate(max_tokens=2)
            seen.append(gateway.post(GENERATE, body, headers=bearer(in_use)).status_code)
        return set(seen)

    publish('callers.team.keys = ["sk-old"]')
    fleet.start(gateways=2, gateway={"keys_file": secret / "keys.toml", "admin_key": "root"})
    in_use = "sk-old"
    done = threading.Event()
    with ThreadPoolExecutor(4) as threads:
        clients = [threads.submit(keep_asking, gateway) for gateway in fleet.gateways * 2]
        try:
            publish('callers.team.keys = ["sk-old", "sk-new"]')
            wait_for(lambda: statuses("sk-new") == {200})
            in_use = "sk-new"
            publish('callers.team.keys = ["sk-new" sk-typo]')
            wait_for(
                lambda: all(each.events("keeping the last good keys") for each in fleet.gateways)
            )
            assert statuses("sk-old") == {200}
            publish('callers.team.keys = ["sk-new"]')
            wait_for(lambda: statuses("sk-old") == {401})
        finally:
            done.set()
    assert [client.result() for client in clients] == [{200}] * 4
    assert "sk-" not in fleet.logs()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "callers: Field required"),
        ("[callers.a]\nkeys = [sk-1]", "line 2"),
        ('[callers.a]\nkeys = "sk-1"', "callers.a.keys"),
        ('[callers.a]\nkeys = [" "]', "callers.a.keys.0"),
        ('[callers.a]\nkeys = []\nsk-1 = "a"', "callers.a has a setting other than keys"),
        ('[callers.a]\nkeys = ["sk-1"]\nweight = 0', "callers.a.weight"),
        ('[callers.a]\nkeys = ["sk-1"]\nweight = nan', "callers.a.weight"),
        ('callers.a.keys = ["sk-1"]\ncallers.b.keys = ["sk-1"]', "'a' and 'b' share a key"),
        ('[callers]\nsk-1 = "team"', "caller number 1 needs"),
        ('callers.a.keys = []\n[callers.sk-1]\nname = "team"', "caller number 2 needs"),
        pytest.param(f"weight = {'1' * 5000}", "not valid TOML", id="a huge number"),
        ('callers.admin.keys = ["sk-1"]', "named 'admin'"),
    ],
)
def test_a_broken_file_is_refused_without_quoting_a_key(tmp_path, text, cause):
    (tmp_path / "keys.toml").write_text(text)
    with pytest.raises(Fatal, match=cause) as caught:
        Keys(GatewaySettings(keys_file=str(tmp_path / "keys.toml")))
    assert "sk-1" not in str(caught.value)


def test_a_file_saved_on_windows_is_read(tmp_path):
    (tmp_path / "keys.toml").write_text(FILE, "utf-8-sig", newline="\r\n")
    keys = Keys(GatewaySettings(keys_file=str(tmp_path / "keys.toml")))
    assert keys.access_of({b"x-api-key": b"sk-chat"}).caller.weight == 3


def test_the_file_may_name_an_admin_key_or_a_flags_key(tmp_path):
    (tmp_path / "keys.toml").write_text(FILE)
    flags = {"admin_key": ("sk-chat",), "api_key": ("sk-batch",)}
    keys = Keys(GatewaySettings(keys_file=str(tmp_path / "keys.toml"), **flags))
    found = [keys.access_of({b"x-api-key": key}) for key in (b"sk-chat", b"sk-chat-2", b"sk-batch")]
    assert [(each.caller.name, each.is_admin) for each in found] == [
        ("chat", True),
        ("chat", False),
        ("batch", False),
    ]


@pytest.mark.parametrize("order", ["context-first", "generation-first"])
def test_a_split_fleet_keeps_a_callers_limit_and_logs_who_had_each_request(fleet, order):
    (fleet.folder / "keys.toml").write_text(FILE)
    fleet.add_worker(role="prefill")
    fleet.add_worker(role="decode", max_num_seqs=1, step_ms=1)
    gateway = fleet.add_gateway(
        keys_file=fleet.folder / "keys.toml", admin_key="sk-flag", handoff_order=order
    )
    fleet.wait_ready(2)
    ids = {each["role"]: each["id"] for each in gateway.status()["workers"]}

    def send():
        return stream(gateway, range(10, 60), bearer("sk-search"))

    calls = [send().read_tokens(1)]
    for waiting in (1, 2):
        calls.append(send())
        wait_for(lambda waiting=waiting: fleet.workers[1].stats()["waiting"] == waiting)
    assert send().response.status == 429
    gateway.call("/abort_requests")
    wait_for(lambda: len(gateway.events("request")) == 4)
    refused, *served = gateway.events("request")
    assert refused["workers"] == []
    for line in served:
        assert (line["worker"], set(line["workers"])) == (ids["decode"], set(ids.values()))
