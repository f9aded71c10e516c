"""The routed experts of every position that has KV, kept on the host by the main pool's blocks.

Whoever has a block has its rows, so they follow prefix hits and the choices of a prompt. Windows
and states drop none, since a sequence has a main block for each 16 tokens in any model. A step's
rows are written when it completes, so they change in the same order as the KV does on the device.
"""

from collections import deque
from collections.abc import Iterable

import numpy as np

from engine_worker.scheduling.queue import Output
from engine_worker.scheduling.sequence import Sequence
from engine_worker.scheduling.step import BLOCK_SIZE, Chunk, Result, blocks_for
from tidegate.protocol.experts import ExpertShape, Rows, encode_rows


class ExpertStore:
    def __init__(self, shape: ExpertShape, blocks: int) -> None:
        self.shape = shape
        self.block_bytes = BLOCK_SIZE * shape.row_bytes
        # The system lends its pages only as they are written.
        self._rows = np.zeros((blocks, BLOCK_SIZE, shape.layers, shape.top_k), shape.dtype)
        self._steps = 0  # that have completed
        self._received: deque[tuple[int, list[int], Rows]] = deque()  # each is due after a step

    def release(self) -> None:
        """Give back the memory, when no block is held or cached."""
        self._rows = np.zeros(self._rows.shape, self._rows.dtype)

    # Steps

    def write_step(self, computed: Iterable[tuple[Chunk, Result]]) -> None:
        """Even for sequences that have ended, whose blocks may be in the cache."""
        for chunk, result in computed:
            assert result.experts is not None
            position = chunk.start
            while position < chunk.end:
                index, offset = divmod(position, BLOCK_SIZE)
                count = min(BLOCK_SIZE - offset, chunk.end - position)
                rows = result.experts[position - chunk.start :][:count]
                self._rows[chunk.blocks[index], offset : offset + count] = rows
                position += count
        self.end_step()

    def end_step(self) -> None:
        """The oldest step in flight has completed, or has been taken back."""
        self._steps += 1
        self._write_received()

    def with_unsent(self, output: Output, blocks: list[int]) -> Output:
        """Add the rows that a sequence's gateway lacks to the output that it has just got.

        A position's row is sent once. So it is that of the pass which gave the next token's
        logprob, whatever is computed again later.
        """
        sequence, token, extra = output
        assert sequence.experts_from is not None
        extra = extra or {}
        start = sequence.experts_from
        end = len(sequence.tokens) - 1
        if start > end or "error" in extra:
            return output
        shared_end = (sequence.prompt_len - 1) // BLOCK_SIZE * BLOCK_SIZE
        if start < shared_end:
            self._share(sequence, blocks, start, shared_end)
            start = shared_end
        extra["experts"] = encode_rows(start, self._read(blocks, start, end))
        sequence.experts_from = end
        return sequence, token, extra

    def _share(self, sequence: Sequence, blocks: list[int], start: int, end: int) -> None:
        """A prompt's rows go again only for a choice that has read other KV than the last one."""
        source = (sequence.cache_epoch, sequence.adapter, blocks[: end // BLOCK_SIZE])
        sent = sequence.request.sources_of_experts
        if sent.get(sequence.prompt_index) != source:
            sent[sequence.prompt_index] = source
            sequence.prompt_experts = start, self._read(blocks, start, end)

    def _read(self, blocks: list[int], start: int, end: int) -> Rows:
        """A copy."""
        first, offset = divmod(start, BLOCK_SIZE)
        whole = self._rows[blocks[first : blocks_for(end)]]
        return whole.reshape(-1, *whole.shape[2:])[offset : offset + end - start]

    # Hand-offs

    def read_blocks(self, blocks: list[int]) -> bytes:
        return self._rows[blocks].tobytes()

    def write_blocks(self, blocks: list[int], data: memoryview, steps_in_flight: int) -> None:
        """They wait for those steps, in which the blocks may still have been another's."""
        rows = self.shape.rows_of(bytes(data))
        self._received.append((self._steps + steps_in_flight, blocks, rows))
        self._write_received()

    def _write_received(self) -> None:
        while self._received and self._received[0][0] <= self._steps:
            _, blocks, rows = self._received.popleft()
            self._rows[blocks] = rows.reshape(len(blocks), *self._rows.shape[1:])
