"""All the memory that sequences hold, and the prefix cache across its pools.

Every sequence has a block of the main pool for each 16 tokens. A model may also have windows and
recurrent states. A prefix is then reusable only if the window and the state at its end are cached
as well. The main pool may share its memory with one other, as `slabs.py` describes.

A sequence gets its memory in `lend`, and more of it in `grow` and `fit`. It gives back what its
windows have passed in `in_need`, and all the rest in `free`.
"""

from collections.abc import Collection
from typing import NamedTuple

from engine_worker.scheduling.blocks import BlockPool, Loan
from engine_worker.scheduling.plan import MemoryPlan, window_span
from engine_worker.scheduling.sequence import Sequence
from engine_worker.scheduling.slabs import SlabPool, Slabs
from engine_worker.scheduling.states import States
from engine_worker.scheduling.step import BLOCK_SIZE, Chunk, blocks_for
from engine_worker.scheduling.windows import WindowBlocks, first_block_seen
from tidegate.protocol.sampling import Sampling

# Many templates end a prompt with an opened or empty thought, and leave it out at the next turn.
_REWRITTEN_TOKENS = 8
# A copy costs a slot and a step, which a shorter shared prefix doesn't repay.
_FEWEST_SHARED_BLOCKS = 4
_IMAGE_TOO_LARGE = "an image doesn't fit a window's pool; raise --kv-cache-memory"


class Spare(NamedTuple):
    """One block or slot of each pool, for a chunk that belongs to no sequence."""

    blocks: list[int]
    window_blocks: dict[int, list[int]]
    slots: list[int]

    def chunk(self, tokens: list[int], prompt_len: int, rows: range, sampling: Sampling) -> Chunk:
        """For these positions, within one block. It samples."""
        return Chunk(
            tokens=tokens,
            prompt_len=prompt_len,
            start=rows.start,
            end=rows.stop,
            blocks=self.blocks,
            sampling=sampling,
            choice=0,
            samples=True,
            window_blocks=self.window_blocks,
            slot=self.slots[0] if self.slots else 0,
        )


class Pools:
    def __init__(self, plan: MemoryPlan) -> None:
        self.slabs = Slabs(plan.sharing[0].slabs) if plan.sharing else None
        self._sharing = [SlabPool(each, self.slabs) for each in plan.sharing] if self.slabs else []
        sizes = [plan.blocks, *plan.window_blocks.values(), *([plan.slots] if plan.slots else [])]
        self.all: list[BlockPool] = [*self._sharing] or [BlockPool(size) for size in sizes]
        self.main = self.all[0]
        self.windows = list(map(WindowBlocks, plan.window_blocks, self.all[1:]))
        self.states = States(self.all[-1]) if plan.slots else None
        # Whether a sequence can go on from any position that it has passed.
        self.can_rewind = not (self.windows or self.states)
        self.of_blocks = [self.main, *(each.pool for each in self.windows)]

    @property
    def usage(self) -> float:
        """The share that is held of the fullest memory."""
        shares = [pool.used / pool.size for pool in self.all]
        return sum(shares) if self.slabs else max(shares)

    def room_beside(self, running: int) -> list[int]:
        """By each limit, how many more sequences fit if they take as much as the running ones."""
        if self.slabs:
            return [int(running / self.usage) - running] if self.usage else []
        return [pool.available * running // pool.used for pool in self.of_blocks if pool.used]

    def lend(self, sequence: Sequence) -> bool:
        """Give a sequence what it needs to start. False, with nothing given, if a pool lacks it."""
        hashes = sequence.reusable_hashes()
        cached = self.main.lookup(hashes)
        if self.can_rewind:
            blocks = self.main.take(cached, blocks_for(len(sequence.tokens)) - len(cached))
            if blocks is not None:
                _lend_main(sequence, blocks, len(cached))
            return blocks is not None
        if self._lend_of_each(sequence, hashes, cached):
            return True
        if self.main.used:
            return False
        # Waiting would free nothing. Its cached blocks may be spread over too many slabs.
        if not self._lend_of_each(sequence, hashes, found=[]):
            raise ValueError(_IMAGE_TOO_LARGE)
        return True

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
        for window in self.windows:
            window.free(sequence)
        if self.states:
            self.states.free(sequence)
        self.main.free(sequence.blocks)
        # New containers, since a step in flight may be reading the old ones.
        sequence.blocks = []
        sequence.window_blocks = {}

    def spoiled_by(self, failed: list[Chunk], running: list[Sequence]) -> list[Sequence]:
        """Those that can't go on from what they have computed, after these chunks have failed."""
        stepped_slots = {chunk.slot for chunk in failed}
        unwritten = _written_by(failed, None)
        in_windows = {each: _written_by(failed, each.window) for each in self.windows}

        def can_go_on(sequence: Sequence) -> bool:
            if sequence.state_slots and sequence.state_slots.own in stepped_slots:
                return False
            whole = sequence.computed // BLOCK_SIZE
            for window, blocks in in_windows.items():
                first = first_block_seen(sequence.computed, window.window)
                if first < sequence.window_starts[window.window]:
                    return False
                if not blocks.isdisjoint(sequence.window_blocks[window.window][first:whole]):
                    return False
            return unwritten.isdisjoint(sequence.blocks[:whole])

        return [sequence for sequence in running if not can_go_on(sequence)]

    def take_spare(self) -> Spare | None:
        taken = self._take({pool: Loan([], 1) for pool in self.all})
        if not taken:
            return None
        return Spare(
            taken[self.main],
            {each.window: taken[each.pool] for each in self.windows},
            taken[self.states.pool] if self.states else [],
        )

    def free_spare(self, spare: Spare) -> None:
        self.main.free(spare.blocks)
        for each in self.windows:
            each.pool.free(spare.window_blocks[each.window])
        if self.states:
            self.states.pool.free(spare.slots)

    def _take(
        self, loans: dict[BlockPool, Loan], leave: int = 0
    ) -> dict[BlockPool, list[int]] | None:
        """All of them, or nothing. `leave` is in slabs."""
        if self.slabs:
            return self.slabs.lend({pool: loans[pool] for pool in self._sharing}, leave)
        if not all(pool.can_take(*loan) for pool, loan in loans.items()):
            return None
        return {pool: pool.take(*loan) or [] for pool, loan in loans.items()}

    def _lend_of_each(self, sequence: Sequence, hashes: list[bytes], found: list[int]) -> bool:
        """`found` is the main pool's part of the prefix."""
        hit = self._longest_hit(hashes, len(found))
        # A hand-off brings the windows and the state along with the last block.
        pulls = bool(sequence.pull_url) and hit < len(hashes)
        start = len(hashes) if pulls else hit
        cached = found[: start - 1 if pulls else start]
        known = [] if pulls else hashes[:start]
        sequence.reuse_points = _reuse_points(sequence, start, len(found))

        loans = {self.main: Loan(cached, blocks_for(len(sequence.tokens)) - len(cached))}
        for window in self.windows:
            first = window.first_seen(start)
            end = _end_of_first_loan(sequence, window, start)
            in_window = window.pool.lookup(known[first:])
            loans[window.pool] = Loan(in_window, end - first - len(in_window))
        states = self.states
        if states:
            loans[states.pool] = states.loan(sequence, start, states.pool.lookup(known[-1:]))
        # If running sequences had every slab, no copy of a state could be kept.
        leave = self.slabs.scarce_below if self.slabs and states and self.main.used else 0
        taken = self._take(loans, leave)
        if not taken:
            return False

        _lend_main(sequence, taken[self.main], len(cached))
        for window in self.windows:
            window.lend(sequence, window.first_seen(start), taken[window.pool])
        if states:
            states.lend(sequence, start, loans[states.pool], taken[states.pool])
        return True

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


def _lend_main(sequence: Sequence, blocks: list[int], cached: int) -> None:
    sequence.blocks = blocks
    sequence.published = cached
    sequence.computed = cached * BLOCK_SIZE


def _written_by(chunks: list[Chunk], window: int | None) -> set[int]:
    return {
        block
        for chunk in chunks
        for block in chunk.blocks_of(window)[chunk.start // BLOCK_SIZE : blocks_for(chunk.end)]
    }


def _shortest_end(sequence: Sequence, start: int) -> int:
    run = sequence.run_across(start + 1)
    return run.stop if run else start + 1


def _end_of_first_loan(sequence: Sequence, window: WindowBlocks, start: int) -> int:
    """A newcomer takes a window's and an image's worth, so that it starts only if it can go on."""
    length = blocks_for(len(sequence.tokens))
    runs = [len(run) for image in sequence.images for run in image.both_ways]
    span = window_span(window.window) + blocks_for(max(runs, default=0))
    if min(length, span) > window.pool.size:
        raise ValueError(_IMAGE_TOO_LARGE)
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
