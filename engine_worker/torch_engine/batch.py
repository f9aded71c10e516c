"""A step's chunks laid end to end, one row per token."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from engine_worker.scheduling.step import BLOCK_SIZE, Chunk, blocks_for
from engine_worker.torch_engine.adapters.step import StepAdapters
from engine_worker.torch_engine.transfer import upload

Indices = npt.NDArray[np.int64]


class Sampled(NamedTuple):
    """What a step has sampled, or soon will have, on the device."""

    samples: list[bool]  # whether each of its chunks does
    tokens: Tensor  # one for each chunk that samples

    def tokens_of(self, chunk_indices: list[int]) -> Tensor:
        rows = np.cumsum(self.samples, dtype=np.int64) - 1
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
    positions: Indices  # for RoPE: less the shifts of the images before the row's chunk
    # The rows whose logits are needed. First comes the last row of each chunk that samples, and
    # then every row that scores a prompt token.
    outputs: Indices
    carried: _Carried | None
    has_images: bool  # whether any row is an image's
    adapters: StepAdapters | None  # None if all rows are the base model's

    @classmethod
    def of(
        cls,
        chunks: list[Chunk],
        previous: Sampled | None = None,
        adapters: StepAdapters | None = None,
    ) -> "Batch":
        offsets = [0]
        tokens: list[int] = []
        positions: list[int] = []
        has_images = False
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
            if chunk.images:
                shift = sum(image.shift for image in chunk.images if image.end <= chunk.start)
                positions += range(chunk.start - shift, chunk.end - shift)
                has_images |= any(
                    image.start < chunk.end and chunk.start < image.end for image in chunk.images
                )
            else:
                positions += chunk_positions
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
            outputs=np.array(sampled_rows + scored_rows, np.int64),
            carried=carried,
            has_images=has_images,
            adapters=adapters,
        )

    def slots(self, window: int | None) -> Indices:
        """Where a layer with this window stores each row in its cache."""
        slots = []
        for chunk in self.chunks:
            blocks = chunk.blocks_of(window)
            for position in range(chunk.start, chunk.end):
                slots.append(blocks[position // BLOCK_SIZE] * BLOCK_SIZE + position % BLOCK_SIZE)
        return np.array(slots, np.int64)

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

    def both_ways_rows(self) -> Iterator[tuple[Chunk, slice]]:
        """Each run of rows that see each other both ways, as a chunk of its own with its rows."""
        if not self.has_images:
            return
        for chunk, rows in self.chunk_rows():
            row_of_position_0 = rows.start - chunk.start
            for run in (run for image in chunk.images for run in image.both_ways):
                start = max(run.start, chunk.start)
                end = min(run.stop, chunk.end)
                if end - start > 1:
                    run_rows = slice(row_of_position_0 + start, row_of_position_0 + end)
                    yield replace(chunk, start=start, end=end), run_rows


def context_blocks(chunk: Chunk, window: int | None) -> tuple[list[int], slice]:
    """The blocks that a chunk's rows attend to, and which slots of those blocks laid end to end.

    The context ends with the slots of the chunk's own rows.
    """
    first_position = max(0, chunk.start + 1 - window) if window else 0
    first_block, first_slot = divmod(first_position, BLOCK_SIZE)
    blocks = chunk.blocks_of(window)[first_block : blocks_for(chunk.end)]
    length = chunk.end - first_position
    return blocks, slice(first_slot, first_slot + length)


def context_slots(chunk: Chunk, window: int | None) -> Indices:
    """The slots of the pool that a chunk's rows attend to, in the order of their positions."""
    blocks, context = context_blocks(chunk, window)
    first_slots = np.array(blocks, np.int64) * BLOCK_SIZE
    slots = first_slots[:, None] + np.arange(BLOCK_SIZE)  # [blocks, BLOCK_SIZE]
    return slots.ravel()[context]
