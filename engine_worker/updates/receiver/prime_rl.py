"""Receiving prime-rl's broadcast, which describes itself.

It begins with the number of its sections. Each has a length, a pickle of that length that lists
tensors by their type, and then one flat broadcast for each type.
"""

import torch
from pydantic import NonNegativeInt, TypeAdapter

from engine_worker.checkpoints.tensor import FLOAT_TYPES, TensorInfo, WeightsError
from engine_worker.updates.receiver.chunks import ChunkWriter
from engine_worker.updates.receiver.collectives import Collective, receive_values
from engine_worker.updates.receiver.messages import ReceivePart
from engine_worker.updates.receiver.parent import Parent
from tidegate.transfer import layouts
from tidegate.transfer.pickles import plain_values

_TRAINER = 0
_LONGEST_LIST = 32 << 20  # bytes
_Shape = tuple[NonNegativeInt, ...]
# By type: each tensor's name, the arguments of its `torch.Size`, and its number of values.
_LIST = TypeAdapter(dict[str, list[tuple[str, tuple[_Shape], int]]])


class PrimeRlReceiver:
    def __init__(self, parent: Parent, collective: Collective) -> None:
        self._parent = parent
        self._collective = collective

    def receive(self, part: ReceivePart) -> str | None:
        writer = ChunkWriter(self._parent)
        for _ in range(self._receive_number()):
            for tensors in self._receive_lists():
                writer.expect(tensors, part.compared)
                for chunk in layouts.chunks(part.layout, [each.size for each in tensors], 0):
                    data = receive_values(self._collective, chunk[-1].end, _TRAINER)
                    writer.write(tensors, chunk, data)
                    del data  # before the next chunk is allocated
        return writer.refusal

    def _receive_lists(self) -> list[list[TensorInfo]]:
        """One for each type."""
        length = self._receive_number()
        if not 0 < length <= _LONGEST_LIST:
            raise WeightsError(f"a list of tensors is said to be {length} bytes long")
        try:
            by_type = _LIST.validate_python(plain_values(self._receive_bytes(length)))
        except ValueError as error:
            raise WeightsError(f"a list of tensors is not in prime-rl's format: {error}") from None
        lists = []
        for type_name, entries in by_type.items():
            dtype = type_name.removeprefix("torch.")
            if dtype not in FLOAT_TYPES:
                raise WeightsError(f"tensors have type {dtype}; expected {', '.join(FLOAT_TYPES)}")
            lists.append([TensorInfo(name, dtype, shape) for name, (shape,), _ in entries])
        return lists

    def _receive_number(self) -> int:
        return int.from_bytes(self._receive_bytes(8), "little", signed=True)

    def _receive_bytes(self, size: int) -> bytes:
        data = torch.zeros(size, dtype=torch.uint8, device=self._collective.device)
        self._collective.receive(data, _TRAINER)
        return data.cpu().numpy().tobytes()
