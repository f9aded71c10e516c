"""All the memory that sequences hold, and the prefix cache across its pools.

Every sequence has a block of the main pool for each 16 tokens. A model may also have windows and
recurrent states. A prefix is then reusable only if the window and the state at its end are cached
as well.

A sequence gets its memory in `lend`, and more of it in `grow` and `fit`. It gives back what its
windows have passed in `in_need`, and all the rest in `free`.
"""

from collections.abc import Collection
from typing import NamedTuple

from engine_worker.scheduling.blocks import BlockPool
from engine_worker.scheduling.plan import MemoryPlan, window_span
from engine_worker.scheduling.sequence import Sequence
from engine_worker.scheduling.states import States
from engine_worker.scheduling.step import BLOCK_SIZE, blocks_for
from engine_worker.scheduling.windows import WindowBlocks

# Many templates end a prompt with an opened or empty thought, and leave it out at the next turn.
_REWRITTEN_TOKENS = 8
# A copy costs a slot and a step, which a shorter shared prefix doesn't repay.
_FEWEST_SHARED_BLOCKS = 4


class Spare(NamedTuple):
    """One block or slot of each pool, for a chunk that belongs to no sequence."""

    blocks: list[int]
    window_blocks: dict[int, list[int]]
    slots: list[int]


class Pools:
    def __init__(self, plan: MemoryPlan) -> None:
        self.main = BlockPool(plan.blocks)
        self.windows = [WindowBlocks(*each) for each in plan.window_blocks.items()]
        self.states = States(plan.slots) if plan.slots else None
        # Whether a sequence can go on from any position that it has passed.
        self.can_rewind = not (self.windows or self.states)
        self.of_blocks = [self.main, *(each.pool for each in self.windows)]
        self.all = [*self.of_blocks, *([self.states.pool] if self.states else [])]

    def lend(self, sequence: Sequence) -> bool:
        """Give a sequence what it needs to start. False, with nothing given, if a pool lacks it."""
        hashes = sequence.reusable_hashes()
        cached = self.main.lookup(hashes)
        if not self.can_rewind:
            return self._lend_of_each(sequence, hashes, cached)
        return self._lend_main(sequence, cached)

    def in_need(self, running: list[Sequence], awaiting: Collection[Sequence]) -> list[Sequence]:
        """Those that may have to `grow`. `awaiting` ones have a token more than they know of."""
        if not self.windows:
            return [
                each
                for each in running
                if len(each.tokens) + (each in awaiting) > len(each.blocks) * BLOCK_SIZE
            ]
        for window in self.windows:
            for sequence in running:
                window.free_passed(sequence)
        return [each for each in running if each.computed < len(each.tokens) + (each in awaiting)]

    def grow(self, sequence: Sequence) -> bool:
        """Give it the blocks for its shortest next chunk. False if a pool lacks them."""
        end = _shortest_end(sequence, sequence.computed)
        if end > len(sequence.blocks) * BLOCK_SIZE:
            block = self.main.take([], 1)
            if not block:
                return False
            sequence.blocks += block
        return all(window.extend(sequence, end) == end for window in self.windows)

    def fit(self, sequence: Sequence, end: int) -> int:
        """Where its next chunk is to end, if the step has room up to `end`."""
        if self.states:
            end = self.states.cut(sequence, end)
        for window in self.windows:
            end = window.extend(sequence, end)
        run = sequence.run_across(end)
        if not run:
            return end
        return run.start if run.start > sequence.computed else run.stop

    def publish(self, sequence: Sequence, full_blocks: int) -> None:
        first = sequence.published
        hashes = sequence.hashes(first, full_blocks)
        for index, prefix in enumerate(hashes, first):
            self.main.publish(sequence.blocks[index], prefix)
        for window in self.windows:
            window.publish(sequence, first, hashes)
        sequence.published = full_blocks

    def unpublish(self, sequence: Sequence, first_block: int = 0) -> None:
        """Take its prefixes out of the cache, from the one that ends with this block."""
        for prefix in sequence.hashes(min(first_block, sequence.published), sequence.published):
            for pool in self.all:
                pool.discard(prefix)

    def free(self, sequence: Sequence) -> None:
        if not sequence.blocks:
            return
        self.main.free(sequence.blocks)
        for window in self.windows:
            window.free(sequence)
        if self.states:
            self.states.free(sequence)
        # New containers, since a step in flight may be reading the old ones.
        sequence.blocks = []
        sequence.window_blocks = {}

    def take_spare(self) -> Spare | None:
        if not all(pool.available for pool in self.all):
            return None
        return Spare(
            self.main.take([], 1) or [],
            {each.window: each.pool.take([], 1) or [] for each in self.windows},
            (self.states and self.states.pool.take([], 1)) or [],
        )

    def free_spare(self, spare: Spare) -> None:
        self.main.free(spare.blocks)
        for each in self.windows:
            each.pool.free(spare.window_blocks[each.window])
        if self.states:
            self.states.pool.free(spare.slots)

    def _lend_main(self, sequence: Sequence, cached: list[int]) -> bool:
        blocks = self.main.take(cached, blocks_for(len(sequence.tokens)) - len(cached))
        if blocks is None:
            return False
        sequence.blocks = blocks
        sequence.published = len(cached)
        sequence.computed = len(cached) * BLOCK_SIZE
        return True

    def _lend_of_each(self, sequence: Sequence, hashes: list[bytes], found: list[int]) -> bool:
        """`found` is the main pool's part of the prefix."""
        hit = self._longest_hit(hashes, len(found))
        # A hand-off brings the windows and the state along with the last block.
        pulls = bool(sequence.pull_url) and hit < len(hashes)
        start = len(hashes) if pulls else hit
        cached = found[: start - 1 if pulls else start]
        known = [] if pulls else hashes[:start]
        if not self.main.can_take(cached, blocks_for(len(sequence.tokens)) - len(cached)):
            return False

        window_loans = []
        for window in self.windows:
            first = window.first_seen(start)
            end = _end_of_first_loan(sequence, window, start)
            in_window = window.pool.lookup(known[first:])
            if not window.pool.can_take(in_window, end - first - len(in_window)):
                return False
            window_loans.append((first, in_window, end))

        sequence.reuse_points = _reuse_points(sequence, start, len(found))
        states = self.states
        if states and not states.lend(sequence, start, states.pool.lookup(known[-1:])):
            return False
        for window, loan in zip(self.windows, window_loans, strict=True):
            window.lend(sequence, *loan)
        return self._lend_main(sequence, cached)

    def _longest_hit(self, hashes: list[bytes], blocks: int) -> int:
        """The most of these blocks after which every pool has what it takes to go on."""
        while True:
            before = blocks
            if self.states:
                blocks = self.states.shorten(hashes, blocks)
            for window in self.windows:
                blocks = window.shorten(hashes, blocks)
            if blocks == before:
                return blocks


def _shortest_end(sequence: Sequence, start: int) -> int:
    run = sequence.run_across(start + 1)
    return run.stop if run else start + 1


def _end_of_first_loan(sequence: Sequence, window: WindowBlocks, start: int) -> int:
    """A newcomer takes a whole window's worth, so that it starts only if it can go on."""
    length = blocks_for(len(sequence.tokens))
    span = window_span(window.window)
    runs = [len(run) for image in sequence.images for run in image.both_ways]
    if min(length, span + blocks_for(max(runs, default=0))) > window.pool.size:
        raise ValueError("an image doesn't fit a window's pool; raise --kv-cache-memory")
    least = blocks_for(_shortest_end(sequence, start * BLOCK_SIZE))
    return max(least, min(length, window.first_seen(start) + span))


def _reuse_points(sequence: Sequence, start: int, shared: int) -> list[int]:
    """After how many blocks a later prompt is likely to part from this sequence, in order."""
    points = {
        start,
        (sequence.prompt_len - _REWRITTEN_TOKENS) // BLOCK_SIZE,  # the conversation's next turn
        (sequence.prompt_len - 1) // BLOCK_SIZE,  # the prompt's other choices
        sequence.reusable_blocks,  # itself, if it is preempted
    }
    if shared - start >= _FEWEST_SHARED_BLOCKS:
        points.add(shared)  # it parts from another there, as after a system prompt
    return sorted(point for point in points if not sequence.run_across(point * BLOCK_SIZE))
