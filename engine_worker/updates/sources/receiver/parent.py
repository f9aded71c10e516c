"""The worker, as its receiving child sees it."""

import os
import queue
import sys
import threading
from collections.abc import Sequence

import orjson
import torch
from pydantic import TypeAdapter
from torch import Tensor

from engine_worker.checkpoints.tensor import FLOAT_TYPES, TensorInfo
from engine_worker.engines.buffers import Address
from engine_worker.updates.sources.receiver.messages import Addresses, News, Order, Place
from tidegate.transfer.handles import FileHandle, Handle
from tidegate.transfer.memory import open_memory

_ADDRESSES = TypeAdapter(Addresses)
_ORDER = TypeAdapter(Order)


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
        self._opened: dict[Handle, Tensor] = {}

    def next_order(self) -> Order:
        return _ORDER.validate_json(self._lines.get())

    def tell(self, news: News) -> None:
        self._news.write(orjson.dumps(news, option=orjson.OPT_APPEND_NEWLINE))
        self._news.flush()

    def borrow(self, tensors: Sequence[TensorInfo]) -> list[Tensor | None]:
        """A flat buffer for each, or None for one that is only to be checked.

        If the worker has no place for a tensor, it kills this process.
        """
        if not tensors:
            return []
        self.tell(News(wants=tuple(tensors)))
        addresses = _ADDRESSES.validate_json(self._lines.get())
        # A backend may lend a file for each tensor, and thousands can't all stay open.
        self._close_all_but({address.memory for address in addresses if address})
        return [
            self._open(tensor, address) if address else None
            for tensor, address in zip(tensors, addresses, strict=True)
        ]

    def give_back(self) -> None:
        """An open file would keep its memory, and its path may mean another file next time."""
        self._close_all_but(set())

    def _close_all_but(self, wanted: set[Handle]) -> None:
        """A file stays open while its buffers are in use. A GPU's arena is there for good."""
        for handle in self._opened.keys() - wanted:
            if isinstance(handle, FileHandle):
                del self._opened[handle]

    def _open(self, tensor: TensorInfo, address: Address) -> Tensor:
        if address.memory not in self._opened:
            self._opened[address.memory] = open_memory(address.memory, self.device)
        dtype: torch.dtype = getattr(torch, address.dtype)
        size = tensor.size // FLOAT_TYPES[tensor.dtype].width * dtype.itemsize
        return self._opened[address.memory][address.offset : address.offset + size].view(dtype)

    def _read_lines(self) -> None:
        for line in sys.stdin.buffer:
            self._lines.put(line)
        os._exit(0)
