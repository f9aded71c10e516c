"""A layout of the KV pool in which decoding copies no context and pads none.

Torch's `embedding_bag` computes weighted sums of a table's rows. It takes any number of sums, which
it calls bags, and each may have its own length. Both halves of attention are such sums:

- Keys are stored transposed, with a row for each component and a column for each slot. So a block's
  scores are the sum of its rows, weighted by the components of the query.
- The output is the sum of the values' rows, weighted by their probabilities.
"""

from typing import Protocol

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from engine_worker.scheduling.step import BLOCK_SIZE, Chunk
from engine_worker.torch_engine.batch import Indices, context_blocks
from engine_worker.torch_engine.families.model import Model
from engine_worker.torch_engine.kernels.prefill import Prefill
from engine_worker.torch_engine.layers import LayerAttention, LayerKind

Floats = npt.NDArray[np.float32]
Integers = npt.NDArray[np.integer]

# Scores far below a head's best would give subnormal weights, which are many times slower to
# multiply. So they are raised to this.
LOWEST_SCORE = -60


class Pages:
    """Views of one layer's pool.

    A page is what one head stores in one block. Each block holds its pages of keys, and then as
    many pages of values.
    """

    def __init__(self, cache: Tensor) -> None:
        _, pages_per_block, head_dim = cache.shape
        kv_heads = pages_per_block // 2
        # [blocks, kv_heads, head_dim, BLOCK_SIZE]
        self.keys = cache.view(-1, pages_per_block, head_dim, BLOCK_SIZE)[:, :kv_heads]
        # [blocks, kv_heads, BLOCK_SIZE, head_dim]
        self.values = cache.view(-1, pages_per_block, BLOCK_SIZE, head_dim)[:, kv_heads:]
        # The tables for `embedding_bag`. Each spans the whole layer, with both kinds of pages.
        self.key_table = cache.view(-1, BLOCK_SIZE)
        self.value_table = cache.view(-1, head_dim)
        self._numpy_keys = self.keys.numpy()
        self._numpy_values = self.values.numpy()

    def store(self, blocks: Indices, offsets: Indices, keys: Floats, values: Floats) -> None:
        """`keys` and `values` are [rows, kv_heads, head_dim]. Each row has a block and offset."""
        self._numpy_keys[blocks, :, :, offsets] = keys
        self._numpy_values[blocks, :, offsets] = values


class PrefillOnPages(Protocol):
    """Attention for one chunk of several rows."""

    rows: slice

    def __init__(self, model: Model, chunk: Chunk, rows: slice, kind: LayerKind) -> None: ...

    def attend(
        self, queries: Tensor, pages: Pages, layer: LayerAttention, sinks: Tensor | None
    ) -> Tensor:
        """The chunk's output, [its rows, heads, head_dim]. `queries` are the whole batch's."""


class PagedPrefill(Prefill):
    """A prefill does copy its context. Its rows share the copy, so that costs little per row."""

    def __init__(
        self, model: Model, chunk: Chunk, rows: slice, kind: LayerKind, *, both_ways: bool = False
    ) -> None:
        _, window = kind
        blocks, context = context_blocks(chunk, window)
        super().__init__(model, rows, context.stop - context.start, window, both_ways=both_ways)
        self._blocks = torch.tensor(blocks)
        self._context = context

    def attend(
        self, queries: Tensor, pages: Pages, layer: LayerAttention, sinks: Tensor | None
    ) -> Tensor:
        key_pages = pages.keys.index_select(0, self._blocks)
        value_pages = pages.values.index_select(0, self._blocks)
        # Both become [kv_heads, blocks * BLOCK_SIZE, head_dim].
        keys = key_pages.permute(1, 0, 3, 2).contiguous().flatten(1, 2)
        values = value_pages.transpose(0, 1).flatten(1, 2)
        return self.attend_to(
            queries, keys[:, self._context], values[:, self._context], layer, sinks
        )


class PagedDecodes:
    """Attention for all the chunks of one row.

    The indices are the same in every layer of a kind, so they are worked out once. Each array is
    flat, and ordered by row, then head, then block.
    """

    def __init__(self, chunks_by_row: dict[int, Chunk], kind: LayerKind) -> None:
        (heads, kv_heads, head_dim), window = kind
        self.rows = np.array(list(chunks_by_row))

        kv_head_of_head = np.arange(heads)[:, None] // (heads // kv_heads)  # [heads, 1]
        page_lists = []
        visibility = []
        block_counts = []
        context_lengths = []
        for chunk in chunks_by_row.values():
            blocks, context = context_blocks(chunk, window)
            first_pages = np.array(blocks) * 2 * kv_heads
            page_lists.append((first_pages + kv_head_of_head).ravel())
            is_visible = np.zeros((heads, len(blocks) * BLOCK_SIZE), bool)
            is_visible[:, context] = True
            visibility.append(is_visible.ravel())
            block_counts.append(len(blocks))
            context_lengths.append(context.stop - context.start)

        # It has an entry for each head of each row.
        self._block_counts = np.repeat(block_counts, heads)
        # A page is scored whole, and its slots outside the context may hold another sequence's
        # NaNs. So only the scores at these indices are kept.
        self._visible = np.flatnonzero(np.concatenate(visibility))

        key_pages = np.concatenate(page_lists).astype(np.int32)
        self._key_bags = key_bags(key_pages, head_dim)
        visible_values = value_rows(key_pages, kv_heads).take(self._visible)
        self._contexts = Contexts(visible_values, lengths=np.repeat(context_lengths, heads))

    def attend(
        self, queries: Floats, pages: Pages, layer: LayerAttention, sinks: Tensor | None
    ) -> Floats:
        """`queries` and the result are both [len(self.rows), heads, head_dim]."""
        scaled = (queries * layer.scale).reshape(len(self._block_counts), -1)
        query_of_page = scaled.repeat(self._block_counts, 0)  # [pages, head_dim]
        page_scores = self._key_bags.sums(pages.key_table, query_of_page)  # [pages, BLOCK_SIZE]
        scores = page_scores.take(self._visible)
        return self._contexts.average(scores, pages, layer, sinks).reshape(queries.shape)


class Contexts:
    """What each head of each row sees: runs of rows of the table of values, laid end to end."""

    def __init__(self, rows: Integers, lengths: Integers) -> None:
        self._lengths = lengths
        self._starts = np.cumsum(lengths) - lengths
        self._bags = Bags(rows, self._starts)

    def average(
        self, scores: Floats, pages: Pages, layer: LayerAttention, sinks: Tensor | None
    ) -> Floats:
        """Each run's values, weighted by the softmax of its scores, which are overwritten."""
        if layer.softcap:
            scores = np.tanh(scores / layer.softcap) * layer.softcap
        best = np.maximum.reduceat(scores, self._starts)
        scores -= best.repeat(self._lengths)
        np.maximum(scores, LOWEST_SCORE, out=scores)
        weights = np.exp(scores, out=scores)
        # The softmax's division comes last, where it is cheaper.
        attended = self._bags.sums(pages.value_table, weights)
        mass = np.add.reduceat(weights, self._starts)
        if sinks is not None:
            mass += np.exp(np.tile(sinks.numpy(), len(best) // len(sinks)) - best)
        attended /= mass[:, None]
        return attended


class Bags:
    """Indices of a table's rows, divided into bags that begin at `starts`."""

    def __init__(self, rows: Integers, starts: Integers) -> None:
        bounds = np.append(starts, len(rows)).astype(rows.dtype)
        self._rows = torch.from_numpy(rows)
        self._bounds = torch.from_numpy(bounds)

    def sums(self, table: Tensor, weights: Floats) -> Floats:
        """[bags, the table's width]. There is one weight for each index."""
        sums, *_ = torch.embedding_bag(
            table,
            self._rows,
            self._bounds,
            per_sample_weights=torch.from_numpy(weights.ravel()),
            include_last_offset=True,
        )
        return sums.numpy()


def key_bags(key_pages: Integers, head_dim: int) -> Bags:
    """A bag of the rows of each page."""
    rows = np.add(key_pages[:, None] * head_dim, np.arange(head_dim), dtype=np.int32).ravel()
    return Bags(rows, starts=np.arange(0, len(rows), head_dim))


def value_rows(key_pages: Integers, kv_heads: int) -> Integers:
    """[..., BLOCK_SIZE]: where the values of these pages' keys are in the table of values."""
    return (key_pages[..., None] + kv_heads) * BLOCK_SIZE + np.arange(BLOCK_SIZE)
