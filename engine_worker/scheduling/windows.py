"""The blocks of layers that attend only to a window. A sequence holds just those within it."""

from engine_worker.scheduling.blocks import BlockPool
from engine_worker.scheduling.sequence import Sequence
from engine_worker.scheduling.step import BLOCK_SIZE, blocks_for


def first_block_seen(position: int, window: int) -> int:
    """The first block that the token at this position attends to."""
    return max(0, position + 1 - window) // BLOCK_SIZE


class WindowBlocks:
    """The pool that all layers with one size of window share."""

    def __init__(self, window: int, pool: BlockPool) -> None:
        self.window = window
        self.pool = pool

    def first_seen(self, blocks: int) -> int:
        """The first block that is needed to go on after this many."""
        return first_block_seen(blocks * BLOCK_SIZE, self.window)

    def shorten(self, hashes: list[bytes], blocks: int) -> int:
        """`blocks` if the window at their end is cached, and otherwise the most that may be."""
        for index in reversed(range(self.first_seen(blocks), blocks)):
            if hashes[index] not in self.pool:
                return index
        return blocks

    def lend(self, sequence: Sequence, first: int, blocks: list[int]) -> None:
        """Give it these blocks, which have been taken for it, from position `first` on."""
        sequence.window_blocks[self.window] = [0] * first + blocks
        sequence.window_starts[self.window] = first

    def extend(self, sequence: Sequence, end: int) -> int:
        """Lend what there is of the blocks up to this position. Returns how far they reach."""
        blocks = sequence.window_blocks[self.window]
        count = min(blocks_for(end) - len(blocks), self.pool.available)
        if count > 0:
            blocks += self.pool.take([], count) or []
        return min(end, len(blocks) * BLOCK_SIZE)

    def free_passed(self, sequence: Sequence) -> None:
        """It keeps the window at its last whole block, where a later prompt would go on."""
        held = sequence.window_starts[self.window]
        first = self.first_seen((sequence.computed - 1) // BLOCK_SIZE)
        if first <= held:
            return
        sequence.window_starts[self.window] = first
        blocks = sequence.window_blocks[self.window]
        # Without this, one long sequence would push every other's last window out of the cache.
        wanted = [range(self.first_seen(point), point) for point in sequence.reuse_points]
        for index in range(held, first):
            is_wanted = any(index in each for each in wanted)
            self.pool.free([blocks[index]], evict_first=not is_wanted)

    def publish(self, sequence: Sequence, first: int, hashes: list[bytes]) -> None:
        blocks = sequence.window_blocks[self.window]
        held = sequence.window_starts[self.window]
        for index, prefix in enumerate(hashes, first):
            if index >= held:
                self.pool.publish(blocks[index], prefix)

    def free(self, sequence: Sequence) -> None:
        held = sequence.window_starts[self.window]
        self.pool.free(sequence.window_blocks[self.window][held:])
