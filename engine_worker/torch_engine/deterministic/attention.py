"""Attention for a chunk of several rows, which gives each row the bits that its decode would.

A bag is summed in order, whatever the width of its table. So this takes the same sums as
`PagedDecodes`, from a copy of the keys with wider pages, which need fewer indices.
"""

import numpy as np
import torch
from torch import Tensor

from engine_worker.scheduling.step import BLOCK_SIZE, Chunk
from engine_worker.torch_engine.batch import context_blocks
from engine_worker.torch_engine.families.model import Model
from engine_worker.torch_engine.kernels.cpu.pages import (
    Contexts,
    Floats,
    Pages,
    key_bags,
    value_rows,
)
from engine_worker.torch_engine.layers import LayerAttention, LayerKind

_BLOCKS_PER_WIDE_PAGE = 8
_WIDE_PAGE = _BLOCKS_PER_WIDE_PAGE * BLOCK_SIZE
# The rows are taken in slices, whose scores stay in the processor's cache.
_SCORES_PER_SLICE = 2**18


class DeterministicPrefill:
    """Slots are counted from the start of the first block that any of its rows can see."""

    def __init__(self, model: Model, chunk: Chunk, rows: slice, kind: LayerKind) -> None:
        shape, window = kind
        self.rows = rows
        self._shape = shape
        blocks, context = context_blocks(chunk, window)
        padding = -len(blocks) % _BLOCKS_PER_WIDE_PAGE
        self._blocks = np.pad(blocks, (0, padding), mode="edge")

        # For each row, the slots that it sees.
        self._ends = np.arange(chunk.start, chunk.end) + (context.stop - chunk.end + 1)
        self._starts = np.maximum(self._ends - (window or context.stop), context.start)

        group_size = shape.heads // shape.kv_heads
        self._kv_head_of_head = np.arange(shape.heads)[:, None] // group_size  # [heads, 1]
        key_pages = self._blocks * 2 * shape.kv_heads + self._kv_head_of_head
        self._value_rows = value_rows(key_pages, shape.kv_heads).reshape(shape.heads, -1)

    def attend(
        self, queries: Tensor, pages: Pages, layer: LayerAttention, sinks: Tensor | None
    ) -> Tensor:
        """The chunk's output, [its rows, heads, head_dim]. `queries` are the whole batch's."""
        key_table = self._wide_keys(pages)
        scaled = queries.numpy()[self.rows] * layer.scale
        attended = np.empty(scaled.shape, np.float32)
        rows_per_slice = max(1, _SCORES_PER_SLICE // self._value_rows.size)
        for first_row in range(0, len(scaled), rows_per_slice):
            rows = slice(first_row, first_row + rows_per_slice)
            scores, contexts = self._score(rows, scaled[rows], key_table)
            averages = contexts.average(scores, pages, layer, sinks)
            attended[rows] = averages.reshape(-1, *scaled.shape[1:])
        return torch.from_numpy(attended)

    def _wide_keys(self, pages: Pages) -> Tensor:
        """[wide pages * kv_heads * head_dim, _WIDE_PAGE]"""
        grouped = torch.unflatten(pages.keys[self._blocks], 0, (-1, _BLOCKS_PER_WIDE_PAGE))
        return grouped.permute(0, 2, 3, 1, 4).reshape(-1, _WIDE_PAGE).contiguous()

    def _score(self, rows: slice, queries: Floats, key_table: Tensor) -> tuple[Floats, Contexts]:
        row_count, heads, head_dim = queries.shape
        starts = self._starts[rows]
        ends = self._ends[rows]
        wide_pages = np.arange(starts[0] // _WIDE_PAGE, (ends[-1] - 1) // _WIDE_PAGE + 1)
        slots = np.arange(wide_pages[0] * _WIDE_PAGE, (wide_pages[-1] + 1) * _WIDE_PAGE)

        pages_of_row = wide_pages * self._shape.kv_heads + self._kv_head_of_head
        bags = key_bags(np.tile(pages_of_row.ravel(), row_count), head_dim)
        query_of_page = queries.reshape(-1, head_dim).repeat(len(wide_pages), 0)
        scores = bags.sums(key_table, query_of_page).reshape(row_count, heads, len(slots))

        row_sees = (starts[:, None] <= slots) & (slots < ends[:, None])
        head_sees = row_sees[:, None].repeat(heads, 1)
        values = np.broadcast_to(self._value_rows[:, slots], scores.shape)
        return scores[head_sees], Contexts(values[head_sees], (ends - starts).repeat(heads))
