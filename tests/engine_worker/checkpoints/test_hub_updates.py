"""An update by a hub id takes what the hub has now, or fails. The hub is our own, on loopback."""

import json
import shutil
from types import SimpleNamespace

import pytest

from tests.end_to_end.faults.test_update_sources import INDEX, write_shards
from tests.engine_worker.updates.test_updates import FROM_DISK, assert_serves, from_disk
from tests.support.hub import HANG_UP, serving_hub

MODEL = "org/model"
ROLL_OUT = "/roll_out_weights"
OLD, NEW, ODD_NAMES, ADAPTER = (digit * 40 for digit in "1234")


def write_odd_names(checkpoint, folder):
    write_shards(checkpoint, folder)
    index = (folder / INDEX).read_text()
    names = ["layers-0.safetensors", "layers[1].safetensors"]
    for shard, name in zip(sorted(folder.glob("*.safetensors")), names, strict=True):
        index = index.replace(shard.name, name)
        shard.rename(folder / name)
    (folder / INDEX).write_text(index)
    (folder / "consolidated.safetensors").write_bytes(b"the same weights in another layout")
    for path in checkpoint.glob("*.json"):
        shutil.copy(path, folder)
    return folder


@pytest.fixture(scope="module")
def hub(checkpoints, tmp_path_factory):
    adapter = tmp_path_factory.mktemp("adapter")
    (adapter / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": "org/b"}))
    commits = {
        OLD: checkpoints["v1"],
        NEW: checkpoints["v2"],
        ODD_NAMES: write_odd_names(checkpoints["v2"], tmp_path_factory.mktemp("odd")),
        ADAPTER: adapter,
    }
    hub = SimpleNamespace(main=OLD, refusal=None, cache=tmp_path_factory.mktemp("cache"))
    with serving_hub(commits, iter(lambda: hub.main, None), lambda: hub.refusal) as url:
        hub.environment = {"HF_ENDPOINT": url, "HF_HUB_CACHE": str(hub.cache)}
        yield hub


@pytest.fixture(scope="module")
def started(module_fleet, hub):
    return module_fleet.start(environment=hub.environment)


@pytest.fixture
def on_v1(started, hub):
    """The cache has the old commit, and the hub has moved on."""
    hub.main, hub.refusal = OLD, None
    started.gateway.call(FROM_DISK, from_disk(MODEL, "v1"))
    hub.main = NEW
    return started


def test_an_update_keeps_its_commit_after_the_branch_has_moved(on_v1, checkpoints):
    assert on_v1.gateway.status()["weight_revision"] == OLD
    on_v1.gateway.call("/sleep", level=2)
    on_v1.gateway.call("/wake_up")
    assert_serves(on_v1, "v1", checkpoints)


@pytest.mark.slow
@pytest.mark.parametrize("route", [FROM_DISK, ROLL_OUT])
@pytest.mark.parametrize("refusal", [401, 429, 503, HANG_UP])
def test_a_failing_hub_fails_the_update_of_a_cached_id(on_v1, hub, checkpoints, route, refusal):
    label = f"{route} {refusal}"
    hub.refusal = refusal
    refused = on_v1.gateway.post(route, from_disk(MODEL, label))
    cause = "the hub can't be asked" if refusal == HANG_UP else f"the hub answered {refusal}"
    assert refused.status_code == 400 and cause in refused.text
    assert_serves(on_v1, "v1", checkpoints)

    hub.refusal = None
    on_v1.gateway.call(route, from_disk(MODEL, label))
    assert_serves(on_v1, label, {label: checkpoints["v2"]})


def test_a_cached_commit_and_a_rollback_need_no_hub(on_v1, hub, checkpoints):
    on_v1.gateway.call(ROLL_OUT, from_disk(MODEL, "v2"))
    hub.refusal = 503
    on_v1.gateway.call(ROLL_OUT, from_disk(MODEL, "pinned") | {"revision": OLD})
    assert_serves(on_v1, "pinned", {"pinned": checkpoints["v1"]})
    on_v1.gateway.call("/roll_back_weights")
    assert_serves(on_v1, "v2", checkpoints)


@pytest.mark.slow
def test_a_worker_starts_from_the_cache_and_offline_updates_from_it(on_v1, hub, fleet, checkpoints):
    hub.refusal = 503
    online = fleet.add_worker(MODEL, environment=hub.environment)
    fleet.add_worker(MODEL, environment=hub.environment | {"HF_HUB_OFFLINE": "1"})
    fleet.add_gateway()
    fleet.wait_ready(2)
    online.popen.terminate()
    fleet.wait_ready(1)
    assert online.popen.wait(30) == 0
    fleet.gateway.call(FROM_DISK, from_disk(MODEL, "v1"))
    assert_serves(fleet, "v1", checkpoints)


def test_the_index_says_which_shards_to_fetch(on_v1, hub, checkpoints):
    hub.main = ODD_NAMES
    on_v1.gateway.call(FROM_DISK, from_disk(MODEL, "odd"))
    assert_serves(on_v1, "odd", {"odd": checkpoints["v2"]})
    assert not list(hub.cache.rglob("consolidated.safetensors"))


def test_an_adapter_on_the_hub_is_called_one(on_v1, hub):
    hub.main = ADAPTER
    refused = on_v1.gateway.post(ROLL_OUT, from_disk(MODEL, "adapter"))
    assert refused.status_code == 400 and "adapter for 'org/b'" in refused.text
