"""Giving a mixture's experts the layout that the model was started with.

transformers 5 holds a layer's experts in two fused tensors, and saves either those or three tensors
for each expert. A fused tensor's bytes are those of its matrices, one after another.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from engine_worker.checkpoints.stored import Extent, StoredTensor
from engine_worker.checkpoints.tensor import WeightsError

Shapes = Mapping[str, tuple[int, ...]]

_APART = re.compile(r"(.+)\.experts\.(\d+)\.(gate_proj|up_proj|down_proj|w1|w2|w3)\.weight")
# For each matrix of an expert, the fused tensor that holds it, and its place within the expert.
_PLACES = {
    "gate_proj": ("gate_up_proj", 0),
    "up_proj": ("gate_up_proj", 1),
    "down_proj": ("down_proj", 0),
    "w1": ("gate_up_proj", 0),
    "w3": ("gate_up_proj", 1),
    "w2": ("down_proj", 0),
}
_MATRICES_PER_EXPERT = {"gate_up_proj": 2, "down_proj": 1}


class ExpertMatrix(NamedTuple):
    """One matrix of one expert, within a fused tensor."""

    fused_name: str
    place: int  # how many matrices precede it there
    total: int  # how many the fused tensor has
    shape: tuple[int, ...]


def find_expert_matrix(name: str, shapes: Shapes) -> ExpertMatrix | None:
    """None unless `name` is a matrix of one of the fused tensors in `shapes`."""
    place = _place(name)
    if not place or place[0] not in shapes:
        return None
    matrix = _matrix_at(*place, shapes)
    return matrix if matrix.place < matrix.total else None


def arrange_experts(tensors: Iterable[StoredTensor], shapes: Shapes) -> Iterator[StoredTensor]:
    """`tensors`, with experts split or fused as `shapes` has them. Raises WeightsError."""
    names = {_plain(name): name for name in shapes}
    matrices: dict[str, dict[int, str]] = {}  # of the fused tensors that the model holds apart
    for name in shapes:
        if place := _place(name):
            matrices.setdefault(place[0], {})[place[1]] = name

    waiting: dict[str, dict[int, StoredTensor]] = {}  # matrices of those that it holds fused
    for tensor in tensors:
        name = _plain(tensor.name)
        place = _place(name)
        if name in names:
            yield replace(tensor, name=names[name])
        elif name in matrices:
            yield from _split(tensor, matrices[name], shapes)
        elif place and place[0] in names:
            matrix = _matrix_at(names[place[0]], place[1], shapes)
            arrived = waiting.setdefault(matrix.fused_name, {})
            _check_matrix(tensor, matrix, arrived)
            arrived[matrix.place] = tensor
            if len(arrived) == matrix.total:
                yield _fuse(matrix.fused_name, shapes, waiting.pop(matrix.fused_name))
        else:
            yield tensor
    if waiting:
        raise WeightsError(f"only some of the experts of {', '.join(waiting)} were given")


def _plain(name: str) -> str:
    """transformers renames Mixtral's layers of experts when it loads them."""
    return name.replace(".block_sparse_moe.", ".mlp.")


def _place(name: str) -> tuple[str, int] | None:
    """For one matrix of one expert: its fused tensor, and how many matrices precede it there."""
    match = _APART.fullmatch(_plain(name))
    if not match:
        return None
    layer, expert, matrix = match.groups()
    kind, place = _PLACES[matrix]
    return f"{layer}.experts.{kind}", int(expert) * _MATRICES_PER_EXPERT[kind] + place


def _matrices_per_expert(fused_name: str) -> int:
    return _MATRICES_PER_EXPERT[fused_name.rpartition(".")[2]]


def _matrix_at(fused_name: str, place: int, shapes: Shapes) -> ExpertMatrix:
    experts, rows, *columns = shapes[fused_name]
    per_expert = _matrices_per_expert(fused_name)
    return ExpertMatrix(fused_name, place, experts * per_expert, (rows // per_expert, *columns))


def _split(fused: StoredTensor, matrices: dict[int, str], shapes: Shapes) -> Iterator[StoredTensor]:
    names = [matrices[place] for place in sorted(matrices)]
    rows, *columns = shapes[names[0]]
    per_expert = _matrices_per_expert(fused.name)
    expected = (len(names) // per_expert, rows * per_expert, *columns)
    _check_shape(fused, expected)
    ((path, begin, end),) = fused.extents
    size = (end - begin) // len(names)
    for place, name in enumerate(names):
        start = begin + place * size
        yield StoredTensor(name, fused.dtype, shapes[name], (Extent(path, start, start + size),))


def _check_matrix(
    tensor: StoredTensor, matrix: ExpertMatrix, arrived: dict[int, StoredTensor]
) -> None:
    if matrix.place >= matrix.total:
        raise WeightsError(f"the model has no tensor {tensor.name}")
    if matrix.place in arrived:
        raise WeightsError(f"tensor {tensor.name} was given twice")
    _check_shape(tensor, matrix.shape)
    first = next(iter(arrived.values()), tensor)
    if tensor.dtype != first.dtype:
        raise WeightsError(
            f"tensor {tensor.name} is {tensor.dtype}, but {first.name} is {first.dtype}"
        )


def _check_shape(tensor: StoredTensor, expected: tuple[int, ...]) -> None:
    if tensor.shape != expected:
        raise WeightsError(
            f"tensor {tensor.name} has shape {list(tensor.shape)}; the model's has {list(expected)}"
        )


def _fuse(name: str, shapes: Shapes, matrices: dict[int, StoredTensor]) -> StoredTensor:
    extents = tuple(extent for place in sorted(matrices) for extent in matrices[place].extents)
    return StoredTensor(name, matrices[0].dtype, shapes[name], extents)
