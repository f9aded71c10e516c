"""An update is one whole model from one trainer, read from files that stayed the same."""

import itertools
import json
import os
import shutil
from pathlib import Path

import pytest
from safetensors.numpy import load_file, save_file

from engine_worker.checkpoints.config import FINAL_NORM
from loadtest.harness.checkpoints import CHAT_TEMPLATE, write_checkpoint
from loadtest.harness.waiting import wait_for
from tests.engine_worker.updates.test_updates import FROM_DISK, assert_serves, from_disk, part
from tests.support.calls import Call

START = "/start_weight_update"
ADD = "/update_weights"
FINISH = "/finish_weight_update"
INDEX = "model.safetensors.index.json"
OTHER_TEMPLATE = "Be brief. " + CHAT_TEMPLATE


def halves_of(checkpoint):
    tensors = sorted(load_file(checkpoint / "model.safetensors").items())
    return dict(tensors[::2]), dict(tensors[1::2])


def write_halves(checkpoint, folder):
    """The bodies of two parts."""
    parts = []
    for number, half in enumerate(halves_of(checkpoint)):
        path = folder / str(number)
        path.mkdir(parents=True)
        save_file(half, path / "model.safetensors")
        parts.append(part(path))
    return parts


def write_shards(checkpoint, folder):
    folder.mkdir(exist_ok=True)
    weight_map = {}
    for number, half in enumerate(halves_of(checkpoint), 1):
        name = f"model-{number:05}-of-00002.safetensors"
        save_file(half, folder / name)
        weight_map |= dict.fromkeys(half, name)
    (folder / INDEX).write_text(json.dumps({"weight_map": weight_map}))
    return folder


def edit_json(path, **changes):
    before = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps(before | changes))


def chat_prompt(gateway):
    return gateway.call("/tokenize", {"messages": [{"role": "user", "content": "hi"}]})["tokens"]


@pytest.fixture(scope="module")
def started(module_fleet):
    return module_fleet.start()


@pytest.fixture
def shared(started, checkpoints):
    started.gateway.call("/cancel_weight_update")
    started.gateway.call(FROM_DISK, from_disk(checkpoints["v1"], "v1"))
    return started


# Two trainers


def test_second_start_shuts_the_first_trainer_out(shared, checkpoints, tmp_path):
    gateway = shared.gateway
    first = {"update_id": gateway.call(START)["update_id"]}
    second = {"update_id": gateway.call(START)["update_id"]}
    group = {"master_address": "127.0.0.1", "master_port": 1, "rank_offset": 1, "world_size": 2}
    for half in write_halves(checkpoints["v2"], tmp_path):
        assert gateway.post(ADD, first | part(checkpoints["v1"])).status_code == 409
        gateway.call(ADD, second | half)
    assert (
        gateway.post("/init_weight_transfer_engine", first | {"init_info": group}).status_code
        == 409
    )
    for path in (FINISH, "/cancel_weight_update"):
        assert gateway.post(path, first).status_code == 409
    gateway.call(FINISH, second | {"weight_version": "v2"})
    assert_serves(shared, "v2", checkpoints)


def test_a_tensor_that_comes_from_two_models_rolls_the_update_back(shared, checkpoints, tmp_path):
    gateway = shared.gateway
    ours = write_halves(checkpoints["v2"], tmp_path / "ours")
    theirs = write_halves(checkpoints["v1"], tmp_path / "theirs")
    gateway.call(START)
    gateway.call(ADD, ours[0])
    gateway.call(ADD, theirs[1])
    refused = gateway.post(ADD, ours[1])
    assert refused.status_code == 400 and "given twice" in refused.text
    assert gateway.post(FINISH).status_code == 409
    assert_serves(shared, "v1", checkpoints)


def test_part_may_be_retried_unless_its_tensors_have_changed(fleet, checkpoints, tmp_path):
    fleet.common["lease"] = 2
    gateway = fleet.start().gateway
    source = shutil.copytree(checkpoints["v1"], tmp_path / "source")
    gateway.call(START)
    gateway.call(ADD, part(source))
    shutil.copy(checkpoints["v2"] / "model.safetensors", source)
    assert "given twice" in gateway.post(ADD, part(source)).text

    gateway.call(START)
    gateway.call(ADD, part(source))
    gateway.call(ADD, part(source))
    gateway.call(FINISH, {"weight_version": "v2"})
    fleet.workers[0].kill()
    late = fleet.add_worker()
    wait_for(lambda: late.events("caught up"), describe=fleet.logs)


def test_broadcast_goes_only_through_its_senders_group(shared, checkpoints):
    from safetensors.torch import load_file as load_torch_file

    from tidegate import TrainerClient

    gateway = shared.gateway
    with TrainerClient(gateway.url) as trainer:
        trainer.push(load_torch_file(checkpoints["v2"] / "model.safetensors"), "v2")
        group_id = gateway.call(START)["group_id"]
        info = {"names": [FINAL_NORM], "dtype_names": ["float32"], "shapes": [[64]]}
        refused = gateway.post(ADD, {"update_info": info, "group_id": group_id - 1})
        assert refused.json()["error"]["code"] == "group_changed"

        gateway.call(ADD, part(checkpoints["v1"]))
        refused = gateway.post(ADD, {"update_info": info, "group_id": group_id})
        assert refused.status_code == 400 and "given twice" in refused.text
    assert_serves(shared, "v2", checkpoints)


# Files that change


def test_folder_saved_over_during_an_update_or_a_catch_up_is_refused(
    fleet, gates, checkpoints, tmp_path
):
    fleet.common["lease"] = 2
    gateway = fleet.start(**gates.settings).gateway
    source = write_shards(checkpoints["v1"], tmp_path / "source")
    arrivals = gates.arrivals("lend")
    gates.shut("lend")
    update = Call(gateway, FROM_DISK, from_disk(source, "mixed"))
    wait_for(lambda: gates.arrivals("lend") > arrivals)
    write_shards(checkpoints["v2"], source)
    gates.open("lend")
    assert update.response.status == 400
    assert "changed while" in update.json()["error"]["message"]
    assert_serves(fleet, "default", checkpoints)

    gateway.call(FROM_DISK, from_disk(source, "v2"))
    fleet.workers[0].kill()
    gates.allow("lend", 1)  # for the boot weights
    late = fleet.add_worker(**gates.settings)
    wait_for(lambda: gates.arrivals("lend") == 2)
    write_shards(checkpoints["v1"], source)
    gates.open("lend")
    assert "changed while" in wait_for(lambda: late.events("stale"))[0]["reason"]


def test_folder_saved_over_during_a_boot_is_refused(fleet, gates, checkpoints, tmp_path):
    source = shutil.copytree(checkpoints["v1"], tmp_path / "source")
    tensors = source / "model.safetensors"
    before = tensors.stat()
    gates.shut("lend")
    worker = fleet.add_worker(source, **gates.settings)
    wait_for(lambda: gates.arrivals("lend"))
    tensors.write_bytes((checkpoints["v2"] / "model.safetensors").read_bytes())
    os.utime(tensors, ns=(before.st_atime_ns, before.st_mtime_ns))
    gates.open("lend")
    assert worker.popen.wait(30) == 2 and "changed while" in worker.output()


def test_new_shards_beside_an_old_single_file_are_refused(shared, checkpoints, tmp_path):
    source = shutil.copytree(checkpoints["v1"], tmp_path / "source")
    write_shards(checkpoints["v2"], source)
    refused = shared.gateway.post(FROM_DISK, from_disk(source, "v2"))
    assert refused.status_code == 400
    assert "model.safetensors," in refused.text and INDEX in refused.text
    (source / INDEX).unlink()
    assert shared.gateway.post(FROM_DISK, from_disk(source, "v2")).status_code == 400
    assert_serves(shared, "v1", checkpoints)


def test_new_single_file_beside_an_old_index_is_loaded(shared, checkpoints, tmp_path):
    source = write_shards(checkpoints["v1"], tmp_path / "source")
    for shard in source.glob("*.safetensors"):
        shard.unlink()
    shutil.copy(checkpoints["v2"] / "model.safetensors", source)
    shared.gateway.call(FROM_DISK, from_disk(source, "v2"))
    assert_serves(shared, "v2", checkpoints)


# Traits

OTHER_TRAITS = {
    "chat template": ("tokenizer_config.json", {"chat_template": OTHER_TEMPLATE}),
    "end tokens": ("generation_config.json", {"eos_token_id": [0, 2]}),
    "sampling defaults": ("generation_config.json", {"top_k": 3}),
}
OTHER_IDS = {"tokenizer.json": ("tokenizer.json", {"normalizer": {"type": "Lowercase"}})}


def with_change(folder, change):
    name, entries = change
    edit_json(write_checkpoint(folder, seed=2) / name, **entries)
    return folder


@pytest.mark.parametrize("trait", OTHER_TRAITS | OTHER_IDS)
def test_update_with_another_trait_is_refused_by_name(shared, checkpoints, tmp_path, trait):
    source = with_change(tmp_path / "source", (OTHER_TRAITS | OTHER_IDS)[trait])
    refused = shared.gateway.post(FROM_DISK, from_disk(source, "v2"))
    assert refused.status_code == 400 and trait in refused.text
    assert_serves(shared, "v1", checkpoints)


def test_base_model_keeps_the_fleets_template_and_end_tokens(shared, checkpoints, tmp_path):
    before = chat_prompt(shared.gateway)
    base = write_checkpoint(tmp_path / "base", seed=2, chat_template=None, eos_token_id=0)
    edit_json(base / "generation_config.json", temperature=0.3)
    reply = shared.gateway.call(FROM_DISK, from_disk(base, "v2"))
    assert {"chat_template", "end_tokens"} <= set(reply["kept"])
    assert chat_prompt(shared.gateway) == before
    assert_serves(shared, "v2", checkpoints)


def test_a_default_that_changes_nothing_is_no_difference(shared, checkpoints, tmp_path):
    source = with_change(tmp_path / "source", ("generation_config.json", {"temperature": 1.0}))
    shared.gateway.call(FROM_DISK, from_disk(source, "v2"))
    assert_serves(shared, "v2", checkpoints)


def test_tokenizer_may_link_out_of_the_weights_root(fleet, checkpoints, tmp_path):
    source = shutil.copytree(checkpoints["v2"], tmp_path / "root" / "source")
    (source / "tokenizer.json").unlink()
    (source / "tokenizer.json").symlink_to(checkpoints["v2"] / "tokenizer.json")
    fleet.start(weights_root=tmp_path / "root").gateway.call(FROM_DISK, from_disk(source, "v2"))
    assert_serves(fleet, "v2", checkpoints)


def test_tokenizer_saved_again_by_a_trainer_is_the_same(shared, checkpoints, tmp_path):
    from transformers import AutoTokenizer

    source = shutil.copytree(checkpoints["v2"], tmp_path / "source")
    tokenizer = AutoTokenizer.from_pretrained(source)
    tokenizer.pad_token = tokenizer.eos_token
    tokenizer(["a", "bc"], padding=True, truncation=True, max_length=4)
    tokenizer.save_pretrained(source)
    shared.gateway.call(FROM_DISK, from_disk(source, "v2"))
    assert_serves(shared, "v2", checkpoints)


@pytest.mark.parametrize("trait", [*OTHER_TRAITS, "--logprobs-mode"])
def test_worker_with_another_trait_is_turned_away_by_name(shared, tmp_path, trait):
    if trait in OTHER_TRAITS:
        stranger = shared.add_worker(with_change(tmp_path / "model", OTHER_TRAITS[trait]))
    else:
        stranger = shared.add_worker(logprobs_mode="processed_logprobs")
    try:
        assert stranger.popen.wait(30) == 2 and trait in stranger.output()
    finally:
        stranger.kill()
    assert len(shared.gateway.status()["workers"]) == 1


def test_gateways_agree_on_the_template_after_every_worker_is_replaced(
    fleet, checkpoints, tmp_path
):
    fleet.common["lease"] = 2
    earlier = fleet.start().gateway
    earlier.call(FROM_DISK, from_disk(checkpoints["v2"], "v2"))  # the new worker must catch up
    before = chat_prompt(earlier)
    fleet.workers[0].kill()
    wait_for(lambda: not earlier.status()["workers"])
    fleet.add_worker(write_checkpoint(tmp_path / "model", chat_template=OTHER_TEMPLATE))
    later = fleet.add_gateway()
    fleet.wait_ready(1)
    assert chat_prompt(earlier) == chat_prompt(later) != before


# Memory


@pytest.mark.alone
def test_workers_memory_stays_flat_over_many_updates(fleet, checkpoints):
    fleet.start()
    status = Path(f"/proc/{fleet.workers[0].pid}/status")

    def kilobytes_after(updates):
        """The least of the last few readings, since one may catch a job that is still ending."""
        readings = []
        for _ in range(updates):
            fleet.gateway.call(FROM_DISK, from_disk(checkpoints["v1"]))
            readings.append(int(status.read_text().partition("RssAnon:")[2].split()[0]))
        return min(readings[-20:])

    sizes = [kilobytes_after(100) for _ in range(6)]
    growth = sorted(after - before for before, after in itertools.pairwise(sizes))
    # pathlib interns each name, so Python's table of such strings doubles once, by about 1 MB.
    # A leak shows in the other 400 updates too.
    assert sum(growth[:-1]) < 600
