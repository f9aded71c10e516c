"""A tensor as bytes in host memory, so that sources and checks need no torch."""

import math
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

# By torch's name for each type: its width in bytes, and the exponent bits that are all set in NaN and inf.
FLOAT_TYPES = {"float32": (4, 0x7F80_0000), "float16": (2, 0x7C00), "bfloat16": (2, 0x7F80)}
_SLICE = 1 << 20


class WeightsError(Exception):
    """The weights on offer are unusable. The message names the tensor or the file."""


@dataclass(frozen=True, slots=True)
class RawTensor:
    name: str  # as in a Hugging Face checkpoint
    dtype: str  # a key of FLOAT_TYPES
    shape: tuple[int, ...]
    data: npt.NDArray[np.uint8]  # flat, writable, row-major and little-endian

    def is_finite(self) -> bool:
        width, exponent = FLOAT_TYPES[self.dtype]
        bits = self.data.view(f"<u{width}")
        return all(
            (bits[at : at + _SLICE] & exponent).max() != exponent
            for at in range(0, len(bits), _SLICE)
        )


def byte_count(dtype: str, shape: tuple[int, ...]) -> int:
    return FLOAT_TYPES[dtype][0] * math.prod(shape)
