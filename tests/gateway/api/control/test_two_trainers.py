"""Trainers whose calls carry no update's id commit one whole model, or none."""

import pytest
from safetensors.torch import load_file, save_file


@pytest.fixture(scope="module")
def halves(checkpoints, tmp_path_factory):
    """The folders of each model's two halves, by its label."""
    folders = {}
    for label, checkpoint in checkpoints.items():
        tensors = list(load_file(checkpoint / "model.safetensors").items())
        folders[label] = [tmp_path_factory.mktemp("half") for _ in range(2)]
        for index, folder in enumerate(folders[label]):
            save_file(dict(tensors[index::2]), folder / "model.safetensors")
    return folders


def send(gateway, folder, **fields):
    return gateway.post("/update_weights", {"update_info": {"path": str(folder)}, **fields})


def finish(gateway, version, **fields):
    return gateway.post("/finish_weight_update", {"weight_version": version, **fields})


def test_two_trainers_halves_are_never_committed(gateway, halves):
    before = gateway.status()["weight_version"]
    gateway.post("/start_weight_update", headers={"X-Tidegate-Client": "trainer A"})
    gateway.call("/start_weight_update")
    assert send(gateway, halves["v1"][0]).is_success
    refused = send(gateway, halves["v2"][1])
    assert (refused.status_code, refused.json()["error"]["code"]) == (409, "update_id_required")
    assert "trainer A" in refused.text
    assert finish(gateway, "mix").status_code == 400

    # B starts over, and A's next part finds that update open.
    gateway.call("/start_weight_update")
    assert send(gateway, halves["v2"][0]).is_success
    assert send(gateway, halves["v1"][1]).status_code == 409
    assert gateway.status()["weight_version"] == before


def test_a_trainer_with_ids_is_not_disturbed_by_one_without(gateway, halves):
    gateway.call("/start_weight_update")
    own = {"update_id": gateway.call("/start_weight_update")["update_id"]}
    assert send(gateway, halves["v2"][0], **own).is_success
    assert send(gateway, halves["v1"][1]).status_code == 409
    assert finish(gateway, "other", partial=True).status_code == 409
    assert send(gateway, halves["v2"][1], **own).is_success
    assert finish(gateway, "own", **own).is_success


def test_a_restarted_trainer_sends_one_whole_part_or_cancels_first(gateway, checkpoints, halves):
    gateway.call("/start_weight_update")
    gateway.call("/start_weight_update")
    for _ in range(2):  # as after a lost reply
        assert send(gateway, checkpoints["v1"]).is_success
    assert finish(gateway, "whole").is_success

    gateway.call("/cancel_weight_update")
    gateway.call("/start_weight_update")
    assert all(send(gateway, half).is_success for half in halves["v2"])
    assert finish(gateway, "in halves").is_success
