"""vLLM's and prime-rl's transfers reach the torch engine whole, or not at all.

gloo stands in for NCCL, and a shared file for a GPU's memory.
"""

import base64
import os
import pickle

import pytest
import torch

from loadtest.harness.processes import ROOT
from loadtest.harness.waiting import wait_for
from tests.support import files_as_gpu
from tests.support.calls import GENERATE, generate
from tests.support.packing import listing, pack_cut
from tests.support.settings import FOR_TRAINERS
from tests.support.vllm_trainer import IpcTrainer, PrimeRlTrainer, VllmTrainer
from tests.support.weights import NORM, assert_holds, new_weights, with_nan, write_odd_checkpoint
from tidegate.transfer.group import as_bytes
from tidegate.transfer.memory import SharedMemory

BUFFER = 20_007
ADDRESS = {"master_address": "127.0.0.1", "master_port": 1, "rank_offset": 1, "world_size": 3}
BROADCASTER = {"host": "127.0.0.1", "port": 1, "rank_offset": 0, "inference_world_size": 2}

pytestmark = pytest.mark.usefixtures("resumed_afterwards")


@pytest.fixture(scope="module")
def started(module_fleet):
    module_fleet.model = write_odd_checkpoint(module_fleet.folder / "model")
    module_fleet.add_gateway(packed_layout="0.35")
    module_fleet.add_gateway(packed_layout="0.28")
    paths = [*files_as_gpu.__path__, str(ROOT)]
    environment = {"PYTHONPATH": os.pathsep.join(paths)}
    module_fleet.add_gateway(environment=environment)
    return module_fleet.start(workers=2, gateways=0, environment=environment, **FOR_TRAINERS)


@pytest.fixture
def ipc_gateway(started):
    return started.gateways[2]


def refusal(reply, status=400):
    assert reply.status_code == status, reply.text
    return reply.json()["error"]["message"]


@pytest.mark.parametrize("layout", ["apart", "vllm-0.28", "vllm-0.35"])
def test_each_layout_arrives_exactly_and_an_empty_list_repeats_the_last(started, layout):
    trainer = VllmTrainer(started.gateways[layout == "vllm-0.28"], layout, BUFFER)
    trainer.push(new_weights(started, 1), "first")
    assert_holds(started, new_weights(started, 1), "first")
    trainer.push(new_weights(started, 2), "second", info=listing({}))
    assert_holds(started, new_weights(started, 2), "second")


def test_a_gateway_that_was_told_no_layout_does_not_guess(started):
    gateway = started.gateways[2]
    trainer = VllmTrainer(gateway, "vllm-0.28", BUFFER)
    gateway.call("/start_weight_update")
    reply = gateway.post("/update_weights", {"update_info": listing(new_weights(started, 10))})
    assert "--packed-layout" in refusal(reply)
    assert "--packed-layout" in gateway.status()["last_update"]["message"]
    del trainer  # until here, it kept the group whole


def test_trainers_are_told_to_merge_their_adapters(started):
    info = started.gateway.get("/server_info").json()
    assert info["vllm_config"]["lora_config"] is None
    assert info["enable_lora"] is False


def test_a_refused_transfer_is_received_to_its_end_so_the_group_carries_the_next(started):
    trainer = VllmTrainer(started.gateway, "vllm-0.35", BUFFER)
    weights = new_weights(started, 3)
    trainer.push(weights, "good")
    other = new_weights(started, 4)
    for spoiled, words in [
        ({NORM: other[NORM]} | with_nan(other), f"{NORM} holds NaN"),
        ({"model.extra": torch.ones(3)} | other, "no tensor model.extra"),
        (other | {NORM: torch.ones(64)}, "has shape [64]"),
        ({NORM: torch.full([65], -1, dtype=torch.int16).view(torch.bfloat16)}, "holds NaN"),
    ]:
        started.gateway.call("/start_weight_update")
        assert words in refusal(trainer.send(spoiled))
        assert started.ready_key()
        assert_holds(started, weights, "good")
    started.gateway.call("/start_weight_update")
    trainer.send({NORM: other[NORM]}).raise_for_status()
    assert "tensors are missing" in refusal(started.gateway.post("/finish_weight_update"))
    trainer.push(other, "next")
    assert_holds(started, other, "next")


def test_a_part_that_is_refused_unread_breaks_the_group_and_leaves_the_fleet_ready(started):
    trainer = VllmTrainer(started.gateway, "vllm-0.35", BUFFER)
    part = {"update_info": listing(new_weights(started, 3))}
    assert "no update is open" in refusal(started.gateway.post("/update_weights", part), 409)
    for _ in range(2):
        started.gateway.call("/start_weight_update")
        assert "refused unread" in refusal(started.gateway.post("/update_weights", part), 409)
        wait_for(started.ready_key)
    del trainer


def test_a_trainer_that_starts_over_takes_the_place_of_its_half_sent_update(started):
    trainer = VllmTrainer(started.gateway, "vllm-0.35", BUFFER)
    started.gateway.call("/start_weight_update")
    trainer.send(new_weights(started, 3)).raise_for_status()
    trainer = VllmTrainer(started.gateway, "vllm-0.35", BUFFER)
    trainer.push(new_weights(started, 4), "again")
    assert_holds(started, new_weights(started, 4), "again")


@pytest.mark.parametrize(("gateway", "sent"), [(0, "vllm-0.28"), (1, "vllm-0.35")])
def test_bytes_in_the_other_layout_are_refused(started, gateway, sent):
    before = started.intent()["weights"]
    trainer = VllmTrainer(started.gateways[gateway], sent, BUFFER)
    first_chunk = trainer.pack(new_weights(started, 5).values())[:1]
    trainer.pack = lambda tensors: first_chunk
    started.gateway.call("/start_weight_update")
    try:
        trainer.send(new_weights(started, 5))
    except RuntimeError:
        wait_for(started.ready_key)  # gloo tells the sender too that a receiver has gone
    outcome = started.gateway.status()["last_update"]
    assert outcome["result"] == "rejected"
    assert "fewer than the expected" in outcome["message"] or "too many" in outcome["message"]
    assert started.intent()["weights"] == before


def test_skyrls_sleep_takes_an_update_and_ends_without_a_resume(started):
    gateway = started.gateways[1]
    trainer = VllmTrainer(gateway, "vllm-0.28", BUFFER)
    gateway.call("/pause", mode="abort", clear_cache="false")
    gateway.call("/sleep", level=2, mode="keep")
    gateway.call("/wake_up", tags="weights")
    trainer.push(new_weights(started, 20), "after the sleep")
    assert gateway.call("/reset_prefix_cache", reset_running_requests="true")["success"] is True
    gateway.call("/wake_up", tags="kv_cache")
    assert gateway.get("/is_sleeping").json() == {"is_sleeping": False}
    assert_holds(started, new_weights(started, 20), "after the sleep")
    assert gateway.call(GENERATE, generate())["choices"][0]["token_ids"]


def test_prime_rls_broadcast_is_a_whole_update(started, tmp_path):
    trainer = PrimeRlTrainer(started.gateway, workers=2)

    def in_sections(weights):
        items = list(weights.items())
        return [dict(items[:4]), dict(items[4:])]

    weights = new_weights(started, 6)
    assert "holds NaN" in refusal(trainer.push(in_sections(with_nan(weights))))
    assert "tensors are missing" in refusal(trainer.push(in_sections(weights)[:1]))
    reply = trainer.push(in_sections(weights)).json()
    assert reply["status"] == "ok"
    assert_holds(started, weights, reply["weight_version"])

    del trainer
    wait_for(lambda: all(worker_has_left_group(started)))
    missing = started.gateway.post("/update_weights", {"weight_dir": str(tmp_path)})
    assert "the trainer has left the group" in refusal(missing)
    folder = {"weight_dir": str(started.model), "weight_version": "read"}
    assert started.gateway.call("/update_weights", folder)["weight_version"] == "read"


def worker_has_left_group(fleet):
    reports = fleet.redis.client.hvals("tidegate:default:reports")
    return [b"has left the group" in report for report in reports]


class FileShares:
    """Makes the handles that torch would make on a GPU."""

    def __init__(self):
        self._memories = {}  # by address

    def buffer(self, size):
        memory = SharedMemory(size, torch.device("cpu"))
        self._memories[memory.data.data_ptr()] = memory
        return memory.data

    def __call__(self, tensor, gpu="our-gpu"):
        offset = 0
        memory = self._memories.get(tensor.data_ptr())
        if not memory:
            offset = 2  # values
            data = self.buffer(tensor.nbytes + offset * tensor.itemsize)
            data[offset * tensor.itemsize :] = as_bytes(tensor)
            memory = self._memories[data.data_ptr()]
        described = (torch.Tensor, tensor.shape, tensor.stride(), offset)
        storage = (torch.storage.TypedStorage, tensor.dtype, 0)
        place = (memory.handle.path.encode(), len(memory.data), 0)
        arguments = (*described, *storage, *place, False, b"/counter", 0, b"\0" * 64, True)
        return {"another-gpu": (*arguments[:7], b"nowhere", *arguments[8:]), gpu: arguments}


def test_ipc_arrives_exactly_in_each_layout(started, ipc_gateway):
    shares = FileShares()
    trainer = IpcTrainer(ipc_gateway, shares, packed=False)
    started.gateway.call("/start_weight_update")
    elsewhere = trainer.send({NORM: torch.ones(65)}, [shares(torch.ones(65), gpu="a-third-gpu")])
    assert "shares no memory on this worker's GPU" in refusal(elsewhere)
    started.gateway.call("/start_weight_update")
    trainer.send_apart(new_weights(started, 7)).raise_for_status()
    started.gateway.call("/finish_weight_update", {"weight_version": "apart"})
    assert_holds(started, new_weights(started, 7), "apart")

    trainer = IpcTrainer(ipc_gateway, shares, packed=True)
    for seed, send, size in [(8, trainer.send_cut, 16_000), (9, trainer.send_whole, 2**17)]:
        started.gateway.call("/start_weight_update")
        send(new_weights(started, seed), shares.buffer(size))
        started.gateway.call("/finish_weight_update", {"weight_version": f"v{seed}"})
        assert_holds(started, new_weights(started, seed), f"v{seed}")


def test_ipc_chunks_that_do_not_fit_their_lists_are_refused(started, ipc_gateway):
    shares = FileShares()
    trainer = IpcTrainer(ipc_gateway, shares, packed=True)
    head = {"lm_head.weight": torch.ones(259, 65)}
    buffer = shares.buffer(1024)
    buffer[:] = pack_cut(head.values(), 1024)[0]
    for tensors, capacity, words in [
        (head, None, "must have a chunk_capacity"),
        (head, 2048, "beyond the end of the shared memory"),
        (head | {NORM: torch.ones(65)}, 1024, "not those that start in this chunk"),
    ]:
        started.gateway.call("/start_weight_update")
        assert words in refusal(trainer.send(tensors, shares(buffer), chunk_capacity=capacity))

    started.gateway.call("/start_weight_update")
    trainer.send(head, shares(buffer), chunk_capacity=1024, last=True).raise_for_status()
    unfinished = started.gateway.post("/finish_weight_update", {"partial": True})
    assert "only a part of tensor lm_head.weight" in refusal(unfinished)
    started.gateway.call("/start_weight_update")
    assert "must have a chunk_capacity" in refusal(trainer.send({}, {}))


def test_a_pickle_is_never_run(started, ipc_gateway, tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    trainer = IpcTrainer(ipc_gateway, FileShares(), packed=False)
    started.gateway.call("/start_weight_update")
    assert "ipc_handles_pickled" in refusal(trainer.send({NORM: torch.ones(65)}, [MakesFolder()]))
    cut = base64.b64encode(pickle.dumps([{"gpu": ()}])[:-3]).decode()
    info = listing({NORM: torch.ones(65)}) | {"ipc_handles_pickled": cut}
    assert "ipc_handles_pickled" in refusal(
        started.gateway.post("/update_weights", {"update_info": info})
    )
    started.gateway.call("/cancel_weight_update")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        ("/init_weight_transfer_engine", ADDRESS | {"packed": True}, "nccl needs workers on CUDA"),
        ("/init_weight_transfer_engine", {"packed": True}, "IPC, which needs workers on CUDA"),
        ("/init_weight_transfer_engine", {"packed": True, "world_size": 3}, "rank_offset"),
        ("/init_weight_transfer_engine", ADDRESS | {"nccl_unique_id_b64": "AAAA"}, "128"),
        (
            "/init_weight_transfer_engine",
            ADDRESS | {"nccl_unique_id_b64": base64.b64encode(bytes(128)).decode()},
            "give either",
        ),
        (
            "/init_weight_transfer_engine",
            ADDRESS | {"packed": True, "packed_buffer_size_bytes": 15},
            "packed_buffer_size_bytes",
        ),
        (
            "/init_broadcaster",
            BROADCASTER | {"quantize_in_weight_transfer": True},
            "quantize_in_weight_transfer",
        ),
        ("/init_broadcaster", BROADCASTER | {"session_id": "default"}, "session_id: NIXL"),
        ("/finish_weight_update", {"baseline": {}}, "baseline"),
        ("/start_weight_update", {"is_checkpoint_format": False}, "is_checkpoint_format"),
        ("/update_weights_from_disk", {"model_path": "a", "keep_pause": True}, "keep_pause"),
        ("/wake_up?tag=weights", {}, "tag"),
        ("/weight_checker", {}, "compare their weights"),
        ("/load_lora_adapter_from_tensors", {}, "with a folder"),
    ],
)
def test_what_cannot_be_honoured_is_named(started, path, body, words):
    body = {"init_info": body} if path == "/init_weight_transfer_engine" else body
    group = started.intent()["group"]
    assert words in refusal(started.gateway.post(path, body))
    assert started.ready_key()
    assert started.intent()["group"] == group


def test_a_worker_that_comes_after_the_group_gets_each_update_from_a_peer(started):
    trainer = VllmTrainer(started.gateway, "vllm-0.35", BUFFER)
    started.add_worker(**FOR_TRAINERS)
    started.wait_ready(3)
    trainer.push(new_weights(started, 10), "later")
    started.wait_ready(3)
    assert_holds(started, new_weights(started, 10), "later")
    started.gateway.call("/shutdown_weight_transfer_engine")
    assert started.intent()["group"] is None
