"""The buffers that an engine lends for new tensors."""

from dataclasses import dataclass
from typing import Protocol

from engine_worker.checkpoints.tensor import Bytes, TensorInfo, check_finite
from tidegate.transfer.handles import FileHandle, Handle


@dataclass(frozen=True, slots=True)
class Address:
    """Where another process finds a buffer."""

    memory: Handle
    offset: int
    dtype: str  # to which the values are converted


class Buffer(Protocol):
    """Memory for one tensor. Whoever fills it checks the values."""

    @property
    def address(self) -> Address | None:
        """None if the tensor is only to be checked."""

    def write(self, start: int, piece: Bytes) -> None:
        """Store the source's bytes from `start` on. Raises WeightsError for an unusable value."""


@dataclass(frozen=True, slots=True)
class Discard:
    """For a tensor that must be sound, but that the engine has no use for."""

    tensor: TensorInfo
    address = None

    def write(self, start: int, piece: Bytes) -> None:
        check_finite(self.tensor, piece)


@dataclass(frozen=True, slots=True)
class FileBuffer:
    """A range of a file, which takes the source's bytes as they are."""

    tensor: TensorInfo
    file: FileHandle
    offset: int

    @property
    def address(self) -> Address:
        return Address(self.file, self.offset, self.tensor.dtype)

    def write(self, start: int, piece: Bytes) -> None:
        check_finite(self.tensor, piece)
        self.file.write(self.offset + start, piece.data)
