"""The kernels prove themselves on this processor before a worker relies on them."""

import functools

import torch
import torch.nn.functional as F

from engine_worker.torch_engine.compiled.compiling import FEATURES, IS_X86

_NEEDED_ON_X86 = {"avx2", "fma", "f16c"}


@functools.cache
def check_kernels() -> None:
    """Compiles them, if no cache has them. Raises, with the cause, if they can't be used."""
    if IS_X86 and (missing := _NEEDED_ON_X86 - FEATURES):
        raise RuntimeError(f"the processor lacks {', '.join(sorted(missing))}")
    from engine_worker.torch_engine.compiled.matrices import PanelMatrix

    # Small multiples of a quarter, so that every product and sum is exact.
    weight = (torch.arange(70.0 * 24).reshape(70, 24) % 17 - 8) / 4
    rows = (torch.arange(7.0 * 24).reshape(7, 24) % 5 - 2) / 2
    bias = torch.arange(70.0)
    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        matrix = PanelMatrix.taking(weight.to(dtype, copy=True))
        if not F.linear(rows, matrix, bias).equal(F.linear(rows, weight, bias)):
            raise RuntimeError(f"the product with a matrix of {dtype} is wrong")
