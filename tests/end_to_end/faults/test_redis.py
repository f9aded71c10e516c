"""Redis is slow, full, forbidding, replaced or restored from the past, and the fleet goes on."""

import contextlib
import shutil
import signal

import pytest

from loadtest.harness.processes import Process, RedisServer, free_port, is_listening
from loadtest.harness.proxy import Proxy
from loadtest.harness.simulation import expected_tokens
from loadtest.harness.waiting import hold, wait_for
from tests.support.calls import Call, complete, stream

PROMPT = (5, 6, 7)
LEASE = 2


@pytest.fixture
def fleet(fleet):
    fleet.common["lease"] = LEASE
    return fleet


@pytest.fixture
def proxy(fleet):
    with contextlib.closing(Proxy(fleet.redis.port)) as proxy:
        proxy.url = f"redis://{proxy.address}"
        yield proxy


@contextlib.contextmanager
def undisturbed_stream(fleet):
    """A stream that must live through the block on its first worker."""
    call = stream(fleet.gateway, headers={"x-request-id": "undisturbed"}).read_tokens(1)
    yield
    with call:
        call.read_tokens(len(call.tokens()) + 1)
        assert fleet.total("running") == 1
    assert call.tokens() == expected_tokens(PROMPT, len(call.tokens()))
    wait_for(lambda: not fleet.gateway.status()["gateway_requests"])
    assert fleet.gateway.metric("tidegate_failovers_total") == 0


def keeps_serving(fleet, seconds):
    hold(lambda: complete(fleet.gateway)["token_ids"] and not fleet.gateway.reason(), seconds)


def test_a_full_redis_stops_no_inference_and_is_named(fleet):
    fleet.start(workers=2)
    with undisturbed_stream(fleet):
        fleet.redis.client.config_set("maxmemory", 1)
        keeps_serving(fleet, 2.5 * LEASE)
        status = fleet.gateway.status()
        assert not status["redis_up"] and "maxmemory" in status["redis_error"]
        assert "maxmemory" in fleet.gateway.post("/pause").json()["error"]["message"]
        fleet.redis.client.config_set("maxmemory", 0)
        wait_for(lambda: fleet.gateway.post("/reset_prefix_cache").is_success and fleet.ready_key())


@pytest.mark.parametrize(("lease", "delay"), [(5, 1.5), (1.5, 0.8)])
def test_a_slow_redis_stops_no_inference(fleet, proxy, lease, delay):
    fleet.common |= {"redis": proxy.url, "lease": lease}
    fleet.start(workers=2)
    with undisturbed_stream(fleet):
        proxy.reply_delay = delay
        keeps_serving(fleet, 2 * lease + 2)
        proxy.reply_delay = 0
        wait_for(lambda: fleet.gateway.post("/reset_prefix_cache").is_success and fleet.ready_key())


def test_workers_without_redis_stay_members_that_pauses_and_commits_wait_for(
    fleet, proxy, gates, checkpoints
):
    fleet.add_worker(redis=proxy.url, **gates.settings)
    fleet.add_gateway()
    fleet.wait_ready(1)
    with undisturbed_stream(fleet):
        proxy.cut()
        keeps_serving(fleet, 2.5 * LEASE)
        assert fleet.ready_key()

    # A gateway that starts now finds the worker too, and waits for its step to end.
    newcomer = fleet.add_gateway()
    fleet.wait_ready(1)
    running = stream(fleet.gateway).read_tokens(1)
    steps = gates.arrivals("step")
    gates.allow("step", steps + 1)
    wait_for(lambda: gates.arrivals("step") > steps + 1)
    pause = Call(newcomer, "/pause?mode=keep")
    wait_for(lambda: newcomer.reason() == "pausing")
    hold(lambda: newcomer.reason() == "pausing", 1.5 * LEASE)
    gates.open("step")
    assert pause.json() == {"status": "paused"}
    running.hang_up()

    update = {"model_path": str(checkpoints["v1"]), "weight_version": "v1"}
    newcomer.call("/update_weights_from_disk", update)
    newcomer.call("/resume")
    assert complete(fleet.gateway)["weight_versions"] == [{"version": "v1", "start": 0, "end": 8}]


def test_a_snapshot_from_the_past_undoes_no_commit_and_no_pause(fleet, proxy, checkpoints):
    fleet.common["redis"] = proxy.url
    gateway = fleet.start().gateway
    gateway.call("/update_weights_from_disk", {"model_path": str(checkpoints["v1"])})
    gateway.call("/start_weight_update")
    fleet.redis.client.save()
    shutil.copy(fleet.folder / "dump.rdb", fleet.folder / "past.rdb")
    gateway.call("/update_weights", {"update_info": {"path": str(checkpoints["v2"])}})
    gateway.call("/finish_weight_update", {"weight_version": "v2"})
    gateway.call("/pause", mode="keep")
    waiting = stream(gateway, max_tokens=8)
    generated = fleet.total("generated_tokens")

    # A new gateway reads the restored Redis first, and rolls its open update back.
    proxy.cut()
    fleet.redis.kill()
    shutil.copy(fleet.folder / "past.rdb", fleet.folder / "dump.rdb")
    fleet.redis.start()
    client = fleet.redis.client
    wait_for(lambda: not client.zcount("tidegate:default:leases", client.time()[0] * 1000, "inf"))
    newcomer = fleet.add_gateway(redis=fleet.redis.url, fresh_redis=False)
    wait_for(lambda: newcomer.status()["last_update"] and not newcomer.status()["update"])
    assert fleet.intent()["outcome"]["result"] == "failed" and not fleet.intent()["pause"]

    proxy.target_port = fleet.redis.port
    wait_for(lambda: newcomer.reason() == "paused", describe=fleet.logs)
    status = newcomer.status()
    assert (status["weight_version"], status["last_update"]["result"]) == ("v2", "committed")
    assert fleet.total("generated_tokens") == generated
    wait_for(lambda: newcomer.post("/resume").is_success)
    assert waiting.finish().terminal()["weight_versions"] == [
        {"version": "v2", "start": 0, "end": 8}
    ]
    assert not fleet.workers[0].events("caught up")


def test_a_failover_behind_one_address_heals(fleet, proxy, tmp_path):
    fleet.common["redis"] = proxy.url
    fleet.start(workers=2)
    successor = RedisServer(tmp_path)
    try:
        with undisturbed_stream(fleet):
            proxy.target_port = successor.port
            fleet.redis.client.replicaof("127.0.0.1", successor.port)
            wait_for(lambda: successor.client.exists("tidegate:default:ready"))
            assert successor.client.zcard("tidegate:default:leases") == 2
            wait_for(lambda: fleet.gateway.post("/reset_prefix_cache").is_success)
            newcomer = fleet.add_gateway(fresh_redis=False)
            fleet.wait_ready(2)
        call = stream(fleet.gateway).read_tokens(1)
        assert newcomer.call("/abort_requests")["aborted"] == 1
        assert call.finish().terminal()["finish_reason"] == "abort"
    finally:
        successor.kill()


@pytest.mark.parametrize(
    "event", ["Redis restarts", signal.SIGKILL, signal.SIGSTOP, signal.SIGTERM]
)
def test_a_wait_pause_finishes_a_stream_whatever_intervenes(fleet, event):
    fleet.start(workers=2, step_ms=10, drain_timeout=0)
    call = stream(fleet.gateway, max_tokens=400).read_tokens(1)
    victim = fleet.busy_worker()
    pause = Call(fleet.gateway, "/pause?mode=wait")
    wait_for(lambda: sum(worker["frozen"] for worker in fleet.gateway.status()["workers"]) == 1)
    if event == "Redis restarts":
        fleet.redis.kill()
        fleet.redis.start()
    else:
        victim.signal(event)
        assert pause.json() == {"status": "paused"}
        victim.kill()
        assert fleet.total("running") == fleet.total("waiting") == 0
    assert call.finish().tokens() == expected_tokens(PROMPT, 400)
    wait_for(lambda: fleet.gateway.reason() == "paused")


@pytest.mark.parametrize("command", ["psubscribe tidegate:*", "subscribe tidegate:default:0:abort"])
def test_an_operator_who_listens_delays_no_abort(fleet, command):
    fleet.start()
    kind, channel = command.split()
    with fleet.redis.client.pubsub() as listener:
        getattr(listener, kind)(channel)
        wait_for(lambda: listener.get_message())
        with stream(fleet.gateway).read_tokens(1):
            assert fleet.gateway.call("/abort_requests")["aborted"] == 1


def test_a_burst_of_aborts_through_sentinel(fleet, tmp_path):
    port = free_port()
    config = tmp_path / "sentinel.conf"
    config.write_text(
        f"bind 127.0.0.1\nport {port}\nsentinel monitor m 127.0.0.1 {fleet.redis.port} 1"
    )
    sentinel = Process(["redis-server", str(config), "--sentinel"], tmp_path / "sentinel.log")
    try:
        wait_for(lambda: is_listening(port))
        fleet.common |= {"redis": f"redis+sentinel://127.0.0.1:{port}/m", "lease": 10}
        gateway = fleet.start().gateway
        with gateway.frozen():
            calls = [Call(gateway, "/abort_requests") for _ in range(300)]
        assert [call.json() for call in calls] == [{"status": "aborted", "aborted": 0}] * 300
        gateway.call("/pause")
    finally:
        sentinel.kill()


def test_a_user_without_channels_is_told_the_rule_that_works(fleet, checkpoints):
    client = fleet.redis.client
    client.execute_command("ACL SETUSER fleet on >secret ~* +@all resetchannels")
    fleet.common["redis"] = f"redis://fleet:secret@127.0.0.1:{fleet.redis.port}"
    fleet.add_worker()
    gateway = fleet.add_gateway()
    error = wait_for(lambda: gateway.status()["redis_error"])
    assert gateway.events("Redis is unusable") and not gateway.events("Redis is unreachable")

    rules = error.partition("needs the rules ")[2]
    client.execute_command(f"ACL SETUSER fleet reset on >secret {rules}")
    fleet.wait_ready(1)
    for path in ("/pause", "/resume", "/abort_requests"):
        gateway.call(path)
    gateway.call("/roll_out_weights", {"model_path": str(checkpoints["v1"])})
    assert gateway.get("/weight_history").json()["updates"]


def test_cluster_mode_is_a_fatal_error_that_says_so(fleet, tmp_path):
    cluster = RedisServer(tmp_path, "--cluster-enabled", "yes", "--cluster-port", str(free_port()))
    try:
        fleet.common["redis"] = cluster.url
        for process in (fleet.add_worker(), fleet.add_gateway()):
            assert process.popen.wait(60) == 2
            assert "cluster mode" in process.output().splitlines()[-1]
    finally:
        cluster.kill()


def test_an_idle_workers_commands_do_not_grow_with_the_fleet(fleet):
    def commands_per_read(workers):
        while len(fleet.workers) < workers:
            fleet.add_worker()
        wait_for(lambda: all(worker.get("/ready").is_success for worker in fleet.workers), 120)
        client = fleet.redis.client

        def calls():
            stats = client.info("commandstats")
            stats.pop("cmdstat_info", None)
            return {name: each["calls"] for name, each in stats.items()}

        client.config_resetstat()
        wait_for(lambda: calls().get("cmdstat_zcard", 0) >= 5 * workers)
        counted = calls()
        return sum(counted.values()) / counted["cmdstat_zcard"]

    alone = commands_per_read(1)
    assert commands_per_read(8) < 1.15 * alone < 20
