"""Tensors as bytes in host memory, so that sources and checks need no torch."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

Bytes = npt.NDArray[np.uint8]  # flat, writable, row-major and little-endian


class FloatType(NamedTuple):
    width: int  # in bytes
    exponent_mask: int  # these bits are all set in NaN and infinity, and in no other value


# By torch's name for each type.
FLOAT_TYPES = {
    "float32": FloatType(width=4, exponent_mask=0x7F80_0000),
    "float16": FloatType(width=2, exponent_mask=0x7C00),
    "bfloat16": FloatType(width=2, exponent_mask=0x7F80),
}
# Large enough to make each read and each copy cheap, and small enough to stay in the CPU's cache.
PIECE_BYTES = 4 << 20


class WeightsError(Exception):
    """The weights are unusable. The message names the tensor or the file."""


class NotFoundError(WeightsError):
    """There is nothing at the path, or the hub gives nothing under the id."""


@dataclass(frozen=True, slots=True)
class TensorInfo:
    name: str  # as in a Hugging Face checkpoint
    dtype: str  # a key of FLOAT_TYPES, once it has been checked
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        """In bytes."""
        return FLOAT_TYPES[self.dtype].width * math.prod(self.shape)


@dataclass(frozen=True, slots=True)
class IncomingTensor(TensorInfo):
    pieces: Iterable[Bytes]  # each is read as it is asked for, and holds whole values


@dataclass(frozen=True, slots=True)
class RawTensor(TensorInfo):
    data: Bytes

    def incoming(self) -> IncomingTensor:
        starts = range(0, len(self.data), PIECE_BYTES)
        pieces = [self.data[start : start + PIECE_BYTES] for start in starts]
        return IncomingTensor(self.name, self.dtype, self.shape, pieces)


def check_finite(tensor: TensorInfo, piece: Bytes) -> None:
    width, exponent_mask = FLOAT_TYPES[tensor.dtype]
    exponents = piece.view(f"<u{width}") & exponent_mask
    if exponents.max(initial=0) == exponent_mask:
        raise not_finite(tensor.name)


def not_finite(name: str) -> WeightsError:
    return WeightsError(f"tensor {name} holds NaN or infinity")
