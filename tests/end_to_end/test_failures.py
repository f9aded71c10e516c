"""Workers, gateways and Redis die, hang or leave, and clients don't notice."""

import signal
import subprocess

import pytest
import redis

from loadtest.harness.processes import Process, RedisServer, free_port, is_listening
from loadtest.harness.simulation import expected_tokens
from loadtest.harness.waiting import hold, wait_for
from tests.support.calls import GENERATE, Call, complete, generate, stream

PROMPT = (5, 6, 7)
LEASE = 1.5


@pytest.fixture
def fleet(fleet):
    fleet.common["lease"] = LEASE
    return fleet


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP, signal.SIGTERM])
def test_requests_go_on_elsewhere_with_no_token_lost_or_repeated(fleet, number):
    fleet.start(workers=2, drain_timeout=0)
    body = generate(stream=True, max_tokens=400, n=2, temperature=1, seed=7) | {
        "stream_options": {"include_usage": True}
    }
    call = Call(fleet.gateway, GENERATE, body).read_tokens(5)
    victim = fleet.busy_worker()
    victim.signal(number)
    call.finish()
    for index in range(2):
        assert call.tokens(index) == expected_tokens(PROMPT, 400, seed=7, choice=index)
        assert call.terminal(index)["weight_versions"] == [
            {"version": "default", "start": 0, "end": 400}
        ]
    assert call.events[-1]["usage"]["completion_tokens"] == 800
    cause = "handed_over" if number == signal.SIGTERM else "lost"
    wait_for(lambda: fleet.gateway.metric("tidegate_failovers_total", cause=cause) == 1)
    if number == signal.SIGTERM:
        assert victim.popen.wait(10) == 0
    victim.signal(signal.SIGCONT)
    fleet.wait_clean()


def completed_across_a_move(fleet, gates, body, after_tokens):
    steps = gates.arrivals("step")
    gates.allow("step", steps + after_tokens)
    call = Call(fleet.gateway, "/v1/completions", body)
    wait_for(lambda: gates.arrivals("step") > steps + after_tokens)
    fleet.workers[0].kill()
    fleet.add_worker()
    reply = call.json()
    return reply["choices"][0]["text"], reply["usage"]["completion_tokens"]


def test_a_stop_string_survives_a_move(fleet, gates):
    fleet.start(**gates.settings)
    body = {"prompt": "a", "temperature": 0, "max_tokens": 50}
    whole = fleet.gateway.call("/v1/completions", body)["choices"][0]["text"]
    body["stop"] = whole[6:15]  # so that the move is two characters into it
    assert completed_across_a_move(fleet, gates, body, after_tokens=8) == (whole[:6], 15)


def test_a_grammar_survives_a_move_and_no_stop_string_cuts_it(fleet, gates):
    fleet.start(**gates.settings)
    body = {
        "prompt": "a",
        "temperature": 0,
        "max_tokens": 50,
        "structured_outputs": {"regex": "[a-z]{6}-[0-9]{6}=[A-Z]{9}"},
    }
    whole = fleet.gateway.call("/v1/completions", body)["choices"][0]["text"]
    body["stop"] = whole[6:15]
    assert completed_across_a_move(fleet, gates, body, after_tokens=8) == (whole, 24)


def test_with_no_other_worker_a_stream_ends_in_an_error_event(fleet):
    fleet.start(gateway={"failover_timeout": 0.3})
    call = stream(fleet.gateway).read_tokens(1)
    fleet.workers[0].kill()
    assert call.finish().events[-1]["error"]["code"] == "no_workers"
    assert fleet.gateway.post(GENERATE, generate()).status_code == 503
    assert (fleet.gateway.reason(), fleet.gateway.get("/health").status_code) == ("no_workers", 503)


def test_request_that_kills_workers_is_stopped(fleet):
    fleet.start(workers=3, gateway={"max_moves": 1})
    call = stream(fleet.gateway)
    for _ in range(2):
        fleet.busy_worker().kill()
    assert call.finish().events[-1]["error"]["code"] == "worker_lost"
    assert fleet.total("generated_tokens") == 0


@pytest.mark.slow
def test_stuck_engine_leaves_the_fleet_and_a_slow_one_does_not(fleet, gates):
    gates.allow("step", 2)
    fleet.start(step_timeout=3 * LEASE + 1, **gates.settings)
    call = stream(fleet.gateway, max_tokens=20).read_tokens(2)
    stuck = fleet.workers[0]
    hold(lambda: stuck.get("/live").is_success and fleet.ready_key(), 3 * LEASE)
    wait_for(lambda: stuck.get("/live").status_code == 503)
    wait_for(lambda: not fleet.ready_key() and not fleet.gateway.status()["workers"])
    stuck.kill()
    fleet.add_worker()
    assert call.finish().tokens() == expected_tokens(PROMPT, 20)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_dead_or_silent_gateways_requests_are_freed(fleet, number):
    fleet.start(gateways=2)
    with stream(fleet.gateways[1]) as call:
        call.read_tokens(1)
        fleet.gateways[1].signal(number)
        wait_for(lambda: not fleet.total("kv_blocks_used"))
    if number == signal.SIGSTOP:
        assert fleet.gateway.post("/abort_requests").status_code == 503


def test_gateway_withdraws_then_drains_then_exits_0(fleet):
    # Few and slow steps, so that the short stream outlasts the delay by the clock, not by the load.
    fleet.start(step_ms=20, gateway={"drain_delay": 1, "drain_timeout": 2})
    short = stream(fleet.gateway, max_tokens=70).read_tokens(1)
    endless = stream(fleet.gateway).read_tokens(1)
    fleet.gateway.signal(signal.SIGTERM)
    wait_for(lambda: fleet.gateway.reason() == "draining")
    assert complete(fleet.gateway) and fleet.ready_key()
    wait_for(lambda: fleet.gateway.post(GENERATE, generate()).status_code == 503)
    assert short.finish().tokens() == expected_tokens(PROMPT, 70)
    assert endless.finish().events[-1]["error"]["code"] == "draining"
    assert fleet.gateway.popen.wait(10) == 0


def test_only_worker_finishes_its_requests_on_sigterm(fleet):
    fleet.start()
    call = stream(fleet.gateway, max_tokens=400).read_tokens(1)
    fleet.workers[0].signal(signal.SIGTERM)
    wait_for(lambda: not fleet.ready_key())
    assert call.finish().tokens() == expected_tokens(PROMPT, 400)
    assert fleet.workers[0].popen.wait(10) == 0


def test_paused_worker_does_not_hold_up_its_own_exit(fleet):
    fleet.start(workers=2)
    call = stream(fleet.gateway, max_tokens=400).read_tokens(1)
    fleet.gateway.call("/pause", mode="keep", clear_cache=False)
    leaving = fleet.busy_worker()
    leaving.signal(signal.SIGTERM)
    assert leaving.popen.wait(10) == 0
    fleet.gateway.call("/resume")
    assert call.finish().tokens() == expected_tokens(PROMPT, 400)


def test_redis_is_off_the_token_path(fleet):
    fleet.start()
    call = stream(fleet.gateway, max_tokens=600).read_tokens(1)
    fleet.redis.kill()
    assert fleet.gateway.post("/pause").status_code == 503
    hold(lambda: fleet.gateway.reason() is None and complete(fleet.gateway), 1.5 * LEASE)
    assert fleet.gateway.metric("tidegate_redis_up") == 0
    fleet.redis.start()
    assert call.finish().tokens() == expected_tokens(PROMPT, 600)
    wait_for(fleet.ready_key)
    assert fleet.gateway.metric("tidegate_failovers_total") == 0


def test_pause_and_weights_survive_an_empty_redis_and_a_new_gateway(fleet, checkpoints):
    fleet.start()
    fleet.gateway.call(
        "/update_weights_from_disk", {"model_path": str(checkpoints["v1"]), "weight_version": "v1"}
    )
    fleet.gateway.call("/pause", mode="keep")
    recorded = fleet.intent()
    fleet.gateway.kill()
    fleet.redis.kill()
    fleet.redis.start()
    gateway = fleet.add_gateway(fresh_redis=False)
    fleet.add_worker(fresh_redis=False)
    assert gateway.reason() == "starting"
    hold(lambda: not fleet.ready_key() and gateway.reason(), 2 * LEASE)
    wait_for(lambda: gateway.reason() == "paused")
    assert fleet.intent() == recorded
    gateway.call("/resume")
    fleet.wait_ready(2)
    assert {worker["weight_version"] for worker in gateway.status()["workers"]} == {"v1"}


def test_request_beyond_the_kv_pool_is_400(fleet):
    fleet.start(kv_cache_memory=4 * 8192)
    refused = fleet.gateway.post(GENERATE, generate([5] * 65))
    assert (refused.status_code, refused.json()["error"]["param"]) == (400, "token_ids")
    choice = complete(fleet.gateway, [5] * 60, max_tokens=1000)
    assert (len(choice["token_ids"]), choice["finish_reason"]) == (4, "length")


def test_redis_over_tls_with_a_password(fleet, tmp_path):
    key = tmp_path / "key.pem"
    certificate = tmp_path / "certificate.pem"
    port = free_port()
    subject = ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"]
    files = ["-keyout", key, "-out", certificate]
    subprocess.run(
        ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", *subject, *files],
        check=True,
        capture_output=True,
    )
    tls = (
        f"--tls-port {port} --tls-cert-file {certificate} --tls-key-file {key} "
        "--tls-auth-clients no"
    )
    fleet.redis.kill()
    fleet.redis = RedisServer(tmp_path, *tls.split(), "--requirepass", "p@ss")
    fleet.common |= {
        "redis": f"rediss://127.0.0.1:{port}?ssl_ca_certs={certificate}",
        "redis_password": "p@ss",
    }
    fleet.start()
    assert fleet.gateway.call("/pause") == {"status": "paused"}


def test_sentinel_failover_to_a_replica(fleet, tmp_path):
    replica = RedisServer(tmp_path, "--replicaof", "127.0.0.1", str(fleet.redis.port))
    fleet.redis.client.config_set("repl-diskless-sync-delay", 0)
    port = free_port()
    config = tmp_path / "sentinel.conf"
    try:
        wait_for(lambda: replica.client.info()["master_link_status"] == "up")
        config.write_text(
            f"bind 127.0.0.1\nport {port}\nsentinel monitor main 127.0.0.1 {fleet.redis.port} 1\n"
            "sentinel down-after-milliseconds main 1000\nsentinel failover-timeout main 3000\n"
        )
        sentinel = Process(["redis-server", str(config), "--sentinel"], tmp_path / "sentinel.log")
        try:
            wait_for(lambda: is_listening(port) and redis.Redis(port=port).sentinel_slaves("main"))
            fleet.common["redis"] = f"redis+sentinel://127.0.0.1:{port}/main"
            fleet.start()
            fleet.gateway.call("/pause", mode="keep")
            call = stream(fleet.gateway, max_tokens=10)
            fleet.redis.kill()
            wait_for(lambda: fleet.gateway.post("/resume").is_success)
            assert replica.client.exists("tidegate:default:ready")
            assert call.finish().tokens() == expected_tokens(PROMPT, 10)
        finally:
            sentinel.kill()
    finally:
        replica.kill()


def test_draining_gateway_finishes_sending_a_reply(fleet):
    fleet.start(gateway={"drain_delay": 0}, step_ms=0)
    call = Call(fleet.gateway, GENERATE, generate(n=32, max_tokens=400, logprobs=20))
    wait_for(lambda: fleet.gateway.events("request"))
    fleet.gateway.signal(signal.SIGTERM)
    hold(lambda: fleet.gateway.popen.poll() is None, 1.5)
    assert len(call.json()["choices"]) == 32
    assert fleet.gateway.popen.wait(10) == 0
