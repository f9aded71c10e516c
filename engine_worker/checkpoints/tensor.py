"""A tensor as bytes in host memory, so that sources and checks need no torch."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import numpy.typing as npt


class FloatType(NamedTuple):
    width: int  # in bytes
    exponent_mask: int  # these bits are all set in NaN and infinity, and in no other value


# By torch's name for each type.
FLOAT_TYPES = {
    "float32": FloatType(width=4, exponent_mask=0x7F80_0000),
    "float16": FloatType(width=2, exponent_mask=0x7C00),
    "bfloat16": FloatType(width=2, exponent_mask=0x7F80),
}
# Masking a whole tensor at once would make a temporary array as large as the tensor.
_VALUES_PER_SLICE = 1 << 20


class WeightsError(Exception):
    """The weights on offer are unusable. The message names the tensor or the file."""


@dataclass(frozen=True, slots=True)
class RawTensor:
    name: str  # as in a Hugging Face checkpoint
    dtype: str  # a key of FLOAT_TYPES
    shape: tuple[int, ...]
    data: npt.NDArray[np.uint8]  # flat, writable, row-major and little-endian

    def is_finite(self) -> bool:
        width, exponent_mask = FLOAT_TYPES[self.dtype]
        bits = self.data.view(f"<u{width}")
        for start in range(0, len(bits), _VALUES_PER_SLICE):
            exponents = bits[start : start + _VALUES_PER_SLICE] & exponent_mask
            if exponents.max() == exponent_mask:
                return False
        return True


def byte_count(dtype: str, shape: tuple[int, ...]) -> int:
    return FLOAT_TYPES[dtype].width * math.prod(shape)
