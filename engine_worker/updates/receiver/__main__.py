"""The receiving child's life: join the trainer's group, then stage each part that comes."""

import os
import signal
import threading
import time
from typing import Any

import torch

from engine_worker.checkpoints.tensor import WeightsError
from engine_worker.updates.receiver import collectives
from engine_worker.updates.receiver.bucketed import BucketReceiver
from engine_worker.updates.receiver.chunks import ListedReceiver
from engine_worker.updates.receiver.destination import let_go_of_gpu_memory
from engine_worker.updates.receiver.ipc import IpcReceiver
from engine_worker.updates.receiver.messages import TRAINER_GONE, Reply
from engine_worker.updates.receiver.parent import Parent
from engine_worker.updates.receiver.prime_rl import PrimeRlReceiver
from tidegate.transfer import buckets, group

# `receive` returns why a part is refused, if the group can carry another. Otherwise it raises.
PartReceiver = BucketReceiver | ListedReceiver | PrimeRlReceiver | IpcReceiver


def main() -> None:
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # as its parent does
    torch.set_num_threads(1)
    parent = Parent()
    try:
        receiver = _join(parent)
        parent.tell(Reply(takes_buckets=isinstance(receiver, BucketReceiver)))
        while True:
            while part := parent.next_part():
                parent.tell(Reply(done=True, refusal=receiver.receive(part)))
            if isinstance(receiver, IpcReceiver):
                receiver.end_update()
            let_go_of_gpu_memory()
    except WeightsError as error:
        parent.tell(Reply(error=str(error), refused=True))
    except Exception as error:
        parent.tell(Reply(error=str(error).partition("\n")[0][:300] or repr(error)))
    os._exit(1)


def _join(parent: Parent) -> PartReceiver:
    setup = parent.setup
    kind = setup.protocol.kind if setup.protocol else None
    store = _connect(parent) if setup.host else None
    if parent.device.type == "cuda":
        torch.cuda.set_device(parent.device)
    if kind == "vllm-ipc":
        return IpcReceiver(parent)
    if not kind and store and store.check([buckets.INVITATION_KEY]):
        return BucketReceiver(parent, store)
    collective = collectives.join(setup, store, parent.device)
    if kind == "prime-rl":
        return PrimeRlReceiver(parent, collective)
    return ListedReceiver(parent, collective)


def _connect(parent: Parent) -> Any:
    setup = parent.setup
    store = group.connect(setup.host, setup.port, setup.world_size)
    watched = group.connect(setup.host, setup.port)
    threading.Thread(target=_follow_trainer, args=(watched,), daemon=True).start()
    return store


def _follow_trainer(store: Any) -> None:
    """The trainer hosts the store, so when the store has gone, so has the trainer."""
    try:
        while True:
            store.num_keys()
            time.sleep(0.5)
    except RuntimeError:
        os._exit(TRAINER_GONE)


if __name__ == "__main__":
    main()
