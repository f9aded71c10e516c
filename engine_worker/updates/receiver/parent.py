"""The worker, as its receiving child sees it."""

import os
import queue
import sys
import threading
from collections.abc import Container, Sequence

import orjson
import torch
from pydantic import TypeAdapter

from engine_worker.checkpoints.tensor import TensorInfo
from engine_worker.updates.receiver.destination import Destination
from engine_worker.updates.receiver.messages import Addresses, GroupSetup, ReceivePart, Reply

_ADDRESSES = TypeAdapter[Addresses | None](Addresses | None)
_PART = TypeAdapter[ReceivePart | None](ReceivePart | None)


class Parent:
    def __init__(self) -> None:
        # Libraries print to descriptor 1, which would corrupt the messages.
        self._replies = os.fdopen(os.dup(1), "wb")
        os.dup2(2, 1)
        self._lines: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        threading.Thread(target=self._read_lines, daemon=True).start()
        self.setup = TypeAdapter(GroupSetup).validate_json(self._lines.get())
        device = torch.device(self.setup.device)
        self.device = torch.device("cuda", device.index or 0) if device.type == "cuda" else device

    def next_part(self) -> ReceivePart | None:
        """None when an update has ended."""
        return _PART.validate_json(self._lines.get())

    def tell(self, reply: Reply) -> None:
        try:
            self._replies.write(orjson.dumps(reply, option=orjson.OPT_APPEND_NEWLINE))
            self._replies.flush()
        except BrokenPipeError:  # the worker has died, and `_read_lines` has yet to notice
            os._exit(0)

    def borrow(self, tensors: Sequence[TensorInfo], hashed: Container[str]) -> list[Destination]:
        """If the worker has no use for one of them, it kills this process or lends none."""
        if not tensors:
            return []
        self.tell(Reply(wants=tuple(tensors)))
        addresses = _ADDRESSES.validate_json(self._lines.get())
        if addresses is None:
            return []
        pairs = zip(tensors, addresses, strict=True)
        return [
            Destination(tensor, address, self.device, hashed=tensor.name in hashed)
            for tensor, address in pairs
        ]

    def _read_lines(self) -> None:
        for line in sys.stdin.buffer:
            self._lines.put(line)
        os._exit(0)
