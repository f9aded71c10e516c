"""Someone else's trainer, which lists its tensors and broadcasts each, and goes wrong at the third.

Takes a gateway's URL, a checkpoint and the fault.
"""

import os
import signal
import sys

import httpx
import torch
from safetensors.torch import load_file

from tidegate.runtime.threads import start_thread
from tidegate.transfer import group

HOST = "127.0.0.1"


def form_group(http):
    store = group.host_store(group.listen(HOST), world_size=2)
    info = {"master_address": HOST, "master_port": store.port, "rank_offset": 1, "world_size": 2}
    call = start_thread(lambda: http.post("/init_weight_transfer_engine", json={"init_info": info}))
    members = group.join(store, 0, 2, "gloo", HOST)
    call.result().raise_for_status()
    return members


def announce(http, tensors):
    info = {
        "names": list(tensors),
        "dtype_names": [group.dtype_name(tensor.dtype) for tensor in tensors.values()],
        "shapes": [tensor.shape for tensor in tensors.values()],
        "checksums": [group.checksum(group.as_bytes(tensor)) for tensor in tensors.values()],
    }
    return start_thread(lambda: http.post("/update_weights", json={"update_info": info}))


def spoiled(data, fault):
    if fault in ("dies", "hangs"):
        os.kill(os.getpid(), signal.SIGKILL if fault == "dies" else signal.SIGSTOP)
    return {"short": data[:-8], "long": torch.cat([data, data]), "other": data * 0}[fault]


if __name__ == "__main__":
    url, checkpoint, fault = sys.argv[1:]
    tensors = load_file(f"{checkpoint}/model.safetensors")
    http = httpx.Client(base_url=url, timeout=60, trust_env=False)
    members = form_group(http)
    http.post("/start_weight_update").raise_for_status()
    call = announce(http, tensors)
    first, second, third, *_ = map(group.as_bytes, tensors.values())
    group.broadcast(members, first)
    group.broadcast(members, second)
    start_thread(lambda: group.broadcast(members, spoiled(third, fault)))
    print(call.result().status_code, call.result().text, flush=True)
    os._exit(0)
