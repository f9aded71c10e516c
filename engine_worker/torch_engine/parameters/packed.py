"""Matrices stored in float16 and multiplied in float32, which halves what a CPU step reads."""

import functools

import torch
from torch import Tensor

# The largest rounding error that packing may cause, as a share of the matrix's largest value.
# Bfloat16 checkpoints stay far below it, because only their tiniest values are rounded.
_ROUNDING_ALLOWED = 2.0**-16
_VALUES_PER_SLICE = 2**18


class PackedMatrix:
    def __init__(self, weight: Tensor) -> None:
        self.shape = weight.shape
        self._packed = torch.ops.quantized.linear_prepack_fp16(weight.float(), None)
        operator = torch.ops.quantized.linear_dynamic_fp16.default
        # On every call, the operator's Python wrapper searches the arguments for the fake objects
        # that tracing uses. Calling the function inside it saves that time.
        self._multiply = getattr(operator, "_op", operator)

    def project(self, rows: Tensor) -> Tensor:
        # Searching the packed object for a __torch_function__ would triple the cost of the call.
        with torch._C.DisableTorchFunction():
            product: Tensor = self._multiply(rows, self._packed)
        return product

    def unpack(self) -> Tensor:
        weight: Tensor = torch.ops.quantized.linear_unpack_fp16(self._packed)[0]
        return weight.half()


def fits_float16(weight: Tensor) -> bool:
    """Whether the matrix has no more than a 16-bit checkpoint's precision, and float16's range.

    A training step in float32 may move each value by far less than float16 can tell. So such a
    matrix is never packed, however little it would be rounded.
    """
    if weight.dtype == torch.float16:
        return True
    largest_value = 0.0
    largest_error = 0.0
    slice_count = 1 + weight.numel() // _VALUES_PER_SLICE
    for rows in weight.chunk(slice_count):
        exact = rows.float()
        errors = (exact.half() - exact).abs_()
        if rows.dtype == torch.float32 and errors[exact.bfloat16() != exact].any():
            return False
        largest_value = max(largest_value, float(exact.abs().max()))
        largest_error = max(largest_error, float(errors.max()))
    return largest_error <= largest_value * _ROUNDING_ALLOWED


@functools.cache
def packing_works() -> bool:
    """Whether this torch still has the deprecated operators, and they are right on this CPU."""
    # Small multiples of a quarter, so that every product and sum is exact.
    weight = (torch.arange(40.0 * 24).reshape(40, 24) % 17 - 8) / 4
    rows = (torch.arange(3.0 * 24).reshape(3, 24) % 5 - 2) / 2
    try:
        matrix = PackedMatrix(weight)
        multiplies = matrix.project(rows).equal(rows @ weight.T)
        return multiplies and matrix.unpack().equal(weight.half())
    except (AttributeError, RuntimeError):
        return False
