"""JSON whose long lists are made only while they are being encoded."""

from collections.abc import Iterable, Iterator
from itertools import islice

import orjson

# JSON never holds a raw NUL, so encoded JSON can be split where this stood.
GAP = orjson.Fragment(b"\0")
_ITEMS_PER_PIECE = 64


class LazyList:
    """Stands for a list in a value that is encoded once."""

    __slots__ = ("items", "items_per_piece")

    def __init__(self, items: Iterable[object], items_per_piece: int = _ITEMS_PER_PIECE) -> None:
        self.items = iter(items)
        self.items_per_piece = items_per_piece


def lazy_if_long(items: Iterable[object], length: int) -> LazyList | list[object]:
    """A stream's chunk has a token or two, and for those a plain list is cheaper."""
    return LazyList(items) if length > _ITEMS_PER_PIECE else list(items)


def encode(value: object) -> bytes:
    return orjson.dumps(value, _as_list)


def encode_in_pieces(value: object) -> Iterator[bytes]:
    """The same bytes as `encode`, with only a few items of each lazy list in memory at a time."""
    lazy_lists: list[LazyList] = []

    def leave_gap(lazy: LazyList) -> orjson.Fragment:
        lazy_lists.append(lazy)
        return GAP

    first, *after_gaps = orjson.dumps(value, leave_gap).split(b"\0")
    yield first
    for lazy, after in zip(lazy_lists, after_gaps, strict=True):
        yield from _list_in_pieces(lazy)
        yield after


def _as_list(lazy: LazyList) -> list[object]:
    return list(lazy.items)


def _list_in_pieces(lazy: LazyList) -> Iterator[bytes]:
    yield b"["
    separator = b""
    while batch := list(islice(lazy.items, lazy.items_per_piece)):
        # A batch is encoded as a list, whose own brackets are then left out.
        pieces = encode_in_pieces(batch)
        held = separator + next(pieces).removeprefix(b"[")
        for piece in pieces:
            yield held
            held = piece
        yield held.removesuffix(b"]")
        separator = b","
    yield b"]"
