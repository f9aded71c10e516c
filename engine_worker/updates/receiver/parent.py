"""The worker, as its receiving child sees it."""

import os
import queue
import sys
import threading
from collections.abc import Sequence

import orjson
import torch
from pydantic import TypeAdapter

from engine_worker.checkpoints.tensor import TensorInfo
from engine_worker.updates.receiver.messages import Addresses, News, Order, Place
from engine_worker.updates.receiver.targets import Target

_ADDRESSES = TypeAdapter[Addresses | None](Addresses | None)
_ORDER = TypeAdapter[Order | None](Order | None)


class Parent:
    def __init__(self) -> None:
        # Libraries print to descriptor 1, which would corrupt the messages.
        self._news = os.fdopen(os.dup(1), "wb")
        os.dup2(2, 1)
        self._lines: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        threading.Thread(target=self._read_lines, daemon=True).start()
        self.place = TypeAdapter(Place).validate_json(self._lines.get())
        device = torch.device(self.place.device)
        self.device = torch.device("cuda", device.index or 0) if device.type == "cuda" else device

    def next_order(self) -> Order | None:
        """None when an update has ended."""
        return _ORDER.validate_json(self._lines.get())

    def tell(self, news: News) -> None:
        self._news.write(orjson.dumps(news, option=orjson.OPT_APPEND_NEWLINE))
        self._news.flush()

    def borrow(self, tensors: Sequence[TensorInfo]) -> list[Target]:
        """If the worker has no place for one of them, it kills this process or lends none."""
        if not tensors:
            return []
        self.tell(News(wants=tuple(tensors)))
        addresses = _ADDRESSES.validate_json(self._lines.get())
        if addresses is None:
            return []
        pairs = zip(tensors, addresses, strict=True)
        return [Target(tensor, address, self.device) for tensor, address in pairs]

    def _read_lines(self) -> None:
        for line in sys.stdin.buffer:
            self._lines.put(line)
        os._exit(0)
