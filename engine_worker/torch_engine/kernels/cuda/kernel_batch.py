"""A batch as the kernels read it: one array of integers, so that one copy takes it to the device.

Attention is cut into tiles, and each tile is the work of one program per key head. A prefill tile
is a run of a chunk's rows against their whole context. A decode tile is one row against one segment
of its context, so that many programs share a long context. A merge then combines the row's
segments.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from torch import Tensor

from engine_worker.scheduling.step import blocks_for
from engine_worker.torch_engine.batch import Batch, Indices

# The fields of a tile, which the kernels read by index:
#   0  its first row
#   1  its number of rows
#   2  the position of its first row
#   3  where its chunk's blocks start in `KernelBatch.blocks`
#   4  which segment of the context it covers
#   5  the number of segments in that context
TILE_FIELDS = 6
# The fields of a merge:
#   0  its row
#   1  the first of that row's decode tiles
#   2  the number of those tiles
MERGE_FIELDS = 3
MOST_SEGMENTS = 64
_SHORTEST_SEGMENT = 128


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
    """Where each field of a `KernelBatch` lies in the array.

    For a batch of decodes this depends only on the number of rows, which a CUDA graph relies on.
    """

    rows: int
    decodes: int
    prefill_tiles: int

    @property
    def decode_tiles(self) -> int:
        """Two for each decode, and enough beside them for one context to have the most segments."""
        if not self.decodes:
            return 0
        return 2 * self.decodes + MOST_SEGMENTS

    @property
    def fields(self) -> list[slice]:
        """In the order of `KernelBatch`. The blocks come last and take the rest of the array."""
        sizes = [
            self.rows,  # tokens
            self.rows,  # positions
            self.rows,  # slots
            self.prefill_tiles * TILE_FIELDS,
            self.decode_tiles * TILE_FIELDS,
            self.decodes * MERGE_FIELDS,
        ]
        fields = []
        start = 0
        for size in sizes:
            fields.append(slice(start, start + size))
            # Triton compiles a kernel again when a pointer's alignment changes. So every field
            # starts at an even index, which is 16-byte aligned.
            start += size + size % 2
        fields.append(slice(start, None))
        return fields

    def view(self, array: Tensor) -> KernelBatch:
        return KernelBatch(*(array[field] for field in self.fields))


def pack(
    batch: Batch, tile_rows: int, window: int | None = None, pad_to: int = 0
) -> tuple[Layout, Indices]:
    """For the layers that have this window.

    `pad_to` fills a batch of decodes up to that many rows, with rows that touch no KV.
    """
    blocks: list[int] = []
    prefills: list[tuple[int, ...]] = []
    decodes: list[tuple[int, int, int]] = []
    for chunk, first_row in zip(batch.chunks, batch.offsets, strict=False):
        blocks_start = len(blocks)
        blocks += chunk.blocks_of(window)[: blocks_for(chunk.end)]
        if chunk.end - chunk.start == 1:
            decodes.append((first_row, chunk.start, blocks_start))
            continue
        for position in range(chunk.start, chunk.end, tile_rows):
            row = first_row + position - chunk.start
            row_count = min(tile_rows, chunk.end - position)
            prefills.append((row, row_count, position, blocks_start, 0, 1))
    # A tile at a later position has a longer context. Those go first, so that the short ones are
    # left to fill the device's last gaps.
    prefills.sort(key=lambda tile: tile[2], reverse=True)

    rows = len(batch.tokens)
    layout = Layout(
        rows=max(rows, pad_to),
        decodes=max(len(decodes), pad_to),
        prefill_tiles=len(prefills),
    )
    fields = layout.fields
    array = np.zeros(fields[-1].start + len(blocks), np.int64)
    views = [array[field] for field in fields]
    tokens, positions, slots, prefill_tiles, decode_tiles, merges, block_table = views

    tokens[:rows] = batch.tokens
    positions[:rows] = batch.positions
    slots[:rows] = batch.slots(window)
    slots[rows:] = -1
    block_table[:] = blocks
    if prefills:
        prefill_tiles.reshape(-1, TILE_FIELDS)[:] = prefills
    if layout.decodes:
        _split_decodes(
            decodes,
            tiles=decode_tiles.reshape(-1, TILE_FIELDS),
            merges=merges.reshape(-1, MERGE_FIELDS),
        )
    return layout, array


def _split_decodes(decodes: list[tuple[int, int, int]], tiles: Indices, merges: Indices) -> None:
    """Cut the contexts into segments of about one length, and fill in `tiles` and `merges`.

    Each decode is its row, its position and where its blocks start. The segments are as short as
    the number of tiles allows.
    """
    total_context = sum(position + 1 for _, position, _ in decodes)
    # The end of each context may take up a tile without filling it.
    full_tiles = len(tiles) - len(decodes)
    segment_length = max(total_context // full_tiles + 1, _SHORTEST_SEGMENT)

    tile_values: list[int] = []
    merge_values: list[int] = []
    for row, position, blocks_start in decodes:
        segments = min(position // segment_length + 1, MOST_SEGMENTS)
        first_tile = len(tile_values) // TILE_FIELDS
        merge_values += (row, first_tile, segments)
        for segment in range(segments):
            tile_values += (row, 1, position, blocks_start, segment, segments)
    for padding_row in range(len(decodes), len(merges)):
        merge_values += (padding_row, 0, 0)
    tiles.ravel()[: len(tile_values)] = tile_values
    merges.ravel()[:] = merge_values
