"""Sleep and wake, on the simulated engine. test_sleep_memory.py weighs a real one."""

import shutil

import pytest

from loadtest.harness.simulation import expected_tokens
from loadtest.harness.waiting import hold, wait_for
from tests.support.calls import GENERATE, Call, complete, generate, stream

PROMPT = (5, 6, 7)


@pytest.fixture(scope="module")
def started(module_fleet):
    module_fleet.common["lease"] = 2
    return module_fleet.start(workers=2, gateway={"admin_key": "secret"})


@pytest.fixture
def gateway(started):
    yield started.gateway
    started.gateway.call("/wake_up")
    started.wait_ready(2)
    started.wait_clean()


def update(gateway, checkpoints, version):
    body = {"model_path": str(checkpoints[version]), "weight_version": version}
    return gateway.post("/update_weights_from_disk", body)


def memory(gateway):
    return [worker["memory"] for worker in gateway.status()["workers"]]


def states(gateway):
    return [worker["state"] for worker in gateway.status()["workers"]]


def is_sleeping(gateway):
    return gateway.get("/is_sleeping").json()["is_sleeping"]


def assert_serves(gateway, checkpoints, version=None):
    """At once, and on each of two workers."""
    assert gateway.reason() is None
    version = version or gateway.status()["weight_version"]
    spans = [{"version": version, "start": 0, "end": 8}]
    for _ in range(2):
        choice = complete(gateway)
        assert choice["weight_versions"] == spans
        assert choice["token_ids"] == expected_tokens(PROMPT, spans, checkpoints)


@pytest.mark.parametrize(
    ("level", "reason", "depth", "state"),
    [
        (0, "paused", "awake", "serving"),
        (1, "sleeping", "weights_on_host", "serving"),
        (2, "sleeping", "no_weights", "stale"),
    ],
)
def test_each_level_withdraws_readiness_until_the_wake(
    started, gateway, checkpoints, level, reason, depth, state
):
    call = stream(gateway).read_tokens(1)
    assert gateway.call("/sleep", level=level) == {"status": "sleeping", "level": level}
    assert call.finish().terminal()["finish_reason"] == "abort"
    assert (gateway.reason(), is_sleeping(gateway), started.ready_key()) == (reason, True, False)
    assert (memory(gateway), states(gateway)) == ([depth] * 2, [state] * 2)
    assert gateway.post(GENERATE, generate()).status_code == 503

    assert gateway.call("/wake_up") == {"status": "awake", "tags": None}
    assert (is_sleeping(gateway), started.ready_key()) == (False, True)
    assert_serves(gateway, checkpoints, "default")


def test_a_colocated_cycle_reads_only_the_new_weights(started, gateway, checkpoints):
    def catch_ups():
        return sum(len(worker.events("caught up")) for worker in started.workers)

    before = catch_ups()
    for version in ("v1", "v2"):
        gateway.call("/pause", mode="abort", clear_cache=False)  # as SkyRL does
        gateway.call("/sleep", level=2, mode="keep")
        refused = update(gateway, checkpoints, version)
        assert (refused.status_code, "/wake_up?tags=weights" in refused.text) == (409, True)

        reply = gateway.call("/wake_up", tags="weights")
        assert reply == {"status": "sleeping", "tags": ["weights"]}
        assert memory(gateway) == ["no_kv_cache"] * 2
        assert update(gateway, checkpoints, version).is_success
        assert (gateway.reason(), started.ready_key()) == ("sleeping", False)
        assert gateway.call("/wake_up", tags="kv_cache")["status"] == "awake"
        assert_serves(gateway, checkpoints, version)
    assert catch_ups() == before


@pytest.mark.parametrize("level", [1, 2])
def test_kept_and_new_requests_go_on_after_the_wake(gateway, checkpoints, level):
    kept = stream(gateway, max_tokens=300).read_tokens(3)
    gateway.call("/sleep", level=level, mode="keep")
    new = Call(gateway, GENERATE, generate())
    wait_for(lambda: gateway.status()["gateway_requests"] == 2)
    gateway.call("/wake_up")
    spans = kept.finish().terminal()["weight_versions"]
    assert len(kept.tokens()) == 300
    assert kept.tokens() == expected_tokens(PROMPT, spans, checkpoints)
    assert new.json()["choices"][0]["token_ids"] == kept.tokens()[:8]


def test_a_wait_sleep_lets_requests_finish_first(gateway):
    call = stream(gateway, max_tokens=100).read_tokens(1)
    gateway.call("/sleep", level=2, mode="wait")
    assert memory(gateway) == ["no_weights"] * 2
    assert (call.finish().terminal()["finish_reason"], len(call.tokens())) == ("length", 100)


def test_a_resume_while_asleep_takes_effect_at_the_wake(gateway, checkpoints):
    """This is slime's order of calls."""
    gateway.call("/release_memory_occupation", {})
    gateway.call("/resume_memory_occupation", {"tags": ["weights"]})
    gateway.call("/pause")
    assert update(gateway, checkpoints, "v1").is_success
    assert gateway.call("/resume") == {"status": "sleeping"}
    assert (gateway.reason(), memory(gateway)) == ("sleeping", ["no_kv_cache"] * 2)
    gateway.call("/resume_memory_occupation", {"tags": ["kv_cache", "cuda_graph"]})
    assert_serves(gateway, checkpoints, "v1")


def test_sglangs_wake_leaves_a_pause_in_place(gateway):
    gateway.call("/pause", mode="keep")
    gateway.call("/release_memory_occupation", {"tags": ["kv_cache"]})
    assert gateway.call("/resume_memory_occupation") == {"success": True}
    assert (gateway.reason(), memory(gateway)) == ("paused", ["awake"] * 2)


def test_the_kv_cache_alone_can_be_released_around_an_update(gateway, checkpoints):
    assert gateway.call("/release_kv_cache_memory") == {"status": "kv_cache_released"}
    assert gateway.status()["sleep"] == {"kv_cache": True, "level": 0, "paused": False}
    assert update(gateway, checkpoints, "v2").is_success
    gateway.call("/wake_up", tags="kv_cache")
    assert_serves(gateway, checkpoints, "v2")


def test_after_a_rollback_the_wake_reads_the_old_checkpoint_again(gateway, checkpoints, tmp_path):
    update(gateway, checkpoints, "v1").raise_for_status()
    gateway.call("/sleep", level=2)
    gateway.call("/wake_up", tags="weights")
    refused = update(gateway, {"empty": tmp_path}, "empty")
    assert (refused.status_code, "every worker is stale" in refused.text) == (400, True)
    gateway.call("/wake_up", tags="kv_cache")
    assert_serves(gateway, checkpoints, "v1")


def test_weights_that_cant_be_read_again_are_not_served(gateway, checkpoints, tmp_path):
    folder = shutil.copytree(checkpoints["v1"], tmp_path / "step")
    update(gateway, {"v1": folder}, "v1").raise_for_status()
    gateway.call("/sleep", level=2)
    shutil.copytree(checkpoints["v2"], folder, dirs_exist_ok=True)
    assert "has changed since its update" in gateway.call("/wake_up")["warning"]
    assert gateway.reason() == "stale_weights"
    assert gateway.post(GENERATE, generate()).status_code == 503
    update(gateway, checkpoints, "v2").raise_for_status()
    assert_serves(gateway, checkpoints, "v2")


def test_the_weights_cant_sleep_under_an_open_update(gateway):
    gateway.call("/start_weight_update")
    refused = gateway.post("/sleep")
    assert (refused.status_code, "in progress" in refused.text) == (409, True)
    gateway.call("/cancel_weight_update")
    assert gateway.reason() is None


@pytest.mark.parametrize(
    ("path", "body", "param"),
    [
        ("/sleep?level=3", None, "level"),
        ("/sleep?level=", None, "level"),
        ("/sleep", {"level": True}, "level"),
        ("/sleep?mode=retract", None, "mode"),
        ("/wake_up?tags=weights&tags=graphs", None, "tags[1]"),
        ("/release_memory_occupation", {"tags": "weights"}, "tags"),
        ("/release_memory_occupation", {"tags": ["cuda_graph"]}, "tags"),
        ("/resume_memory_occupation", {"tags": ["kv"]}, "tags[0]"),
    ],
)
def test_a_bad_call_names_its_field_and_changes_nothing(gateway, path, body, param):
    refused = gateway.post(path, body)
    assert (refused.status_code, refused.json()["error"]["param"]) == (400, param)
    assert gateway.reason() is None


def test_sleep_needs_the_admin_key(gateway):
    assert gateway.post("/sleep", headers={"authorization": "Bearer other"}).status_code == 401


def test_a_wake_onto_a_full_gpu_fails_and_then_completes_by_itself(fleet, checkpoints, tmp_path):
    full = tmp_path / "full"
    fleet.start(module="tests.support.crowded_worker", environment={"GPU_IS_FULL": str(full)})
    gateway = fleet.gateway
    kept = stream(gateway, max_tokens=200).read_tokens(1)
    gateway.call("/sleep", mode="keep")
    full.touch()
    refused = gateway.post("/wake_up")
    assert (refused.status_code, "out of memory" in refused.text) == (500, True)
    assert gateway.reason() == "waking"
    assert "out of memory" in gateway.status()["workers"][0]["error"]
    full.unlink()
    spans = kept.finish().terminal()["weight_versions"]
    assert kept.tokens() == expected_tokens(PROMPT, spans, checkpoints)
    fleet.wait_ready(1)


def test_a_sleep_outlasts_the_loss_of_redis_data(started, gateway, checkpoints):
    gateway.call("/sleep", level=1)
    started.redis.client.flushall()
    wait_for(lambda: started.intent().get("sleep"))
    hold(lambda: set(memory(gateway)) <= {"weights_on_host"} and not started.ready_key(), 0.5)
    wait_for(lambda: gateway.post("/wake_up").is_success)
    assert_serves(gateway, checkpoints)


def test_a_worker_that_starts_meanwhile_sleeps_too_and_then_catches_up(
    started, gateway, checkpoints
):
    update(gateway, checkpoints, "v1").raise_for_status()
    gateway.call("/sleep", level=1)
    started.workers[0].kill()
    newcomer = started.add_worker()
    wait_for(lambda: sorted(states(gateway)) == ["serving", "stale"], describe=started.logs)
    wait_for(lambda: memory(gateway) == ["weights_on_host"] * 2)
    gateway.call("/wake_up")
    assert states(gateway) == ["serving"] * 2
    assert newcomer.events("caught up")[0]["peer"]
    assert_serves(gateway, checkpoints, "v1")
