"""A step's chunks laid end to end, one row per token."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from engine_worker.scheduling.step import BLOCK_SIZE, Chunk
from engine_worker.torch_engine.transfer import upload

Indices = npt.NDArray[np.int64]


class Sampled(NamedTuple):
    """What a step has sampled, or soon will have, on the device."""

    chunks: list[Chunk]
    tokens: Tensor  # one for each chunk that samples

    def tokens_of(self, chunk_indices: list[int]) -> Tensor:
        rows = np.cumsum([chunk.samples for chunk in self.chunks], dtype=np.int64) - 1
        return self.tokens[upload(rows[chunk_indices], self.tokens.device)]


class _Carried(NamedTuple):
    """The rows whose tokens come from the step before without passing through the host."""

    rows: Tensor
    tokens: Tensor


@dataclass(frozen=True, slots=True)
class Batch:
    chunks: list[Chunk]
    offsets: list[int]  # each chunk's first row, then the number of rows
    tokens: Indices  # 0 in a carried row, until `carry_into` has filled it on the device
    positions: Indices
    slots: Indices  # where in the KV pool each row is stored
    # The rows whose logits are needed. First comes the last row of each chunk that samples, and
    # then every row that scores a prompt token.
    outputs: Indices
    carried: _Carried | None

    @classmethod
    def of(cls, chunks: list[Chunk], previous: Sampled | None = None) -> "Batch":
        offsets = [0]
        tokens: list[int] = []
        positions: list[int] = []
        slots: list[int] = []
        sampled_rows: list[int] = []
        scored_rows: list[int] = []
        followed: dict[int, int] = {}  # for each carried row, a chunk of the step before
        for chunk in chunks:
            chunk_positions = range(chunk.start, chunk.end)
            first_row = offsets[-1]
            end_row = first_row + len(chunk_positions)
            offsets.append(end_row)

            if chunk.follows is None:
                tokens += chunk.tokens[chunk.start : chunk.end]
            else:
                tokens.append(0)
                followed[first_row] = chunk.follows
            positions += chunk_positions
            for position in chunk_positions:
                block = chunk.blocks[position // BLOCK_SIZE]
                slots.append(block * BLOCK_SIZE + position % BLOCK_SIZE)
            if chunk.samples:
                sampled_rows.append(end_row - 1)
            if chunk.scores_prompt:
                scored_rows += range(first_row, first_row + len(chunk.scored_tokens()))

        carried = None
        if followed:
            assert previous
            rows = upload(np.array(list(followed), np.int64), previous.tokens.device)
            carried = _Carried(rows, previous.tokens_of(list(followed.values())))

        return cls(
            chunks=chunks,
            offsets=offsets,
            tokens=np.array(tokens, np.int64),
            positions=np.array(positions, np.int64),
            slots=np.array(slots, np.int64),
            outputs=np.array(sampled_rows + scored_rows, np.int64),
            carried=carried,
        )

    def upload_tokens(self, device: torch.device) -> Tensor:
        tokens = upload(self.tokens, device)
        self.carry_into(tokens)
        return tokens

    def carry_into(self, tokens: Tensor) -> None:
        """Complete the device's copy of `self.tokens`."""
        if self.carried:
            tokens.index_copy_(0, self.carried.rows, self.carried.tokens)

    def chunk_rows(self) -> Iterator[tuple[Chunk, slice]]:
        """Each chunk with its rows."""
        rows = map(slice, self.offsets, self.offsets[1:])
        return zip(self.chunks, rows, strict=True)


def context_blocks(chunk: Chunk, window: int | None) -> tuple[list[int], slice]:
    """The blocks that a chunk's rows attend to, and which slots of those blocks laid end to end.

    The context ends with the slots of the chunk's own rows.
    """
    first_position = max(0, chunk.start + 1 - window) if window else 0
    first_block, first_slot = divmod(first_position, BLOCK_SIZE)
    blocks = chunk.blocks[first_block : blocks_for(chunk.end)]
    length = chunk.end - first_position
    return blocks, slice(first_slot, first_slot + length)


def context_slots(chunk: Chunk, window: int | None) -> Indices:
    """The slots of the pool that a chunk's rows attend to, in the order of their positions."""
    blocks, context = context_blocks(chunk, window)
    first_slots = np.array(blocks, np.int64) * BLOCK_SIZE
    slots = first_slots[:, None] + np.arange(BLOCK_SIZE)  # [blocks, BLOCK_SIZE]
    return slots.ravel()[context]


def blocks_for(tokens: int) -> int:
    """How many blocks it takes to hold this many tokens."""
    return (tokens + BLOCK_SIZE - 1) // BLOCK_SIZE
