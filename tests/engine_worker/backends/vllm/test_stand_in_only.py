"""What only the stand-in can show: vLLM's own transfer calls, other architectures, a hang."""

import json

import pytest
from safetensors.numpy import load_file

from engine_worker.checkpoints.config import FINAL_NORM
from loadtest.harness.checkpoints import edited_checkpoint, write_checkpoint
from loadtest.harness.fleet import Fleet
from loadtest.harness.waiting import hold, wait_for
from tests.engine_worker.backends.vllm.servers import STAND_IN, Vllm
from tests.support.calls import complete, stream

EXPERT = "model.layers.0.mlp.experts.0.up_proj.weight"
GROUP = {
    "master_address": "127.0.0.1",
    "master_port": 1,
    "rank_offset": 1,
    "world_size": 7,
    "packed": True,
}


def write_experts(folder, seed, **config):
    dense = write_checkpoint(folder / "dense", seed=seed)
    model = edited_checkpoint(
        dense, folder / "experts", lambda t: t.update({EXPERT: t[FINAL_NORM] * 2})
    )
    config = json.loads((model / "config.json").read_text()) | {"num_experts": 4} | config
    config |= {"model_type": "qwen3_moe", "architectures": ["Qwen3MoeForCausalLM"]}
    (model / "config.json").write_text(json.dumps(config))
    return model


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    folder = tmp_path_factory.mktemp("transfers")
    fleet = Fleet(folder, write_experts(folder, 0), lease=2)
    fleet.servers = [
        Vllm(fleet.model, folder / "vllm.log", [*STAND_IN, f"--ranks={n}"]) for n in (2, 4)
    ]
    try:
        for server in fleet.servers:
            fleet.add_worker(
                engine="vllm", upstream=server.url, spool_dir=folder / "spool", step_timeout=3
            )
        fleet.add_gateway()
        yield fleet
        assert all("Traceback" not in server.output() for server in fleet.gateways + fleet.workers)
    finally:
        fleet.close()
        for server in fleet.servers:
            server.close()
        print(fleet.logs())


@pytest.fixture
def fleet(running):
    running.wait_ready(2)
    return running


def part(fleet, names=slice(None), **fields):
    tensors = dict(list(load_file(fleet.model / "model.safetensors").items())[names])
    shapes = [tensor.shape for tensor in tensors.values()]
    info = {"names": list(tensors), "dtype_names": ["float32"] * len(shapes), "shapes": shapes}
    return {"update_info": info | {"packed": True, **fields}}


def begin(fleet):
    fleet.gateway.call("/init_weight_transfer_engine", {"init_info": GROUP})
    fleet.gateway.call("/pause", mode="keep")
    fleet.gateway.call("/start_weight_update")


def tokens(fleet):
    return complete(fleet.gateway)["token_ids"]


def test_each_vllm_gets_its_own_ranks(fleet):
    assert fleet.gateway.get("/get_world_size").json() == {"world_size": 6}
    refused = fleet.gateway.post(
        "/init_weight_transfer_engine", {"init_info": GROUP | {"world_size": 3}}
    )
    assert refused.status_code == 400 and "6 ranks" in refused.text
    fleet.gateway.call("/init_weight_transfer_engine", {"init_info": GROUP})
    infos = [server.http.get("/transfers").json()[-1][1]["init_info"] for server in fleet.servers]
    assert [info.pop("rank_offset") for info in infos] in ([1, 3], [5, 1])
    assert all(info | {"rank_offset": 1} == GROUP for info in infos)


def test_a_transfer_needs_a_pause(fleet):
    before = tokens(fleet)
    fleet.gateway.call("/init_weight_transfer_engine", {"init_info": GROUP})
    fleet.gateway.call("/start_weight_update")
    refused = fleet.gateway.post("/update_weights", part(fleet, seed=1))
    assert refused.status_code == 409 and "/pause" in refused.text
    fleet.gateway.call("/cancel_weight_update")
    assert fleet.ready_key() and tokens(fleet) == before


def test_after_a_failed_transfer_the_weights_that_files_hold_are_loaded_again(fleet):
    before = tokens(fleet)
    begin(fleet)
    fleet.gateway.call("/update_weights", part(fleet, slice(3), seed=1))
    fleet.gateway.call("/cancel_weight_update")
    fleet.gateway.call("/resume")
    fleet.wait_ready(2)
    assert tokens(fleet) == before


@pytest.mark.parametrize("failure", ["incomplete", "refused", "cancelled"])
@pytest.mark.slow
def test_after_a_failed_transfer_only_a_complete_one_restores_readiness(fleet, failure):
    begin(fleet)
    fleet.gateway.call("/update_weights", part(fleet, seed=2))
    fleet.gateway.call("/finish_weight_update", {"weight_version": "in no file"})
    fleet.gateway.call("/resume")

    call = stream(fleet.gateway, max_tokens=200).read_tokens(2)
    old = fleet.gateway.get("/weight_info").json()["weight_version"]
    begin(fleet)
    fleet.gateway.call("/update_weights", part(fleet, slice(3), seed=1))
    if failure == "incomplete":
        response = fleet.gateway.post("/finish_weight_update", {"partial": True})
        assert (
            response.status_code == 400 and "missing" in response.text and "stale" in response.text
        )
    elif failure == "refused":
        assert fleet.gateway.post("/update_weights", part(fleet, slice(3, None))).status_code == 400
    else:
        fleet.gateway.call("/cancel_weight_update")
    fleet.gateway.call("/resume")
    hold(lambda: fleet.gateway.reason() == "stale_weights" and not fleet.ready_key(), 0.3)
    assert all(server.is_paused() for server in fleet.servers)

    begin(fleet)
    parts = [part(fleet, names, seed=len(failure)) for names in (slice(5), slice(5, None))]
    for each in parts:
        fleet.gateway.call("/update_weights", each)
    fleet.gateway.call("/finish_weight_update", {"weight_version": failure})
    fleet.gateway.call("/resume")
    assert fleet.ready_key()
    for server in fleet.servers:
        *_, start, one, two, finish = server.http.get("/transfers").json()
        assert (start[0], finish[0]) == ("/start_weight_update", "/finish_weight_update")
        assert [one, two] == [
            ["/update_weights", json.loads(json.dumps(each)), True] for each in parts
        ]
    first, second = call.finish().terminal()["weight_versions"]
    assert (first["version"], second["version"]) == (old, failure)
    again = complete(fleet.gateway, [5, 6, 7, *call.tokens()[: first["end"]]])
    assert again["token_ids"] == call.tokens()[first["end"] :][:8]


def test_an_unknown_architecture_is_checked_against_its_boot_checkpoint(fleet, tmp_path):
    def update(folder):
        return fleet.gateway.post("/update_weights_from_disk", {"model_path": str(folder)})

    before = tokens(fleet)
    assert "has num_experts 8" in update(write_experts(tmp_path / "a", 1, num_experts=8)).text
    good = write_experts(tmp_path / "b", 1, transformers_version="9")
    assert EXPERT in update(edited_checkpoint(good, tmp_path / "c", lambda t: t.pop(EXPERT))).text
    assert tokens(fleet) == before
    assert update(good).status_code == 200 and tokens(fleet) != before


@pytest.mark.slow
def test_a_hung_vllm_fails_liveness_and_its_requests_move(fleet):
    call = stream(fleet.gateway, max_tokens=200).read_tokens(2)
    worker = fleet.busy_worker()
    with fleet.servers[fleet.workers.index(worker)].hung():
        wait_for(lambda: worker.get("/live").status_code == 503)
        assert len(call.finish().tokens()) == 200
    wait_for(lambda: worker.get("/ready").is_success)


@pytest.mark.slow
def test_our_own_broadcast_goes_through_the_spool(fleet):
    from safetensors.torch import load_file

    from tidegate import TrainerClient

    with TrainerClient(fleet.gateway.url) as trainer:
        trainer.update_from_disk(str(fleet.model))
        boot, tensors = tokens(fleet), load_file(fleet.model / "model.safetensors")
        trainer.push({EXPERT: tensors[EXPERT] + 1}, partial=True)
        assert tokens(fleet) != boot
        trainer.push({EXPERT: tensors[EXPERT]}, partial=True)
        assert tokens(fleet) == boot
