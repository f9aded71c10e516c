"""A layout of the KV pool in which decoding copies no context and pads none.

`embedding_bag` sums rows of a table by given weights, for any number of bags of any length, and both
halves of attention are such sums. The output is the values' rows weighted by probability. Keys are
stored transposed, so a block's scores are its rows weighted by the query's components.
"""

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from engine_worker.checkpoints.config import ModelConfig
from engine_worker.engines.torch.batch import Indices, context_blocks
from engine_worker.engines.torch.families.llama import Llama
from engine_worker.engines.torch.kernels.plain import Prefill
from engine_worker.scheduling.step import BLOCK_SIZE, Chunk

Floats = npt.NDArray[np.float32]


class Pages:
    """Views of one layer's pool. Each block holds a page of keys per key head, then as many of values."""

    def __init__(self, cache: Tensor) -> None:
        _, pages, head_dim = cache.shape
        self.keys = cache.view(-1, pages, head_dim, BLOCK_SIZE)[:, : pages // 2]
        self.values = cache.view(-1, pages, BLOCK_SIZE, head_dim)[:, pages // 2 :]
        self.key_rows, self.value_rows = cache.view(-1, BLOCK_SIZE), cache.view(-1, head_dim)
        self._keys, self._values = self.keys.numpy(), self.values.numpy()

    def store(self, blocks: Indices, places: Indices, keys: Floats, values: Floats) -> None:
        self._keys[blocks, :, :, places] = keys
        self._values[blocks, :, places] = values


class PagedPrefill(Prefill):
    """Many rows share one copy of their context, which costs little beside their arithmetic."""

    def __init__(self, model: Llama, chunk: Chunk, rows: slice, window: int | None) -> None:
        blocks, self._context = context_blocks(chunk, window)
        self._blocks = torch.tensor(blocks)
        super().__init__(model, rows, self._context.stop - self._context.start, window)

    def attend(self, queries: Tensor, pages: Pages) -> Tensor:
        keys = pages.keys[self._blocks].permute(1, 0, 3, 2).contiguous().flatten(1, 2)
        values = pages.values[self._blocks].transpose(0, 1).flatten(1, 2)
        return self.attend_to(queries, keys[:, self._context], values[:, self._context])


class PagedDecodes:
    """All the chunks of one row. The indices, which are the same in every layer, are worked out once."""

    def __init__(self, config: ModelConfig, chunks: dict[int, Chunk], window: int | None) -> None:
        heads, kv_heads, head_dim = (
            config.num_attention_heads,
            config.num_key_value_heads,
            config.head_dim,
        )
        self.rows = np.array(list(chunks))
        self._scale = head_dim**-0.5
        page_of_head = np.arange(heads)[:, None] // (heads // kv_heads)
        # Everything below is ordered by row, then head, then block.
        pages, seen, widths, lengths = [], [], [], []
        for chunk in chunks.values():
            blocks, context = context_blocks(chunk, window)
            pages.append((np.array(blocks) * 2 * kv_heads + page_of_head).ravel())
            visible = np.zeros((heads, len(blocks) * BLOCK_SIZE), bool)
            visible[:, context] = True
            seen.append(visible.ravel())
            widths.append(len(blocks))
            lengths.append(context.stop - context.start)
        key_pages = np.concatenate(pages).astype(np.int32)[:, None]

        self._widths, self._lengths = np.repeat(widths, heads), np.repeat(lengths, heads)
        self._starts = np.cumsum(self._lengths) - self._lengths
        # Slots outside a context get scores, maybe from another sequence's NaNs, which go no further.
        self._seen = np.flatnonzero(np.concatenate(seen))
        key_rows = np.add(key_pages * head_dim, np.arange(head_dim), dtype=np.int32).ravel()
        value_rows = ((key_pages + kv_heads) * BLOCK_SIZE + np.arange(BLOCK_SIZE)).take(self._seen)
        self._key_bags = _Bags(key_rows, np.arange(0, len(key_rows), head_dim))
        self._value_bags = _Bags(value_rows, self._starts)

    def attend(self, queries: Floats, pages: Pages) -> Floats:
        """From and to [self.rows, heads, head_dim]."""
        scaled = (queries * self._scale).reshape(len(self._widths), -1)
        scores = self._key_bags.sums(pages.key_rows, scaled.repeat(self._widths, 0)).take(
            self._seen
        )
        scores -= np.maximum.reduceat(scores, self._starts).repeat(self._lengths)
        # The floor keeps out subnormal weights, which are many times slower to multiply.
        np.exp(np.maximum(scores, -60, out=scores), out=scores)
        attended = self._value_bags.sums(pages.value_rows, scores)
        attended /= np.add.reduceat(scores, self._starts)[:, None]
        return attended.reshape(queries.shape)


class _Bags:
    def __init__(self, rows: npt.NDArray[np.integer], starts: npt.NDArray[np.integer]) -> None:
        self._rows = torch.from_numpy(rows)
        self._bounds = torch.from_numpy(np.append(starts, len(rows)).astype(rows.dtype))

    def sums(self, table: Tensor, weights: Floats) -> Floats:
        factors = torch.from_numpy(weights.ravel())
        sums, *_ = torch.embedding_bag(
            table, self._rows, self._bounds, per_sample_weights=factors, include_last_offset=True
        )
        return sums.numpy()
