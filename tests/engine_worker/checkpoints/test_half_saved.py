"""A save over a folder that the fleet has read is never committed while it stands half done."""

import os
import shutil

import pytest
from safetensors.numpy import save_file

from engine_worker.checkpoints.shards import KnownFolders, stamp_shards
from loadtest.harness.waiting import wait_for
from tests.end_to_end.faults.test_update_sources import halves_of, write_shards
from tests.engine_worker.updates.test_updates import FROM_DISK, assert_serves, from_disk

ROLL_OUT = "/roll_out_weights"
SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]


def save_shard(checkpoint, folder, number):
    save_file(halves_of(checkpoint)[number], folder / SHARDS[number])


def assert_refused(gateway, folder, route=FROM_DISK):
    refused = gateway.post(route, from_disk(folder, "mixed"))
    assert refused.status_code == 400
    assert f"read it: {SHARDS[0]}. Not rewritten: {SHARDS[1]}" in refused.text


def replace_worker(fleet, **settings):
    fleet.workers[-1].kill()
    wait_for(lambda: not fleet.gateway.status()["workers"])
    return fleet.add_worker(**settings)


@pytest.fixture(scope="module")
def shared(module_fleet):
    module_fleet.common["lease"] = 2
    return module_fleet.start()


@pytest.fixture
def folder(checkpoints, tmp_path):
    return write_shards(checkpoints["v1"], tmp_path / "latest")


@pytest.mark.parametrize("route", [FROM_DISK, ROLL_OUT])
def test_it_is_refused_until_the_save_has_ended(shared, checkpoints, folder, route):
    old, new = f"old {route}", f"new {route}"
    shared.gateway.call(route, from_disk(folder, old))
    save_shard(checkpoints["v2"], folder, 0)
    for _ in range(2):
        assert_refused(shared.gateway, folder, route)
    assert_serves(shared, old, {old: checkpoints["v1"]})

    save_shard(checkpoints["v2"], folder, 1)
    shared.gateway.call(route, from_disk(folder, new))
    assert_serves(shared, new, {new: checkpoints["v2"]})


def test_an_equal_shard_that_is_saved_again_counts_as_new(shared, checkpoints, folder):
    shared.gateway.call(FROM_DISK, from_disk(folder))
    save_shard(checkpoints["v2"], folder, 0)
    save_shard(checkpoints["v1"], folder, 1)
    shared.gateway.call(FROM_DISK, from_disk(folder))


def test_a_shard_may_be_shared_with_another_folder(shared, checkpoints, folder, tmp_path):
    shared.gateway.call(FROM_DISK, from_disk(folder))
    other = shutil.copytree(folder, tmp_path / "other", copy_function=os.link)
    (other / SHARDS[0]).unlink()
    save_shard(checkpoints["v2"], other, 0)
    shared.gateway.call(FROM_DISK, from_disk(other))


def test_a_folder_is_known_long_after_its_update_and_by_any_name(shared, checkpoints, folder):
    for source in (folder, checkpoints["v1"], checkpoints["v2"]):
        shared.gateway.call(FROM_DISK, from_disk(source))
    save_shard(checkpoints["v2"], folder, 0)
    link = folder.with_name("link")
    link.symlink_to(folder)
    assert_refused(shared.gateway, link)


def test_a_folder_that_was_only_prepared_is_known(shared, checkpoints, folder):
    shared.gateway.call("/prepare_weights", {"model_path": str(folder)})
    save_shard(checkpoints["v2"], folder, 0)
    for route in (ROLL_OUT, FROM_DISK):
        assert_refused(shared.gateway, folder, route)


@pytest.mark.slow
def test_a_worker_that_never_read_the_folder_refuses_it_too(shared, checkpoints, folder):
    shared.gateway.call(FROM_DISK, from_disk(folder))
    save_shard(checkpoints["v2"], folder, 0)
    replace_worker(shared)
    wait_for(lambda: shared.gateway.status()["workers"], 120, shared.logs)
    assert_refused(shared.gateway, folder)

    save_shard(checkpoints["v2"], folder, 1)
    shared.gateway.call(FROM_DISK, from_disk(folder, "v2"))
    assert_serves(shared, "v2", checkpoints)


@pytest.mark.slow
def test_the_boot_folder_is_known_to_updates_and_to_a_restart(fleet, tiny, checkpoints, folder):
    for path in tiny.glob("*.json"):
        shutil.copy(path, folder)
    fleet.model = folder
    fleet.common["lease"] = 2
    # The simulated engine starts without reading any tensor.
    settings = {"engine": "torch", "max_model_len": 128, "kv_cache_memory": "1MiB"}
    fleet.start(**settings)
    save_shard(checkpoints["v2"], folder, 0)
    assert_refused(fleet.gateway, folder)

    restarted = replace_worker(fleet, **settings)
    assert restarted.popen.wait(60) == 2 and "is half saved" in restarted.output()


def test_a_worker_that_started_in_mid_save_takes_the_whole_save(checkpoints, folder):
    of_the_fleet = [stamp_shards(folder)]
    save_shard(checkpoints["v2"], folder, 0)
    known = KnownFolders()
    known.remember(stamp_shards(folder))
    save_shard(checkpoints["v2"], folder, 1)
    assert known.check(folder, of_the_fleet) == stamp_shards(folder)
