"""The receiving child's life: join the trainer's group, then stage each part that is ordered."""

import os
import signal
import threading
import time
from typing import Any

import torch

from engine_worker.checkpoints.tensor import WeightsError
from engine_worker.updates.sources.receiver.bucketed import BucketReceiver
from engine_worker.updates.sources.receiver.listed import ListedReceiver
from engine_worker.updates.sources.receiver.messages import TRAINER_GONE, News
from engine_worker.updates.sources.receiver.parent import Parent
from tidegate.transfer import buckets, group


def main() -> None:
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # as its parent does
    torch.set_num_threads(1)
    parent = Parent()
    try:
        receiver = _join(parent)
        parent.tell(News(takes_buckets=isinstance(receiver, BucketReceiver)))
        while True:
            receiver.receive(parent.next_order())
            parent.tell(News(done=True))
    except WeightsError as error:
        parent.tell(News(error=str(error), refused=True))
    except Exception as error:
        parent.tell(News(error=str(error).partition("\n")[0][:300] or repr(error)))
    os._exit(1)


def _join(parent: Parent) -> BucketReceiver | ListedReceiver:
    place = parent.place
    store = group.connect(place.host, place.port, place.world_size)
    watched = group.connect(place.host, place.port)
    threading.Thread(target=_follow_trainer, args=(watched,), daemon=True).start()
    if parent.device.type == "cuda":
        torch.cuda.set_device(parent.device)
    if store.check([buckets.INVITATION_KEY]):
        return BucketReceiver(parent, store)
    return ListedReceiver(parent, store)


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
