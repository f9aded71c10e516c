"""A batch as the kernels read it: one array of integers, so that one copy takes it to the device.

Attention is cut into tiles, each the work of one program per key head. A prefill tile is a run of a
chunk's rows against their whole context. A decode tile is one row against one part of its context, so
that a long context is shared among many programs; the parts are merged afterwards.
"""

from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from torch import Tensor

from engine_worker.engines.torch.batch import Batch, Indices, blocks_for

# A tile: first row, rows, first position, offset of its chunk's blocks, which part, how many parts.
TILE_FIELDS = 6
# A merge: row, first tile, how many parts.
MERGE_FIELDS = 3
MOST_PARTS = 64
_SHORTEST_PART = 128


class KernelBatch(NamedTuple):
    tokens: Tensor
    positions: Tensor
    slots: Tensor  # -1 in a padding row, which stores nothing
    prefill_tiles: Tensor
    decode_tiles: Tensor  # a padding tile has no rows
    merges: Tensor
    blocks: Tensor  # each chunk's blocks, end to end


@dataclass(frozen=True, slots=True)
class Layout:
    """Where each field of a Plan lies in the array. For decoding, it depends on the number of rows alone."""

    rows: int
    decodes: int
    prefill_tiles: int

    @property
    def decode_tiles(self) -> int:
        return 2 * self.decodes + MOST_PARTS if self.decodes else 0

    @property
    def fields(self) -> list[slice]:
        tiles = self.prefill_tiles * TILE_FIELDS, self.decode_tiles * TILE_FIELDS
        sizes = [self.rows, self.rows, self.rows, *tiles, self.decodes * MERGE_FIELDS]
        # Even starts are 16-byte aligned. Triton would compile again for each other alignment.
        *starts, end = accumulate((size + size % 2 for size in sizes), initial=0)
        return [
            *(slice(at, at + size) for at, size in zip(starts, sizes, strict=True)),
            slice(end, None),
        ]

    def view(self, array: Tensor) -> KernelBatch:
        return KernelBatch(*(array[field] for field in self.fields))


def pack(batch: Batch, tile_rows: int, pad_to: int = 0) -> tuple[Layout, Indices]:
    """`pad_to` adds rows that touch no KV to a batch of decodes."""
    blocks: list[int] = []
    prefills: list[tuple[int, ...]] = []
    decodes: list[tuple[int, int, int]] = []
    for chunk, row in zip(batch.chunks, batch.offsets, strict=False):
        if chunk.end - chunk.start == 1:
            decodes.append((row, chunk.start, len(blocks)))
        else:
            prefills += [
                (row + at - chunk.start, min(tile_rows, chunk.end - at), at, len(blocks), 0, 1)
                for at in range(chunk.start, chunk.end, tile_rows)
            ]
        blocks += chunk.blocks[: blocks_for(chunk.end)]
    # Longest first, so that the short ones fill the device's last gaps.
    prefills.sort(key=lambda tile: -tile[2])

    count = len(batch.tokens)
    layout = Layout(max(count, pad_to), max(len(decodes), pad_to), len(prefills))
    fields = layout.fields
    array = np.zeros(fields[-1].start + len(blocks), np.int64)
    tokens, positions, slots, prefill_tiles, decode_tiles, merges, table = (
        array[field] for field in fields
    )
    tokens[:count], positions[:count], slots[:count] = batch.tokens, batch.positions, batch.slots
    slots[count:] = -1
    table[:] = blocks
    if prefills:
        prefill_tiles.reshape(-1, TILE_FIELDS)[:] = prefills
    if layout.decodes:
        _split(decodes, decode_tiles.reshape(-1, TILE_FIELDS), merges.reshape(-1, MERGE_FIELDS))
    return layout, array


def _split(decodes: list[tuple[int, int, int]], tiles: Indices, merges: Indices) -> None:
    """Cut contexts into parts of about one length: the shortest for which there are enough tiles."""
    length = sum(position + 1 for _, position, _ in decodes) // (len(tiles) - len(decodes)) + 1
    length = max(length, _SHORTEST_PART)
    cut: list[int] = []
    merged: list[int] = []
    for row, position, offset in decodes:
        parts = min(position // length + 1, MOST_PARTS)
        merged += row, len(cut) // TILE_FIELDS, parts
        for part in range(parts):
            cut += row, 1, position, offset, part, parts
    for row in range(len(decodes), len(merges)):
        merged += row, 0, 0
    tiles.ravel()[: len(cut)] = cut
    merges.ravel()[:] = merged
