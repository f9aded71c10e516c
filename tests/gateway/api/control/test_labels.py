"""A rollout's label names one set of weights, and the history says whose each update was."""

import pytest

from loadtest.harness.checkpoints import write_checkpoint
from tests.support.hub import serving_hub


@pytest.fixture
def first(checkpoints):
    return str(checkpoints["v1"])


@pytest.fixture
def second(checkpoints):
    return str(checkpoints["v2"])


def roll_out(gateway, path, version):
    return gateway.post("/roll_out_weights", {"model_path": path, "weight_version": version})


def assert_taken(reply):
    assert reply.status_code == 409, reply.text
    assert reply.json()["error"]["code"] == "version_taken"


def test_a_label_is_kept_for_its_weights_after_they_have_gone(gateway, first, second):
    assert_taken(roll_out(gateway, first, "default"))
    assert roll_out(gateway, first, "a").is_success
    epoch = gateway.status()["epoch"]
    assert_taken(roll_out(gateway, second, "a"))
    assert gateway.status()["epoch"] == epoch  # so readiness was never withdrawn

    gateway.call("/update_weight_version", {"new_version": "renamed"})
    for version in ("b", "c"):
        assert roll_out(gateway, second, version).is_success
    for version in ("a", "renamed", "default"):
        assert_taken(roll_out(gateway, second, version))
    assert_taken(gateway.post("/roll_out_weights", {"boot": True, "weight_version": "a"}))

    assert roll_out(gateway, first, "a").is_success
    assert gateway.call("/roll_back_weights")["weight_version"] == "c"
    assert gateway.call("/roll_out_weights", {"boot": True})["weight_version"] == "default"


def test_a_folder_that_is_saved_over_needs_a_new_label(gateway, tmp_path):
    assert roll_out(gateway, str(write_checkpoint(tmp_path, seed=3)), "latest").is_success
    assert_taken(roll_out(gateway, str(write_checkpoint(tmp_path, seed=4)), "latest"))


def test_an_update_may_ask_for_the_same_check(gateway, first, second):
    def update(path):
        body = {"model_path": path, "weight_version": "checked", "reuse_version": False}
        return gateway.post("/update_weights_from_disk", body)

    assert update(first).is_success
    assert_taken(update(second))
    assert update(first).is_success


def test_a_trainer_may_reuse_a_label_and_the_history_tells_them_apart(gateway, first, second):
    for sender, path in (("run 1", first), ("run 2", second)):
        started = gateway.post("/start_weight_update", headers={"X-Tidegate-Client": sender})
        assert started.is_success
        gateway.call("/update_weights", {"update_info": {"path": path}})
        gateway.call("/finish_weight_update", {"weight_version": "step-1"})
    later, earlier, *_ = gateway.get("/weight_history").json()["updates"]
    assert later["weight_version"] == earlier["weight_version"] == "step-1"
    assert (earlier["sent_by"], later["sent_by"]) == ("run 1", "run 2")
    assert earlier["fingerprint"] != later["fingerprint"]
    assert gateway.call("/roll_back_weights")["weight_version"] == "step-1"


def test_boot_weights_get_a_fresh_label_if_theirs_is_taken(gateway, first):
    gateway.call("/update_weights_from_disk", {"model_path": first, "weight_version": "default"})
    assert gateway.call("/roll_out_weights", {"boot": True})["weight_version"].startswith("update-")


def test_an_update_from_disk_loads_the_revision_that_it_names(fleet, checkpoints):
    commits = {"1" * 40: checkpoints["v1"], "2" * 40: checkpoints["v2"]}
    with serving_hub(commits) as url:
        hub = {"HF_ENDPOINT": url, "HF_HOME": str(fleet.folder / "hub"), "HF_HUB_OFFLINE": "0"}
        gateway = fleet.start(environment=hub).gateway
        gateway.call("/update_weights_from_disk", {"model_path": str(checkpoints["v2"])})
        gateway.call("/update_weights_from_disk", {"model_path": "org/model", "revision": "2" * 40})
    from_hub, from_folder = gateway.get("/weight_history").json()["updates"]
    assert (from_hub["revision"], from_hub["fingerprint"]) == ("2" * 40, from_folder["fingerprint"])
