"""JSON whose long lists and strings are made only while they are being encoded."""

import base64
from collections.abc import Iterable, Iterator
from itertools import chain, islice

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


class LazyText:
    """Likewise for a string, of which no piece needs escaping."""

    __slots__ = ("pieces",)

    def __init__(self, pieces: Iterable[bytes]) -> None:
        self.pieces = chain([b'"'], pieces, [b'"'])


def lazy_if_long(items: Iterable[object], length: int) -> LazyList | list[object]:
    """A stream's chunk has a token or two, and for those a plain list is cheaper."""
    return LazyList(items) if length > _ITEMS_PER_PIECE else list(items)


def base64_in_pieces(pieces: Iterable[bytes]) -> Iterator[bytes]:
    rest = b""
    for piece in pieces:
        data = rest + piece
        whole = len(data) // 3 * 3  # so that only the end is padded
        yield base64.b64encode(data[:whole])
        rest = data[whole:]
    yield base64.b64encode(rest)


def encode(value: object) -> bytes:
    return orjson.dumps(value, _made_whole)


def encode_in_pieces(value: object) -> Iterator[bytes]:
    """The same bytes as `encode`, with only a few items of each lazy list in memory at a time."""
    left_out: list[LazyList | LazyText] = []

    def leave_gap(lazy: LazyList | LazyText) -> orjson.Fragment:
        left_out.append(lazy)
        return GAP

    first, *after_gaps = orjson.dumps(value, leave_gap).split(b"\0")
    yield first
    for lazy, after in zip(left_out, after_gaps, strict=True):
        yield from lazy.pieces if isinstance(lazy, LazyText) else _list_in_pieces(lazy)
        yield after


def _made_whole(lazy: LazyList | LazyText) -> object:
    if isinstance(lazy, LazyText):
        return orjson.Fragment(b"".join(lazy.pieces))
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
