"""The whole stack on CUDA: serving, hand-off, and weights from each source."""

import contextlib
import signal
import sys

import psutil
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from loadtest.harness.checkpoints import write_checkpoint
from loadtest.harness.fleet import Fleet
from loadtest.harness.processes import Process
from loadtest.harness.waiting import wait_for
from tests.support.calls import complete, stream
from tidegate import TrainerClient

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA"),
]

PUSH = """
import logging, sys
from safetensors.torch import load_file
from tidegate import TrainerClient
logging.basicConfig(level=logging.INFO)
url, backend, *folders = sys.argv[1:]
with TrainerClient(url, backend=backend or None) as fleet:
    for folder in folders:
        fleet.push(load_file(folder + "/model.safetensors", device="cuda"))
"""

# It stops itself once, with some buckets sent. It then outlives the minute for which torch's
# watchdog would wait before ending it, and uses an NCCL group of its own.
HALTING_PUSH = """
import os, signal, sys, time
import torch, torch.distributed as dist
from safetensors.torch import load_file
from tidegate import TrainerClient
url, folder = sys.argv[1:]
dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
attempts = 0
def tensors():
    global attempts
    attempts += 1
    for number, item in enumerate(load_file(folder + "/model.safetensors", device="cuda").items()):
        if (attempts, number) == (1, 12):
            os.kill(os.getpid(), signal.SIGSTOP)
        yield item
with TrainerClient(url, backend="nccl", bucket_size=20_000) as fleet:
    fleet.push(tensors)
assert attempts > 1 and "TORCH_NCCL_BLOCKING_WAIT" not in os.environ
time.sleep(75)
dist.all_reduce(torch.ones(1, device="cuda"))
dist.destroy_process_group()
"""


def own_host(name):
    """NCCL refuses two ranks on one GPU of one host, so each process claims a host of its own."""
    return {"NCCL_HOSTID": name, "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    return [write_checkpoint(tmp_path_factory.mktemp("model"), seed=seed) for seed in range(4)]


@pytest.fixture(scope="module")
def fleet(tmp_path_factory, checkpoints):
    with contextlib.closing(Fleet(tmp_path_factory.mktemp("fleet"), checkpoints[0])) as fleet:
        settings = {
            "engine": "torch",
            "device": "cuda",
            "dtype": "float32",
            "kv_cache_memory": "256MiB",
            "max_num_seqs": 8,
        }
        for role, staging in [("prefill", "host"), ("decode", "device")]:
            fleet.add_worker(role=role, staging=staging, environment=own_host(role), **settings)
        fleet.add_gateway(packed_layout="0.35")
        fleet.add_gateway(packed_layout="0.28")
        fleet.wait_ready(2)
        yield fleet
        print(fleet.logs())


def assert_computes_as(fleet, checkpoint):
    prompt, decode = list(range(10, 110)), fleet.workers[1]
    before = decode.stats()["prefilled_tokens"]
    choice = complete(fleet.gateway, prompt, logprobs=0)
    assert decode.stats()["prefilled_tokens"] - before == 4  # the rest was handed off
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)(
            torch.tensor([prompt + choice["token_ids"]])
        ).logits
    expected = logits[0, len(prompt) - 1 : -1].log_softmax(-1).max(-1).values.tolist()
    assert [entry["logprob"] for entry in choice["logprobs"]["content"]] == pytest.approx(
        expected, abs=2e-4
    )


def test_split_fleet_serves_and_frees_its_blocks(fleet, checkpoints):
    assert_computes_as(fleet, checkpoints[0])
    stream(fleet.gateway, [7] * 100, n=3, temperature=1).read_tokens(20).hang_up()
    fleet.wait_clean()


def test_each_worker_stages_where_it_was_told_to(fleet):
    assert [worker.events("staging")[0]["where"] for worker in fleet.workers] == ["host", "device"]
    assert "Staging in" not in fleet.logs()


def test_update_from_disk(fleet, checkpoints):
    fleet.gateway.call("/update_weights_from_disk", {"model_path": str(checkpoints[1])})
    assert_computes_as(fleet, checkpoints[1])


@pytest.mark.parametrize("level", [1, 2])
def test_sleep_gives_the_gpu_its_memory_back(fleet, checkpoints, level):
    fleet.gateway.call("/update_weights_from_disk", {"model_path": str(checkpoints[1])})
    free_before, _ = torch.cuda.mem_get_info()
    fleet.gateway.call("/sleep", level=level)
    free_asleep, _ = torch.cuda.mem_get_info()
    fleet.gateway.call("/wake_up")
    assert free_asleep - free_before > 0.95 * 2 * (256 << 20)
    assert_computes_as(fleet, checkpoints[1])
    assert "Decoding without CUDA graphs" not in fleet.logs()


def test_a_trainer_pushes_into_the_arenas_that_each_wake_makes(fleet, checkpoints):
    with TrainerClient(fleet.gateway.url) as trainer:
        for checkpoint in checkpoints[2:]:
            fleet.gateway.call("/sleep", level=2)
            fleet.gateway.call("/wake_up", tags="weights")
            trainer.push(load_file(checkpoint / "model.safetensors", device="cuda"))
            fleet.gateway.call("/wake_up", tags="kv_cache")
            assert_computes_as(fleet, checkpoint)


@pytest.mark.parametrize(
    ("backend", "last", "route"),
    [("gloo", 2, "2 get gloo"), ("nccl", 3, "2 get nccl"), ("", 1, "2 workers read")],
)
def test_push_from_gpu_memory(fleet, checkpoints, tmp_path, backend, last, route):
    command = [
        sys.executable,
        "-c",
        PUSH,
        fleet.gateway.url,
        backend,
        checkpoints[0],
        checkpoints[last],
    ]
    trainer = Process(command, tmp_path / "trainer.log", own_host("trainer"))
    try:
        assert trainer.popen.wait(90) == 0, trainer.output()
    finally:
        trainer.kill()
    assert route in trainer.output()
    assert_computes_as(fleet, checkpoints[last])


@pytest.mark.timeout(300)
def test_an_nccl_push_starts_over_when_a_receiver_is_killed(fleet, checkpoints, tmp_path):
    command = [sys.executable, "-c", HALTING_PUSH, fleet.gateway.url, checkpoints[0]]
    trainer = Process(command, tmp_path / "trainer.log", own_host("trainer"))
    try:
        process = psutil.Process(trainer.pid)
        wait_for(lambda: process.status() == psutil.STATUS_STOPPED, 90, trainer.output)
        (receiver,) = psutil.Process(fleet.workers[1].pid).children()
        receiver.kill()
        trainer.signal(signal.SIGCONT)
        assert trainer.popen.wait(180) == 0, trainer.output()
    finally:
        trainer.kill()
    assert_computes_as(fleet, checkpoints[0])


@pytest.mark.parametrize(
    ("protocol", "seed"),
    [
        ("nccl apart", 2),
        ("nccl vllm-0.28", 1),
        ("nccl vllm-0.35", 3),
        ("ipc apart", 1),
        ("ipc vllm-0.28", 2),
        ("ipc vllm-0.35", 3),
        ("sglang", 1),
        ("prime-rl", 2),
    ],
)
def test_other_servers_protocols(fleet, checkpoints, tmp_path, protocol, seed):
    program = [sys.executable, "-m", "tests.gpu.trainer_program"]
    gateway = fleet.gateways[1] if protocol == "nccl vllm-0.28" else fleet.gateway
    command = [*program, gateway.url, protocol, checkpoints[seed]]
    trainer = Process(command, tmp_path / "trainer.log", own_host("trainer"))
    try:
        assert trainer.popen.wait(150) == 0, trainer.output()
    finally:
        trainer.kill()
    assert_computes_as(fleet, checkpoints[seed])
