"""Matrices stored in float16 and multiplied in float32, which halves what a CPU step reads."""

import functools

import torch
from torch import Tensor

# Float16 and bfloat16 checkpoints stay far below this, as only their tiniest values round. Weights
# that use float32's precision are 16 times above it.
_ROUNDING_ALLOWED = 2.0**-16


class PackedMatrix:
    def __init__(self, weight: Tensor) -> None:
        self._packed = torch.ops.quantized.linear_prepack_fp16(weight.float(), None)
        operator = torch.ops.quantized.linear_dynamic_fp16.default
        # The Python wrapper searches its arguments for tracing's stand-ins on every call.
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
    if weight.dtype == torch.float16:
        return True
    largest = error = 0.0
    for rows in weight.chunk(1 + weight.numel() // 2**18):
        exact = rows.float()
        largest = max(largest, float(exact.abs().max()))
        error = max(error, float((exact.half() - exact).abs_().max()))
    return error <= largest * _ROUNDING_ALLOWED


@functools.cache
def packing_works() -> bool:
    """Whether this build of torch has the operators, which are deprecated, and they are right on this CPU."""
    weight = (torch.arange(40.0 * 24).reshape(40, 24) % 17 - 8) / 4
    rows = (torch.arange(3.0 * 24).reshape(3, 24) % 5 - 2) / 2
    try:
        matrix = PackedMatrix(weight)
        return matrix.project(rows).equal(rows @ weight.T) and matrix.unpack().equal(weight.half())
    except (AttributeError, RuntimeError):
        return False
