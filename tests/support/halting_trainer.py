"""A trainer that pushes with our client, and stops itself with SIGSTOP at one phase of that.

Takes a gateway's URL, a checkpoint, its label, the phase and a backend, which may be empty.
"""

import os
import signal
import sys
import threading

from safetensors.torch import load_file

from tidegate import FleetError, TrainerClient
from tidegate.trainer import bucket_sender
from tidegate.trainer.bucket_sender import BucketSender
from tidegate.trainer.control import ControlClient

PHASES = ["opened", "forming", "sending", "staged", "finishing"]

if __name__ == "__main__":
    url, checkpoint, version, phase, backend = sys.argv[1:]
    halted = threading.Event()

    def halt_at(reached):
        if reached == phase and not halted.is_set():
            halted.set()
            os.kill(os.getpid(), signal.SIGSTOP)

    def halting(reached, function):
        return lambda *arguments, **options: halt_at(reached) or function(*arguments, **options)

    def post(control, path, *arguments, sound_post=ControlClient.post, **options):
        if path == "/finish_weight_update":
            halt_at("staged")
            threading.Timer(0.002, halt_at, ["finishing"]).start()
        return sound_post(control, path, *arguments, **options)

    def tensors():
        for number, item in enumerate(load_file(f"{checkpoint}/model.safetensors").items()):
            if number == 12:
                halt_at("sending")
            yield item

    BucketSender.form_group = halting("opened", BucketSender.form_group)
    bucket_sender.choose_route = halting("forming", bucket_sender.choose_route)
    ControlClient.post = post
    try:
        with TrainerClient(url, backend=backend or None, bucket_size=20_000) as client:
            print(client.push(tensors, version))
    except FleetError as error:
        print(error.status, error)
