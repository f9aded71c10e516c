"""A step's chunks laid end to end, one row per token."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import numpy.typing as npt

from engine_worker.scheduling.step import BLOCK_SIZE, Chunk

Indices = npt.NDArray[np.int64]


@dataclass(frozen=True, slots=True)
class Batch:
    chunks: list[Chunk]
    offsets: list[int]  # each chunk's first row, then the number of rows
    tokens: Indices
    positions: Indices
    slots: Indices  # where in the KV pool each row is stored
    # The rows whose logits are needed: the last of each chunk that samples, then all that score a prompt.
    outputs: Indices

    @classmethod
    def of(cls, chunks: list[Chunk]) -> "Batch":
        offsets = list(accumulate((chunk.end - chunk.start for chunk in chunks), initial=0))
        tokens: list[int] = []
        positions: list[int] = []
        slots: list[int] = []
        sampled: list[int] = []
        scored: list[int] = []
        for chunk, first in zip(chunks, offsets, strict=False):
            span = range(chunk.start, chunk.end)
            tokens += chunk.tokens[chunk.start : chunk.end]
            positions += span
            slots += [chunk.blocks[at // BLOCK_SIZE] * BLOCK_SIZE + at % BLOCK_SIZE for at in span]
            if chunk.samples:
                sampled.append(first + len(span) - 1)
            if chunk.scores_prompt:
                scored += range(first, first + len(scored_tokens(chunk)))
        columns = (
            np.array(column, np.int64) for column in (tokens, positions, slots, sampled + scored)
        )
        return cls(chunks, offsets, *columns)

    def spans(self) -> Iterator[tuple[Chunk, slice]]:
        """Each chunk with its rows."""
        return zip(self.chunks, map(slice, self.offsets, self.offsets[1:]), strict=True)


def scored_tokens(chunk: Chunk) -> list[int]:
    """The prompt tokens that a chunk's rows predict."""
    return chunk.tokens[chunk.start + 1 : min(chunk.end + 1, chunk.prompt_len)]


def context_blocks(chunk: Chunk, window: int | None) -> tuple[list[int], slice]:
    """The blocks that a chunk's rows attend to, and which of their slots. The rows' own come last."""
    first = max(0, chunk.start + 1 - window) if window else 0
    skipped, offset = divmod(first, BLOCK_SIZE)
    return chunk.blocks[skipped : blocks_for(chunk.end)], slice(offset, offset + chunk.end - first)


def context_slots(chunk: Chunk, window: int | None) -> Indices:
    blocks, context = context_blocks(chunk, window)
    return (np.array(blocks, np.int64)[:, None] * BLOCK_SIZE + np.arange(BLOCK_SIZE)).ravel()[
        context
    ]


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_SIZE)
