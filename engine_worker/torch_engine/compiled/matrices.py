"""A matrix in panels, which torch code can use as it would any float32 tensor."""

import functools
from array import array
from operator import attrgetter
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
)
from engine_worker.torch_engine.compiled.tiles import PANEL, Rows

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
    """A matrix or a stack of experts' matrices, whose values stay in the type that they came in.

    `F.linear` and `F.embedding` read the panels, and so does `F.grouped_mm` with a stack's
    transpose. Any other operator gets a float32 copy, which is made once and kept. It is read-only.
    """

    panels: Tensor  # [panel count, inputs, PANEL], or a stack of those
    fields: Matrix  # for compiled code, without a bias

    @classmethod
    def taking(cls, weight: Tensor) -> "PanelMatrix":
        """`weight` is [..., outputs, inputs]. It is reordered where it lies, and so used up."""
        matrix = _without_values(weight.shape).as_subclass(cls)
        *stack, outputs, inputs = weight.shape
        if padding := -outputs % PANEL:
            weight = F.pad(weight, (0, 0, 0, padding))
        by_output = weight.view(-1, PANEL, inputs)
        panels = weight.view(-1, inputs, PANEL)
        per_slice = max(1, _BYTES_PER_SLICE // panels[0].nbytes)
        for first in range(0, len(panels), per_slice):
            some = slice(first, first + per_slice)
            panels[some] = by_output[some].clone().transpose(1, 2)

        panel_count = (outputs + padding) // PANEL
        value_type = _VALUE_TYPES[panels.dtype]
        matrix.panels = panels.view(*stack, panel_count, inputs, PANEL)
        matrix.fields = Matrix(panels.data_ptr(), value_type, panel_count, inputs, 0, outputs)
        return matrix

    def as_given(self) -> Tensor:
        """A copy of the tensor that it was made of."""
        by_output = self.panels.mT.clone(memory_format=torch.contiguous_format)
        return by_output.flatten(-3, -2)[..., : self.fields.outputs, :].contiguous()

    @functools.cached_property
    def in_float32(self) -> Tensor:
        return self.as_given().float()

    def project(self, rows: Tensor, bias: Tensor | None, ends: list[int]) -> Tensor:
        """Each matrix of the stack multiplies the rows up to its end."""
        matrix = self.fields
        count = rows.numel() // matrix.depth
        matrix_values = matrix.panel_count * matrix.depth * PANEL
        if not (
            rows.dtype == torch.float32
            and rows.shape[-1] == matrix.depth
            and (bias is None or bias.shape == (matrix.outputs,))
            and len(ends) * matrix_values == self.panels.numel()
            and max(ends) <= count
        ):
            described = f"{rows.dtype} rows of {tuple(rows.shape)}"
            raise ValueError(f"can't multiply {described} by {tuple(self.shape)}")

        stride = matrix.panel_count * PANEL
        out = torch.empty((*rows.shape[:-1], stride), dtype=torch.float32)
        task = Product(
            rows=Rows(rows.contiguous(), matrix.depth),
            first_matrix=matrix
            if bias is None
            else matrix._replace(bias=bias.float().contiguous()),
            matrix_count=len(ends),
            matrix_words=matrix_values * self.panels.itemsize // 4,
            ends=array("q", ends),
            out=Rows(out, stride),
            adapted=NOT_ADAPTED,
        )
        is_large = count * matrix_values >= _MULTIPLICATIONS_TO_SHARE
        PRODUCT.run(task, stages=len(ends), threads=torch.get_num_threads() if is_large else 1)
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
        if operator is Tensor.transpose and arguments[1:] == (-2, -1):
            return _Transpose.of(arguments[0])
        return _usual(operator, arguments, named)


class _Transpose(Tensor):
    matrix: PanelMatrix

    @classmethod
    def of(cls, matrix: PanelMatrix) -> "_Transpose":
        transpose = _without_values(matrix.shape).mT.as_subclass(cls)
        transpose.matrix = matrix
        return transpose

    @property
    def in_float32(self) -> Tensor:
        return self.matrix.in_float32.mT

    @classmethod
    def __torch_function__(
        cls, operator: Any, types: Any, arguments: Any = (), named: Any = None
    ) -> Any:
        named = named or {}
        options = {name for name, value in named.items() if value is not None}
        if operator is torch._grouped_mm and options == {"offs"}:
            rows, transpose = arguments
            return transpose.matrix.project(rows, None, named["offs"].tolist())
        return _usual(operator, arguments, named)


def _without_values(shape: torch.Size) -> Tensor:
    """Code that got past `__torch_function__` would read NaNs, and so fail its check."""
    return torch.tensor(torch.nan).expand(shape)


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if isinstance(weight, PanelMatrix) and not isinstance(input, PanelMatrix):
        return weight.project(input, bias, [input.numel() // input.shape[-1]])
    product: Tensor = _usual(F.linear, (input, weight, bias), {})
    return product


def _usual(operator: Any, arguments: Any, named: dict[str, Any]) -> Any:
    if operator in _NEEDS_NO_VALUES:
        with torch._C.DisableTorchFunctionSubclass():
            return operator(*arguments, **named)
    if _writes_in_place(operator) and isinstance(arguments[0], PanelMatrix | _Transpose):
        # Only the copy would change, and products would go on with the old values.
        raise RuntimeError(f"{operator.__name__} can't change a matrix that lies in panels")
    widened = tree_map_only((PanelMatrix, _Transpose), attrgetter("in_float32"), (arguments, named))
    return operator(*widened[0], **widened[1])


def _writes_in_place(operator: Any) -> bool:
    """`*=` and its kind arrive here under such names as `mul_`."""
    name: str = operator.__name__
    return name in ("__setitem__", "__set__") or (name.endswith("_") and not name.endswith("__"))
