"""A trainer that goes wrong at its third tensor.

Takes a gateway's URL, a checkpoint and the fault.
"""

import os
import signal
import sys

import torch
from safetensors.torch import load_file

from tidegate import FleetError, TrainerClient
from tidegate.trainer import group

if __name__ == "__main__":
    url, checkpoint, fault = sys.argv[1:]
    sound_broadcast = group.broadcast
    sent = []

    def broadcast(members, data):
        sent.append(data)
        if len(sent) == 3 and fault in ("dies", "hangs"):
            os.kill(os.getpid(), signal.SIGKILL if fault == "dies" else signal.SIGSTOP)
        if len(sent) == 3:
            data = {
                "short": data[:-8],
                "long": torch.cat([data, data]),
                "other": torch.zeros_like(data),
            }[fault]
        sound_broadcast(members, data)

    group.broadcast = broadcast
    try:
        TrainerClient(url).push(load_file(f"{checkpoint}/model.safetensors"), "bad")
    except FleetError as error:
        print(error.status, error, flush=True)
        os._exit(3)
