"""A bare NCCL communicator, which vLLM's trainers form without any torch group around it."""

import ctypes
from ctypes import c_int, c_size_t, c_void_p
from typing import Any

import torch
from torch import Tensor

from tidegate.transfer.pickles import plain_values

# A CUDA build of torch has loaded its own copy under this name, and that is the one we get.
_LIBRARY = "libnccl.so.2"
_ID_KEY = "broadcast_from/0/0"
_ID_BYTES = 128
# From nccl.h.
_UINT8 = 1
_FLOAT32 = 7
_SUM = 0


class _UniqueId(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_ubyte * _ID_BYTES),)


def read_id(store: Any) -> bytes:
    """The trainer has pickled a ctypes structure: a class, then its attributes and its bytes."""
    match plain_values(store.get(_ID_KEY)):
        case (_, (_, bytes(unique_id))) if len(unique_id) == _ID_BYTES:
            return unique_id
    raise ValueError(f"the trainer's store has no NCCL id under {_ID_KEY}")


class Communicator:
    """Meets `Collective`. It ends with its process."""

    def __init__(self, unique_id: bytes, rank: int, size: int, device: torch.device) -> None:
        self.device = device
        self._library = ctypes.CDLL(_LIBRARY)
        self._library.ncclGetErrorString.restype = ctypes.c_char_p
        self._handle = c_void_p()
        one = torch.zeros(1, dtype=torch.float32, device=device)  # this starts CUDA
        id = _UniqueId.from_buffer_copy(unique_id)
        self._call("ncclCommInitRank", ctypes.byref(self._handle), c_int(size), id, c_int(rank))
        # The trainer warms the communicator up with this, and waits until every rank has.
        self._run("ncclAllReduce", one, _FLOAT32, _SUM)

    def receive(self, data: Tensor, sender: int) -> None:
        # NCCL broadcasts bytes, whatever type the sender names.
        self._run("ncclBroadcast", data, _UINT8, sender)

    def _run(self, function: str, data: Tensor, value_type: int, operation_or_sender: int) -> None:
        """In place, on the default stream. No other work of this process could be held up."""
        address = c_void_p(data.data_ptr())
        values = (address, address, c_size_t(data.numel()), c_int(value_type))
        self._call(function, *values, c_int(operation_or_sender), self._handle, c_void_p())
        if data.is_cuda:
            torch.cuda.synchronize(self.device)

    def _call(self, function: str, *arguments: object) -> None:
        status = getattr(self._library, function)(*arguments)
        if status:
            cause = self._library.ncclGetErrorString(status).decode()
            raise RuntimeError(f"{function} failed: {cause}")
