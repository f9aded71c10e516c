"""Float32 products by oneDNN on AMD's processors, where torch's usual ones are half as fast."""

import functools
from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# For a smaller matrix, the call costs more than it saves.
_LEAST_VALUES = 2**18
# oneDNN compiles code for each number of rows, and keeps half a megabyte of it. So few occur.
_ROW_MULTIPLE = 16
_MOST_ROWS = 512  # a vision tower may have any number


def use_faster_products(modules: Iterable[nn.Module]) -> None:
    """For those of `modules` that gain by it."""
    for module in modules:
        if type(module) is not nn.Linear:
            continue
        weight = module.weight
        is_suitable = weight.is_cpu and weight.dtype == torch.float32
        if is_suitable and weight.numel() >= _LEAST_VALUES and _is_amd() and _product_works():
            vars(module)["forward"] = functools.partial(_project, module)


def _project(linear: nn.Linear, hidden: Tensor) -> Tensor:
    rows = hidden.reshape(-1, hidden.shape[-1])
    count = len(rows)
    if count > _MOST_ROWS:
        pieces = [_project(linear, each) for each in torch.split(rows, _MOST_ROWS)]
        return torch.cat(pieces).view(*hidden.shape[:-1], linear.out_features)
    multiple = min(1 << (count - 1).bit_length(), _ROW_MULTIPLE)
    if padding := -count % multiple:
        rows = F.pad(rows, (0, 0, 0, padding))
    product = _product(rows, linear.weight, linear.bias)
    return product[:count].view(*hidden.shape[:-1], linear.out_features)


def _product(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    product: Tensor = torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")
    return product


@functools.cache
def _is_amd() -> bool:
    return "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")


@functools.cache
def _product_works() -> bool:
    """The operator is private to torch, so it may go or change."""
    # Small whole numbers, so that every product and sum is exact.
    weight = torch.arange(40.0 * 24).reshape(40, 24) % 17 - 8
    rows = torch.arange(4.0 * 24).reshape(4, 24) % 5 - 2
    bias = torch.arange(40.0)
    try:
        return _product(rows, weight, bias).equal(F.linear(rows, weight, bias))
    except (AttributeError, RuntimeError):
        return False
