"""What a model needs of memory, and how a budget is divided between its pools."""

from bisect import bisect_right
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from engine_worker.scheduling.slab_layout import SlabLayout, Stack, lay_out
from engine_worker.scheduling.step import BLOCK_SIZE, blocks_for

# A running sequence has a slot, and leaves up to three copies of its state for later prompts.
_SLOTS_PER_SEQUENCE = 4
# A sequence that is handed off, and starts from a copy, holds three at once.
_FEWEST_SLOTS = 3
# Blocks that take no bytes still cost the prefix cache an entry each.
_MOST_EMPTY_BLOCKS = 1 << 18
# With fewer, the slabs that are partly used waste about as much as a fixed division does.
_FEWEST_SLABS = 32
# Beside the longest context, a window has these too, or else a sixteenth of the memory. Without
# them, that prefill would crawl.
_CHUNK_BLOCKS = 32


@dataclass(frozen=True, slots=True)
class MemoryNeeds:
    """Each size is in bytes, and is the sum over all the layers of one kind."""

    block_bytes: int  # of the layers that attend to the whole context; 0 if there are none
    window_bytes: Mapping[int, int] = field(default_factory=dict)  # of a block, by window
    state_bytes: int = 0  # of one sequence's recurrent state
    # If it has just two pools, and those can lie over each other: the main one's, and the other's.
    stacks: tuple[Stack, Stack] | None = None

    @property
    def bytes_per_token(self) -> int:
        """While a sequence is shorter than every window."""
        return (self.block_bytes + sum(self.window_bytes.values())) // BLOCK_SIZE


@dataclass(frozen=True, slots=True)
class MemoryPlan:
    """The size of each pool. Each numbers its own blocks or slots from 0."""

    blocks: int  # lent even if no layer attends to the whole context, and they take no bytes
    window_blocks: Mapping[int, int] = field(default_factory=dict)  # by window
    slots: int = 0  # for recurrent states
    # Of the main pool and the one other, if they share their memory. Each size is then what that
    # pool has while the other has nothing.
    sharing: tuple[SlabLayout, SlabLayout] | tuple[()] = ()

    def size(self, needs: MemoryNeeds) -> int:
        """In bytes."""
        windows = sum(self.window_blocks[each] * size for each, size in needs.window_bytes.items())
        main = 0 if self.sharing else self.blocks * needs.block_bytes
        return main + windows + self.slots * needs.state_bytes

    @property
    def longest_context(self) -> int:
        """The most tokens that one sequence can have."""
        if 0 < self.slots < _FEWEST_SLOTS:
            return 0
        if self.sharing:
            main, other = self.sharing
            left = main.slabs - other.slabs_for(_FEWEST_SLOTS)
            for window in self.window_blocks:
                for_chunks = min(other.slabs_for(_CHUNK_BLOCKS), main.slabs // 16)
                left = main.slabs - other.slabs_for(window_span(window)) - for_chunks
            return max(0, left) * main.per_slab * BLOCK_SIZE
        windows = self.window_blocks.items()
        too_small = [blocks for window, blocks in windows if blocks < window_span(window)]
        return min([self.blocks, *too_small]) * BLOCK_SIZE

    def most_running(self, max_num_seqs: int) -> int:
        """Half of the slots are left for copies, without which no prefix could be reused."""
        return min(max_num_seqs, self.slots // 2) if self.slots else max_num_seqs

    def tokens_that_fit(self, context: int) -> int:
        """At once, in sequences of this length."""
        limits = [self.blocks * BLOCK_SIZE]
        for window, blocks in self.window_blocks.items():
            limits.append(context * blocks // min(window_span(window), blocks_for(context)))
        if self.sharing:
            # Each limit so far is that of a pool with all the memory.
            other = context * self.slots if self.slots else limits[1]
            limits.append(limits[0] * other // (limits[0] + other))
        if self.slots:
            limits.append(context * self.most_running(self.slots))
        return min(limits)


def window_span(window: int) -> int:
    """The most blocks of a window that a sequence needs in order to go on.

    A window may begin within a block, and a prompt to hand off keeps one more.
    """
    return blocks_for(window) + 2


def least_plan(needs: MemoryNeeds, context: int) -> MemoryPlan:
    """What one sequence of this length needs."""
    blocks = blocks_for(context)
    windows = {window: min(blocks, window_span(window)) for window in needs.window_bytes}
    return MemoryPlan(blocks, windows, _FEWEST_SLOTS if needs.state_bytes else 0)


def largest_plan(needs: MemoryNeeds, context: int, sequences: int, step_tokens: int) -> MemoryPlan:
    """What this many sequences of this length can use."""
    blocks = sequences * blocks_for(context)
    # Each keeps a second window in the cache: the one at the end of its prompt.
    windows = {
        window: min(blocks, 2 * sequences * window_span(window) + blocks_for(step_tokens))
        for window in needs.window_bytes
    }
    slots = _SLOTS_PER_SEQUENCE * sequences if needs.state_bytes else 0
    return MemoryPlan(blocks, windows, slots)


def plan_memory(
    needs: MemoryNeeds, budget: int, context: int, sequences: int, step_tokens: int
) -> MemoryPlan:
    """Divide `budget` bytes. If they are too few for any sequence, `longest_context` is 0."""
    largest = largest_plan(needs, context, sequences, step_tokens)
    fixed = _fixed_plan(needs, budget, context, largest)
    if budget >= largest.size(needs):
        return fixed  # no pool can run short
    shared = _shared_plan(needs, budget)
    if shared and shared.longest_context >= min(context, fixed.longest_context):
        return shared
    return fixed


def _shared_plan(needs: MemoryNeeds, budget: int) -> MemoryPlan | None:
    if not needs.stacks:
        return None
    main_stack, other_stack = needs.stacks
    other_bytes = needs.state_bytes + sum(needs.window_bytes.values())
    slabs = budget // (lay_out(other_stack, main_stack, 1).per_slab * other_bytes)
    if slabs < _FEWEST_SLABS:
        return None
    main = lay_out(main_stack, other_stack, slabs)
    other = lay_out(other_stack, main_stack, slabs)
    windows = dict.fromkeys(needs.window_bytes, other.blocks)
    return MemoryPlan(main.blocks, windows, 0 if windows else other.blocks, (main, other))


def _fixed_plan(needs: MemoryNeeds, budget: int, context: int, largest: MemoryPlan) -> MemoryPlan:
    slots = 0
    if needs.state_bytes:
        # States get half. They get less if a whole context needs that, and more if KV can't use it.
        least_kv = replace(least_plan(needs, context), slots=0).size(needs)
        most_kv = replace(largest, slots=0).size(needs)
        for_kv = min(max(budget // 2, least_kv), budget * 3 // 4, most_kv)
        slots = min(largest.slots, max(_FEWEST_SLOTS, (budget - for_kv) // needs.state_bytes))
        budget -= slots * needs.state_bytes
    if budget < 0:
        return MemoryPlan(0, dict.fromkeys(needs.window_bytes, 0), slots)

    windows = _window_blocks(needs, budget, context, largest)
    left = budget - MemoryPlan(0, windows).size(needs)
    if needs.block_bytes:
        return MemoryPlan(left // needs.block_bytes, windows, slots)
    return MemoryPlan(max(blocks_for(context), _MOST_EMPTY_BLOCKS), windows, slots)


def _window_blocks(
    needs: MemoryNeeds, budget: int, context: int, largest: MemoryPlan
) -> dict[int, int]:
    """Short sequences need as many blocks of each kind, and long ones far more of the whole kind.

    So the pools are alike, except that up to half of the budget is kept for one whole context.
    """
    if not needs.window_bytes:
        return {}
    kept_blocks = min(blocks_for(context), budget // 2 // (needs.block_bytes or 1))

    def windows_of(blocks: int) -> dict[int, int]:
        if not needs.block_bytes:  # no other pool could use what is left
            return dict.fromkeys(needs.window_bytes, blocks)
        return {window: min(blocks, most) for window, most in largest.window_blocks.items()}

    def most_that_fit(whole_blocks: int) -> int:
        def size(blocks: int) -> int:
            return MemoryPlan(max(blocks, whole_blocks), windows_of(blocks)).size(needs)

        return bisect_right(range(1, budget + 1), budget, key=size)

    # A window that doesn't fit would limit the context more than a smaller whole pool does.
    widest = window_span(max(needs.window_bytes))
    return windows_of(max(most_that_fit(kept_blocks), min(widest, most_that_fit(0))))
