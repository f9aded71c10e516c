"""Sends a checkpoint from GPU memory in another server's protocol.

Takes a gateway's URL, the protocol and the checkpoint. Over vLLM's NCCL, a NaN is sent first.
"""

import ctypes
import os
import pickle
import sys

import httpx
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch.multiprocessing.reductions import reduce_tensor

from engine_worker.updates.receiver import nccl
from tests.support.sglang_trainer import Stage
from tests.support.vllm_trainer import IpcTrainer, PrimeRlTrainer, VllmTrainer
from tests.support.weights import with_nan
from tidegate.transfer.group import as_bytes
from tidegate.transfer.memory import gpu_id

GPU = torch.device("cuda", 0)
BUFFER = 50_000


class Gateway:
    def __init__(self, url):
        self._http = httpx.Client(base_url=url, timeout=120, trust_env=False)
        self.get = self._http.get

    def post(self, path, body=None):
        return self._http.post(path, json=body)

    def call(self, path, body=None):
        return self.post(path, body).raise_for_status()


class ncclUniqueId(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_byte * 128),)


class NcclSender:
    backend = "nccl"

    def __init__(self, store, size):
        unique_id = ncclUniqueId()
        assert ctypes.CDLL("libnccl.so.2").ncclGetUniqueId(ctypes.byref(unique_id)) == 0
        store.set("broadcast_from/0/0", pickle.dumps(unique_id))
        self._communicator = nccl.Communicator(bytes(unique_id), 0, size, GPU)

    def send(self, data):
        self._communicator.receive(as_bytes(data), sender=0)


def by_vllms_nccl(gateway, layout, tensors):
    trainer = VllmTrainer(gateway, layout, BUFFER, NcclSender)
    gateway.call("/start_weight_update")
    refused = trainer.send(with_nan(tensors))
    assert refused.status_code == 400 and "holds NaN" in refused.text, refused.text
    trainer.push(tensors, layout)


def by_ipc(gateway, layout, tensors):
    def share(tensor):
        return {gpu_id(GPU): reduce_tensor(tensor)[1]}

    trainer = IpcTrainer(gateway, share, packed=layout != "apart")
    buffer = torch.empty(2**17, dtype=torch.uint8, device=GPU)
    gateway.call("/start_weight_update")
    if layout == "apart":
        trainer.send_apart(tensors).raise_for_status()
    else:
        send = trainer.send_cut if layout == "vllm-0.35" else trainer.send_whole
        send(tensors, buffer)
    gateway.call("/finish_weight_update")


def by_sglangs_group(gateway, tensors):
    os.environ["NCCL_CUMEM_ENABLE"] = "0"  # as its trainers do, and the workers for them
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    stage = Stage(gateway, "stage", backend="nccl")
    gateway.call("/pause_generation")
    stage.send(tensors).raise_for_status()
    gateway.call("/continue_generation")


def main(url, protocol, checkpoint):
    gateway = Gateway(url)
    tensors = load_file(f"{checkpoint}/model.safetensors", device="cuda")
    kind, _, layout = protocol.partition(" ")
    if kind == "nccl":
        by_vllms_nccl(gateway, layout, tensors)
    elif kind == "ipc":
        by_ipc(gateway, layout, tensors)
    elif kind == "sglang":
        by_sglangs_group(gateway, tensors)
    else:
        PrimeRlTrainer(gateway, 2, NcclSender).push([tensors], "cuda").raise_for_status()


if __name__ == "__main__":
    main(*sys.argv[1:])
    os._exit(0)
