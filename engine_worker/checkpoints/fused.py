"""Giving tensors that may be fused or in pieces the layout that the model was started with.

transformers 5 holds a layer's experts in two fused tensors, and saves either those or two or three
matrices for each expert. Some delta nets save their convolutions or projections otherwise than they
hold them. A fused tensor's bytes are those of its pieces, one after another.
"""

import math
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from engine_worker.checkpoints.stored import Extent, StoredTensor
from engine_worker.checkpoints.tensor import WeightsError

Shape = tuple[int, ...]
Shapes = Mapping[str, Shape]

_MATRIX = re.compile(r"(.+\.experts)\.(\d+)\.(gate_proj|up_proj|down_proj|w1|w2|w3)\.weight")
# For each matrix of an expert, the fused tensor that holds it, and its place within the expert.
_PLACES = {
    "gate_proj": ("gate_up_proj", 0),
    "up_proj": ("gate_up_proj", 1),
    "down_proj": ("down_proj", 0),
    "w1": ("gate_up_proj", 0),
    "w3": ("gate_up_proj", 1),
    "w2": ("down_proj", 0),
}
_MATRICES_PER_EXPERT = {"gate_up_proj": 2, "up_proj": 1, "down_proj": 1}
# By a delta net's module, those whose weights' rows make up its own.
_STACKS = {
    "conv1d": ("q_conv1d", "k_conv1d", "v_conv1d"),
    "in_proj": ("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"),
}
_PLACES_IN_STACKS = {
    piece: (stack, place) for stack, pieces in _STACKS.items() for place, piece in enumerate(pieces)
}


class Piece(NamedTuple):
    """A place within a fused tensor. All of its pieces have one size, but for the last."""

    fused_name: str
    fused_shape: Shape
    place: int  # how many pieces precede it there

    @property
    def total(self) -> int:
        """How many pieces the fused tensor has."""
        if is_in_stack(self.fused_name):
            return len(_STACKS[_module_of(self.fused_name)])
        return self.fused_shape[0] * _matrices_per_expert(self.fused_name)

    def first_value(self, shape: Shape) -> int:
        """Where the piece begins, if it has this shape."""
        if self.place == self.total - 1:
            return math.prod(self.fused_shape) - math.prod(shape)
        return self.place * math.prod(shape)

    def check_shape(self, name: str, shape: Shape) -> None:
        """Raises WeightsError."""
        if not is_in_stack(self.fused_name):
            _, rows, *columns = self.fused_shape
            _check_shape(name, shape, (rows // _matrices_per_expert(self.fused_name), *columns))
            return
        # Published checkpoints divide the channels as the model does, and transformers in thirds.
        size, first = math.prod(shape), self.first_value(shape)
        lies_within = 0 <= first < first + size <= math.prod(self.fused_shape)
        if shape[1:] != self.fused_shape[1:] or not lies_within:
            raise WeightsError(
                f"tensor {name} has shape {list(shape)}, so it is no piece of {self.fused_name}, "
                f"which has {list(self.fused_shape)}"
            )

    def check_all(self, shapes: Mapping[int, Shape]) -> None:
        """Raises WeightsError unless pieces of these shapes, by place, fill the fused tensor."""
        *others, last = (math.prod(shapes[place]) for place in range(self.total))
        if len(set(others)) > 1 or sum(others) + last != math.prod(self.fused_shape):
            given = ", ".join(str(list(shapes[place])) for place in range(self.total))
            raise WeightsError(
                f"pieces of the shapes {given} don't make up {self.fused_name}, "
                f"which has {list(self.fused_shape)}"
            )


def find_piece(name: str, shapes: Shapes) -> Piece | None:
    """None unless `name` is a piece of one of the fused tensors in `shapes`."""
    place = _place(name, shapes)
    if not place or place[0] not in shapes or name in shapes:
        return None
    piece = Piece(place[0], shapes[place[0]], place[1])
    return piece if piece.place < piece.total else None


def is_in_stack(name: str) -> bool:
    """Whether this names a delta net's stack of rows, or one of its pieces."""
    module = _module_of(name)
    return module in _STACKS or module in _PLACES_IN_STACKS


def lacking_pieces(fused_name: str) -> WeightsError:
    pieces = "pieces" if is_in_stack(fused_name) else "experts"
    return WeightsError(f"only some of the {pieces} of {fused_name} were given")


def arrange_pieces(tensors: Iterable[StoredTensor], shapes: Shapes) -> Iterator[StoredTensor]:
    """`tensors`, split or fused as `shapes` has them. Raises WeightsError."""
    names = {_plain(name): name for name in shapes}
    apart: dict[str, dict[int, str]] = {}  # the pieces of fused tensors that the model holds apart
    for name in shapes:
        if place := _place(name, shapes):
            apart.setdefault(place[0], {})[place[1]] = name

    waiting: dict[str, dict[int, StoredTensor]] = {}  # the pieces of those that it holds fused
    for tensor in tensors:
        name = _plain(tensor.name)
        place = _place(name, shapes)
        if name in names:
            yield replace(tensor, name=names[name])
        elif name in apart:
            yield from _split(tensor, apart[name], shapes)
        elif place and place[0] in names:
            fused_name = names[place[0]]
            piece = Piece(fused_name, shapes[fused_name], place[1])
            arrived = waiting.setdefault(fused_name, {})
            _check_arrival(tensor, piece, arrived)
            arrived[piece.place] = tensor
            if len(arrived) == piece.total:
                yield _fuse(piece, waiting.pop(fused_name))
        else:
            yield tensor
    if waiting:
        raise lacking_pieces(next(iter(waiting)))


def _plain(name: str) -> str:
    """transformers renames Mixtral's layers of experts when it loads them."""
    return name.replace(".block_sparse_moe.", ".mlp.")


def _place(name: str, shapes: Shapes) -> tuple[str, int] | None:
    """For a piece: its fused tensor, and how many pieces precede it there."""
    module = _module_of(name)
    if module in _PLACES_IN_STACKS and name.endswith(".weight"):
        stack, place = _PLACES_IN_STACKS[module]
        return name.replace(f"{module}.weight", f"{stack}.weight"), place
    match = _MATRIX.fullmatch(_plain(name))
    if not match:
        return None
    experts, expert, matrix = match.groups()
    kind, place = _PLACES[matrix]
    if matrix == "up_proj" and _have_no_gate(experts, shapes):
        kind, place = "up_proj", 0
    return f"{experts}.{kind}", int(expert) * _MATRICES_PER_EXPERT[kind] + place


def _have_no_gate(experts: str, shapes: Shapes) -> bool:
    if f"{experts}.0.up_proj.weight" in shapes:
        return f"{experts}.0.gate_proj.weight" not in shapes
    return f"{experts}.up_proj" in shapes


def _module_of(name: str) -> str:
    return name.removesuffix(".weight").rpartition(".")[2]


def _matrices_per_expert(fused_name: str) -> int:
    return _MATRICES_PER_EXPERT[fused_name.rpartition(".")[2]]


def _split(fused: StoredTensor, pieces: dict[int, str], shapes: Shapes) -> Iterator[StoredTensor]:
    names = [pieces[place] for place in sorted(pieces)]
    rows, *columns = shapes[names[0]]
    if is_in_stack(fused.name):
        expected = (sum(shapes[name][0] for name in names), *columns)
    else:
        per_expert = _matrices_per_expert(fused.name)
        expected = (len(names) // per_expert, rows * per_expert, *columns)
    _check_shape(fused.name, fused.shape, expected)
    ((path, begin, end),) = fused.extents
    width = (end - begin) // math.prod(expected)
    for name in names:
        end = begin + width * math.prod(shapes[name])
        yield StoredTensor(name, fused.dtype, shapes[name], (Extent(path, begin, end),))
        begin = end


def _check_arrival(tensor: StoredTensor, piece: Piece, arrived: dict[int, StoredTensor]) -> None:
    if piece.place >= piece.total:
        raise WeightsError(f"the model has no tensor {tensor.name}")
    if piece.place in arrived:
        raise WeightsError(f"tensor {tensor.name} was given twice")
    piece.check_shape(tensor.name, tensor.shape)
    first = next(iter(arrived.values()), tensor)
    if tensor.dtype != first.dtype:
        raise WeightsError(
            f"tensor {tensor.name} is {tensor.dtype}, but {first.name} is {first.dtype}"
        )


def _check_shape(name: str, shape: Shape, expected: Shape) -> None:
    if shape != expected:
        raise WeightsError(
            f"tensor {name} has shape {list(shape)}; the model's has {list(expected)}"
        )


def _fuse(last: Piece, tensors: dict[int, StoredTensor]) -> StoredTensor:
    last.check_all({place: tensor.shape for place, tensor in tensors.items()})
    extents = tuple(extent for place in sorted(tensors) for extent in tensors[place].extents)
    return StoredTensor(last.fused_name, tensors[0].dtype, last.fused_shape, extents)
