"""A matrix in panels, which torch code can use as it would any float32 tensor."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_map_only

from engine_worker.torch_engine.compiled.kernels import PRODUCT, Product
from engine_worker.torch_engine.compiled.products import (
    BFLOAT16,
    FLOAT16,
    FLOAT32,
    NOT_ADAPTED,
    Matrix,
    Rows,
)
from engine_worker.torch_engine.compiled.tiles import PANEL

_VALUE_TYPES = {torch.float32: FLOAT32, torch.float16: FLOAT16, torch.bfloat16: BFLOAT16}
# Reordering takes this much working memory, which stays in a core's cache.
_BYTES_PER_SLICE = 1 << 18
# For fewer, waking the other threads costs more than it saves.
_MULTIPLICATIONS_TO_SHARE = 1 << 17
_PROPERTIES = ("shape", "dtype", "device", "ndim", "is_cpu", "is_cuda", "is_meta", "requires_grad")
_NEEDS_NO_VALUES = {
    *(getattr(Tensor, name).__get__ for name in _PROPERTIES),
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.__len__, Tensor.is_floating_point),
}


class PanelMatrix(Tensor):
    """Its values stay in the type that they came in.

    `F.linear` and `F.embedding` read the panels. Any other operator gets a float32 copy, which is
    made once and kept.
    """

    panels: Tensor  # [panel count, inputs, PANEL]
    fields: Matrix  # for compiled code, without a bias

    @classmethod
    def taking(cls, weight: Tensor) -> "PanelMatrix":
        """`weight` is [outputs, inputs]. It is reordered where it lies, so it is of no more use."""
        outputs, inputs = weight.shape
        if padding := -outputs % PANEL:
            weight = F.pad(weight, (0, 0, 0, padding))
        by_output = weight.view(-1, PANEL, inputs)
        panels = weight.view(-1, inputs, PANEL)
        per_slice = max(1, _BYTES_PER_SLICE // panels[0].nbytes)
        for first in range(0, len(panels), per_slice):
            some = slice(first, first + per_slice)
            panels[some] = by_output[some].clone().transpose(1, 2)

        matrix = torch.tensor(torch.nan).expand(outputs, inputs).as_subclass(cls)
        matrix.panels = panels
        value_type = _VALUE_TYPES[panels.dtype]
        matrix.fields = Matrix(panels.data_ptr(), value_type, len(panels), inputs, 0, outputs)
        return matrix

    def as_given(self) -> Tensor:
        """A copy of the matrix that it was made of."""
        by_output = self.panels.transpose(1, 2).clone(memory_format=torch.contiguous_format)
        return by_output.flatten(0, 1)[: self.fields.outputs]

    @functools.cached_property
    def _in_float32(self) -> Tensor:
        return self.as_given().float()

    def project(self, rows: Tensor, bias: Tensor | None) -> Tensor:
        """As `F.linear`, for float32."""
        matrix = self.fields
        if rows.shape[-1] != matrix.depth or (bias is not None and bias.shape != (matrix.outputs,)):
            raise ValueError(f"can't multiply rows of {tuple(rows.shape)} by {tuple(self.shape)}")
        if bias is not None:
            matrix = matrix._replace(bias=bias.float().contiguous())
        rows = rows.contiguous()
        count = rows.numel() // matrix.depth
        stride = matrix.panel_count * PANEL
        out = torch.empty((*rows.shape[:-1], stride), dtype=torch.float32)
        task = Product(Rows(rows, matrix.depth), count, matrix, Rows(out, stride), NOT_ADAPTED)
        is_large = count * stride * matrix.depth >= _MULTIPLICATIONS_TO_SHARE
        PRODUCT.run(task, stages=1, threads=torch.get_num_threads() if is_large else 1)
        return out if stride == matrix.outputs else out[..., : matrix.outputs].contiguous()

    def look_up(self, numbers: Tensor) -> Tensor:
        """As `F.embedding`."""
        if ((numbers < 0) | (numbers >= self.fields.outputs)).any():
            raise IndexError("index out of range in an embedding")
        return self.panels[numbers // PANEL, :, numbers % PANEL].float()

    @classmethod
    def __torch_function__(
        cls, operator: Any, types: Any, arguments: Any = (), named: Any = None
    ) -> Any:
        named = named or {}
        if operator is F.linear:
            return _linear(*arguments, **named)
        if operator is F.embedding and named.get("max_norm") is None:
            numbers, matrix = arguments
            return matrix.look_up(numbers)
        if operator in _NEEDS_NO_VALUES:
            return super().__torch_function__(operator, types, arguments, named)  # type: ignore[no-untyped-call]
        arguments, named = tree_map_only(cls, lambda each: each._in_float32, (arguments, named))
        return operator(*arguments, **named)


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if isinstance(input, PanelMatrix):
        input = input._in_float32
    if not isinstance(weight, PanelMatrix):
        return F.linear(input, weight, bias)
    if input.dtype != torch.float32:
        return F.linear(input, weight._in_float32, bias)  # which raises torch's own error
    return weight.project(input, bias)
