"""Preparing, rollouts and rollbacks, on the simulated engine, whose tokens show its weights."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from engine_worker.checkpoints.config import FINAL_NORM
from loadtest.harness.checkpoints import edited_checkpoint
from loadtest.harness.simulation import expected_tokens
from loadtest.harness.waiting import hold, wait_for
from tests.support.calls import Call, complete
from tests.support.gated_worker import Gates
from tests.support.hub import serving_hub

PROMPT = (5, 6, 7)
READ = "read_checkpoint"


def source(path, version=None):
    return {"model_path": str(path)} | ({"weight_version": version} if version else {})


def assert_serves(fleet, version, weights):
    """`weights` has each label's checkpoint."""
    assert fleet.ready_key()
    workers = fleet.gateway.status()["workers"]
    assert {(each["state"], each["weight_version"]) for each in workers} == {("serving", version)}
    for _ in workers:
        choice = complete(fleet.gateway)
        assert choice["weight_versions"] == [{"version": version, "start": 0, "end": 8}]
        assert choice["token_ids"] == expected_tokens(PROMPT, choice["weight_versions"], weights)


def refusal(response):
    error = response.json()["error"]
    return response.status_code, error["code"], error["message"]


def state(fleet):
    return (fleet.gateway.status()["preparation"] or {}).get("state")


def holds_nothing(fleet):
    return not any(worker["prepared"] for worker in fleet.gateway.status()["workers"])


def history(fleet):
    return fleet.gateway.get("/weight_history").json()["updates"]


@pytest.fixture(scope="module")
def gates(tmp_path_factory):
    """Of one of the two workers."""
    return Gates(tmp_path_factory.mktemp("gates") / "gates")


@pytest.fixture(scope="module")
def started(module_fleet, gates):
    module_fleet.add_worker(**gates.settings)
    module_fleet.add_worker()
    module_fleet.add_gateway()
    module_fleet.add_gateway()
    module_fleet.wait_ready(2)
    return module_fleet


@pytest.fixture
def shared(started, gates, checkpoints):
    started.gateway.call("/update_weights_from_disk", source(checkpoints["v1"], "v1"))
    yield started
    gates.open(READ)


@pytest.fixture
def in_background():
    with ThreadPoolExecutor(2) as threads:
        yield threads.submit


def stopped_in_a_read(gates, begin):
    before = gates.arrivals(READ)
    gates.shut(READ)
    begun = begin()
    wait_for(lambda: gates.arrivals(READ) > before)
    return begun


def test_preparing_outlives_its_caller_changes_nothing_and_spares_the_update_its_read(
    shared, gates, checkpoints
):
    epoch = shared.intent()["epoch"]
    body = source(checkpoints["v2"])
    stopped_in_a_read(gates, lambda: Call(shared.gateway, "/prepare_weights", body)).hang_up()
    assert state(shared) == "preparing"
    assert_serves(shared, "v1", checkpoints)

    gates.open(READ)
    wait_for(lambda: shared.ready_key() and state(shared) == "prepared")
    assert all(worker["prepared"]["done"] for worker in shared.gateways[1].status()["workers"])
    assert_serves(shared, "v1", checkpoints)
    assert shared.intent()["epoch"] == epoch

    gates.shut(READ)
    shared.gateways[1].call("/prepare_weights", body)
    shared.gateways[1].call("/update_weights_from_disk", body | {"weight_version": "v2"})
    assert_serves(shared, "v2", checkpoints)
    assert state(shared) is None


@pytest.mark.parametrize("route", ["/update_weights_from_disk", "/roll_out_weights"])
def test_a_source_that_changed_is_read_again(shared, checkpoints, tiny, tmp_path, route):
    folder = shutil.copytree(tiny, tmp_path / "latest")
    shared.gateway.call("/prepare_weights", source(folder))
    shutil.copy(checkpoints["v2"] / "model.safetensors", folder)
    shared.gateway.call(route, source(folder, "v2"))
    assert_serves(shared, "v2", checkpoints)


@pytest.mark.parametrize(
    ("route", "body", "code"),
    [
        ("/cancel_prepare_weights", None, "cancelled"),
        ("/update_weights_from_disk", "v1", "superseded"),
        ("/prepare_weights", "v1", "superseded"),
    ],
)
def test_a_rollout_gives_way(shared, gates, checkpoints, in_background, route, body, code):
    wanted = source(checkpoints["v2"], "v2")
    rollout = stopped_in_a_read(
        gates, lambda: in_background(shared.gateway.post, "/roll_out_weights", wanted)
    )
    version = None if route == "/prepare_weights" else body
    other_body = body and source(checkpoints[body], version)
    other = in_background(shared.gateways[1].call, route, other_body)
    assert refusal(rollout.result())[:2] == (409, code)
    gates.open(READ)
    other.result()
    shared.gateway.call("/cancel_prepare_weights")
    wait_for(lambda: holds_nothing(shared))
    assert_serves(shared, "v1", checkpoints)


@pytest.mark.parametrize("route", ["/roll_out_weights", "/roll_back_weights"])
def test_a_call_that_is_repeated_while_it_prepares_shares_its_one_update(
    shared, gates, checkpoints, in_background, route
):
    wanted = source(checkpoints["v2"], "v2")
    shared.gateway.call("/update_weights_from_disk", wanted)
    shared.gateway.call("/update_weights_from_disk", source(checkpoints["v1"], "v1"))
    body = wanted if route == "/roll_out_weights" else None
    first = stopped_in_a_read(gates, lambda: in_background(shared.gateway.call, route, body))
    second = in_background(shared.gateways[1].call, route, body)
    hold(lambda: not first.done() and not second.done(), 0.5)
    gates.open(READ)
    assert first.result()["weight_version"] == second.result()["weight_version"] == "v2"
    assert [each["weight_version"] for each in history(shared)[:2]] == ["v2", "v1"]
    assert_serves(shared, "v2", checkpoints)


def test_an_update_from_elsewhere_takes_none_of_what_is_prepared(shared, checkpoints, tiny):
    shared.gateway.call("/prepare_weights", source(tiny))
    shared.gateway.call("/update_weights_from_disk", source(checkpoints["v2"], "v2"))
    assert_serves(shared, "v2", checkpoints)
    assert holds_nothing(shared)


def test_a_bad_checkpoint_is_refused_with_readiness_untouched(shared, checkpoints, tmp_path):
    epoch = shared.intent()["epoch"]
    bad = edited_checkpoint(checkpoints["v2"], tmp_path / "bad", lambda t: t.pop(FINAL_NORM))
    for body, cause in [
        (source(bad), FINAL_NORM),
        (source(tmp_path / "absent"), "is not a folder"),
        (source(checkpoints["v2"]) | {"revision": "main"}, "has no revision"),
    ]:
        status, code, message = refusal(shared.gateway.post("/roll_out_weights", body))
        assert (status, code) == (400, "rejected")
        assert cause in message
        assert cause in history(shared)[0]["message"]
        assert state(shared) == "rejected"
    assert shared.intent()["epoch"] == epoch
    wait_for(lambda: holds_nothing(shared))


@pytest.mark.parametrize("body", [{}, {"boot": True, "model_path": "a"}, {"model_path": 5}])
def test_a_rollout_needs_one_source(shared, body):
    response = shared.gateway.post("/roll_out_weights", body)
    assert (response.status_code, response.json()["error"]["param"]) == (400, "model_path")


def test_a_rollout_of_the_live_weights_makes_no_update(shared, checkpoints):
    before = (shared.intent(), history(shared))
    assert not shared.gateway.call("/roll_out_weights", source(checkpoints["v1"], "v1"))["changed"]
    assert (shared.intent(), history(shared)) == before
    wait_for(lambda: holds_nothing(shared))


def test_a_rollback_is_a_new_generation_under_the_old_label(shared, checkpoints):
    shared.gateway.call("/roll_out_weights", source(checkpoints["v2"], "v2"))
    generation = shared.intent()["weights"]["generation"]
    assert shared.gateway.status()["previous_weight_version"] == "v1"
    assert shared.gateways[1].call("/roll_back_weights")["weight_version"] == "v1"
    assert_serves(shared, "v1", checkpoints)
    assert shared.intent()["weights"]["generation"] > generation

    back, out, plain = history(shared)[:3]
    assert [each["weight_version"] for each in (back, out, plain)] == ["v1", "v2", "v1"]
    assert [each["rollback"] for each in (back, out, plain)] == [True, False, False]
    assert out["sources"] == [str(checkpoints["v2"])]
    assert out["result"] == "committed"
    assert out["preparing_seconds"] > plain["preparing_seconds"] == 0


def test_a_rollback_says_why_it_cannot_be_done(shared, checkpoints, tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "latest")
    shared.gateway.call("/roll_out_weights", source(folder, "saved over"))
    shared.gateway.call("/roll_out_weights", source(checkpoints["v2"], "v2"))
    shutil.copy(checkpoints["v1"] / "model.safetensors", folder)
    assert "has changed since its update" in refusal(shared.gateway.post("/roll_back_weights"))[2]
    assert_serves(shared, "v2", checkpoints)

    shared.gateway.call("/start_weight_update")
    assert refusal(shared.gateway.post("/prepare_weights", source(tiny)))[:2] == (409, "updating")
    shared.gateway.call("/update_weights", {"update_info": {"path": str(tiny)}})
    shared.gateway.call("/finish_weight_update", {"weight_version": "in part", "partial": True})
    shared.gateway.call("/roll_out_weights", source(checkpoints["v2"], "v2"))
    status, code, message = refusal(shared.gateway.post("/roll_back_weights"))
    assert (status, code) == (409, "no_previous_weights")
    assert "'in part'" in message


def test_a_sleep_takes_the_buffers_and_the_preparation_goes_on_after_it(shared, checkpoints):
    shared.gateway.call("/prepare_weights", source(checkpoints["v2"]))
    shared.gateway.call("/sleep", level=1)
    assert holds_nothing(shared)
    shared.gateway.call("/wake_up")
    wait_for(lambda: state(shared) == "prepared")
    shared.gateway.call("/roll_out_weights", source(checkpoints["v2"], "v2"))
    assert_serves(shared, "v2", checkpoints)


def test_back_to_the_boot_weights_which_a_newcomer_then_needs_no_peer_for(fleet, checkpoints):
    fleet.common["lease"] = 1.5
    gateway = fleet.start().gateway
    boot_tokens = complete(gateway)["token_ids"]
    assert "has had no update" in refusal(gateway.post("/roll_back_weights"))[2]
    assert not gateway.call("/roll_out_weights", {"boot": True})["changed"]

    gateway.call("/roll_out_weights", source(checkpoints["v1"], "v1"))
    assert gateway.call("/roll_back_weights")["weight_version"] == "default"
    assert complete(gateway)["token_ids"] == boot_tokens
    fleet.workers[0].kill()
    wait_for(lambda: not gateway.status()["workers"])
    fleet.add_worker()
    fleet.wait_ready(1)
    assert complete(gateway)["token_ids"] == boot_tokens
    assert gateway.call("/roll_back_weights")["weight_version"] == "v1"


@pytest.mark.slow
def test_a_death_a_newcomer_and_an_emptied_redis_cost_only_time(
    fleet, checkpoints, tmp_path, in_background
):
    fleet.common["lease"] = 1.5
    first, late = Gates(tmp_path / "first"), Gates(tmp_path / "late")
    doomed = fleet.add_worker(**first.settings)
    fleet.add_worker(role="prefill")
    fleet.add_gateway()
    fleet.wait_ready(2)
    body = source(checkpoints["v2"], "v2")
    rollout = stopped_in_a_read(
        first, lambda: in_background(fleet.gateway.call, "/roll_out_weights", body)
    )
    stopped_in_a_read(late, lambda: fleet.add_worker(**late.settings))
    doomed.kill()
    fleet.redis.kill()
    fleet.redis.start()
    wait_for(lambda: fleet.ready_key() and state(fleet) == "preparing")
    hold(lambda: fleet.ready_key() and not rollout.done(), 0.5)

    late.open(READ)
    assert rollout.result()["weight_version"] == "v2"
    assert_serves(fleet, "v2", checkpoints)


@pytest.mark.slow
def test_a_hub_id_is_pinned_to_one_commit_though_its_branch_moves(
    fleet, checkpoints, tiny, tmp_path
):
    fleet.common["lease"] = 1.5
    commits = {"1" * 40: checkpoints["v1"], "2" * 40: checkpoints["v2"]}
    with serving_hub(commits) as url:

        def add_worker():
            cache = str(tmp_path / f"cache-{len(fleet.workers)}")
            return fleet.add_worker(environment={"HF_ENDPOINT": url, "HF_HUB_CACHE": cache})

        workers = [add_worker(), add_worker()]
        gateway = fleet.add_gateway()
        fleet.wait_ready(2)
        pinned = gateway.call("/roll_out_weights", source("org/model", "hub"))["revision"]
        assert_serves(fleet, "hub", {"hub": commits[pinned]})

        gateway.call("/roll_out_weights", source(tiny))
        assert gateway.call("/roll_back_weights")["revision"] == pinned
        for worker in workers:
            worker.kill()
        wait_for(lambda: not gateway.status()["workers"])
        add_worker()
        fleet.wait_ready(1)
        assert_serves(fleet, "hub", {"hub": commits[pinned]})

        (other,) = commits.keys() - {pinned}
        gateway.call("/roll_out_weights", source("org/model", "other") | {"revision": other})
        assert_serves(fleet, "other", {"other": commits[other]})
