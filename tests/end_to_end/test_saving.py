"""Weights on disk and their labels: saving the live ones, and a boot folder that is saved over."""

import os
import shutil

import pytest
import torch

from loadtest.harness.checkpoints import write_checkpoint
from loadtest.harness.waiting import wait_for
from tests.gateway.cli.serving import tidegate
from tests.support.calls import stream
from tests.support.logprobs import assert_computes_as, model_of, tensors_of
from tidegate import TrainerClient

TORCH = {"engine": "torch", "device": "cpu"}


@pytest.mark.slow
def test_saved_weights_are_found_by_restarts_and_rollbacks(fleet, tmp_path, checkpoints):
    fleet.start(**TORCH)
    gateway = fleet.gateway
    trained = model_of(checkpoints["v1"])
    with torch.no_grad():
        trained.lm_head.weight += 1e-4 * torch.randn_like(trained.lm_head.weight)  # float32's bits
    with TrainerClient(gateway.url) as client:
        client.push(trained, "step-1")

    saved = tmp_path / "runs" / "step-1"
    done = tidegate("save", os.path.relpath(saved), "--url", gateway.url)
    assert done.stdout.endswith(f"saved step-1 to {saved}\n"), done.stderr
    loaded = type(trained).from_pretrained(saved).state_dict()
    for name, tensor in trained.state_dict().items():
        assert torch.equal(loaded[name], tensor), name
    assert gateway.status()["weight_sources"] == [str(saved)]
    assert fleet.ready_key()
    again = gateway.http.post("/save_weights", json={"path": str(saved)})
    assert again.status_code == 400 and "is not empty" in again.text
    assert tensors_of(saved)

    fleet.workers[0].kill()
    fleet.add_worker(**TORCH)
    wait_for(lambda: fleet.workers[1].events("caught up"), seconds=120)
    wait_for(lambda: len(gateway.status()["workers"]) == 1)
    fleet.wait_ready(1)
    assert_computes_as(fleet, trained, "step-1")

    same = gateway.call("/roll_out_weights", {"model_path": str(saved), "weight_version": "step-1"})
    assert not same["changed"]
    gateway.call("/roll_out_weights", {"model_path": str(checkpoints["v2"])})
    gateway.call("/roll_back_weights")
    assert_computes_as(fleet, trained, "step-1")


def test_a_saved_folder_that_has_gone_costs_nothing_if_the_source_remains(
    fleet, tmp_path, checkpoints
):
    fleet.start(**TORCH)
    gateway = fleet.gateway
    gateway.call(
        "/roll_out_weights", {"model_path": str(checkpoints["v1"]), "weight_version": "v1"}
    )
    for name in ("first", "second"):
        gateway.call("/save_weights", {"path": str(tmp_path / name)})
        shutil.rmtree(tmp_path / name)
    gateway.call("/sleep", level=2)
    gateway.call("/wake_up")
    assert_computes_as(fleet, checkpoints["v1"], "v1")


def test_a_save_that_cannot_be_made_names_the_cause(fleet, tmp_path):
    root = tmp_path / "root"
    root.mkdir()
    (root / "file").touch()
    fleet.model = shutil.copytree(fleet.model, tmp_path / "boot")
    fleet.start(weights_root=root, **TORCH)

    def refusal(path):
        response = fleet.gateway.http.post("/save_weights", json={"path": path})
        assert response.status_code == 400
        return response.json()["error"]["message"]

    assert "outside --weights-root" in refusal("../elsewhere")
    assert "Not a directory" in refusal("file/folder")
    write_checkpoint(fleet.model, rope_theta=5.0)
    assert "rope_theta" in refusal("folder")
    assert not list((root / "folder").iterdir())
    assert fleet.gateway.status()["weight_sources"] == ["(boot weights)"]


def test_the_simulated_engine_has_nothing_to_save(fleet, tmp_path):
    fleet.start()
    response = fleet.gateway.http.post("/save_weights", json={"path": str(tmp_path / "saved")})
    assert response.status_code == 400 and "simulated engine" in response.text


def test_other_boot_weights_get_a_generation_and_a_span_of_their_own(fleet, tmp_path, checkpoints):
    fleet.model = shutil.copytree(checkpoints["v1"], tmp_path / "boot")
    fleet.start(**TORCH)
    with stream(fleet.gateway, logprobs=0) as call:
        call.read_tokens(3)
        fleet.workers[0].kill()
        shutil.copy(checkpoints["v2"] / "model.safetensors", fleet.model)
        restarted = fleet.add_worker(**TORCH)
        wait_for(lambda: restarted.events("listening"), seconds=120)
        wait_for(lambda: restarted.stats()["generated_tokens"] > 3)
        fleet.gateway.call("/abort_requests")
        before, after = call.finish().terminal()["weight_versions"]

    weights = fleet.intent()["weights"]
    assert weights["generation"] > 0
    assert (before["version"], after["version"]) == ("default", weights["version"])
    assert after["version"].startswith("boot-")
    assert not restarted.events("caught up")  # it need not read the same files twice
    (entry,) = fleet.gateway.http.get("/weight_history").json()["updates"]
    assert entry["weight_version"] == after["version"]

    logprobs = [each["logprob"] for c in call.choices() for each in c["logprobs"]["content"]]
    tokens = [5, 6, 7, *call.tokens()[: after["start"] + 1]]
    with torch.no_grad():
        logits = model_of(checkpoints["v2"])(torch.tensor([tokens[:-1]])).logits[0, -1]
    expected = float(logits.log_softmax(-1)[tokens[-1]])
    assert logprobs[after["start"]] == pytest.approx(expected, abs=1e-4)
