"""The slots of recurrent states: one for each running sequence, and copies in the others.

A state can't be cut back, so a prefix is reusable only where a copy was kept. Copies are kept at a
prompt's reuse points, and at each whole block of an answer, where each replaces the one before.
One enters the cache, under the hash of the block at its end, once its step has ended.
"""

from engine_worker.scheduling.blocks import BlockPool, Loan
from engine_worker.scheduling.sequence import Sequence, StateSlots
from engine_worker.scheduling.step import BLOCK_SIZE, Chunk


class States:
    def __init__(self, pool: BlockPool) -> None:
        self.pool = pool

    def shorten(self, hashes: list[bytes], blocks: int) -> int:
        """The most of these blocks that have a copy at their end."""
        while blocks and hashes[blocks - 1] not in self.pool:
            blocks -= 1
        return blocks

    def loan(self, sequence: Sequence, first_block: int, cached: list[int]) -> Loan:
        """Slots to go on from this block. Without a `cached` copy, a hand-off is to bring one."""
        receives = first_block > 0 and not cached
        return Loan(cached, 1 + (receives or _will_give(sequence, first_block)))

    def lend(self, sequence: Sequence, first_block: int, loan: Loan, taken: list[int]) -> None:
        """Give it the slots that have been taken for its loan."""
        due = [point for point in sequence.reuse_points if point > first_block]
        slots = sequence.state_slots = StateSlots(own=taken[-1], held=taken, due=due)
        if first_block:
            slots.restore = taken[0]
        if _will_give(sequence, first_block):
            slots.to_hand_off = taken[-2]
        elif sequence.prefill_only and loan.cached and first_block == sequence.reusable_blocks:
            slots.to_hand_off = self._hold(slots, loan.cached)

    def copies_to_come(self, sequence: Sequence) -> set[bytes]:
        """The prefixes that a running sequence is yet to add to the cache."""
        prefixes = map(sequence.hash_of, _slots(sequence).due)
        return {prefix for prefix in prefixes if prefix not in self.pool}

    def cut(self, sequence: Sequence, end: int) -> int:
        """A copy can be kept only at a chunk's end."""
        for point in _slots(sequence).due:
            if point * BLOCK_SIZE > sequence.computed:
                return min(end, point * BLOCK_SIZE)
        return end

    def direct(self, sequence: Sequence, chunk: Chunk) -> None:
        """Tell a chunk of its slots. A copy for which no slot is free is not kept."""
        slots = _slots(sequence)
        chunk.slot = slots.own
        chunk.restore = slots.restore
        slots.restore = None
        blocks, rest = divmod(chunk.end, BLOCK_SIZE)
        if rest:
            return
        if slots.to_hand_off is not None and blocks == sequence.reusable_blocks:
            chunk.save = self._hold(slots, [slots.to_hand_off])
        elif self.pool.available and (blocks in slots.due or chunk.end >= sequence.prompt_len):
            chunk.save = self._hold(slots, [])

    def complete(self, sequence: Sequence, chunk: Chunk, *, may_publish: bool) -> None:
        slots = _slots(sequence)
        while slots.due and slots.due[0] * BLOCK_SIZE <= chunk.end:
            del slots.due[0]
        if chunk.save is not None and may_publish:
            prefix = sequence.hash_of(chunk.end // BLOCK_SIZE)
            self.pool.publish(chunk.save, prefix)
            if chunk.end >= sequence.prompt_len:
                self.pool.discard(slots.answer_copy)
                slots.answer_copy = prefix
        for slot in (chunk.restore, chunk.save):
            if slot is not None:
                slots.held.remove(slot)
                self.pool.free([slot])

    def publish_received(self, sequence: Sequence) -> None:
        slot = _slots(sequence).restore
        if slot is not None:
            self.pool.publish(slot, sequence.hash_of(sequence.reusable_blocks))

    def free(self, sequence: Sequence) -> None:
        self.pool.free(_slots(sequence).held)
        sequence.state_slots = None

    def _hold(self, slots: StateSlots, known: list[int]) -> int:
        """Hold the `known` slot once more, or else a fresh one."""
        taken = self.pool.take(known, 1 - len(known))
        assert taken
        slots.held += taken
        return taken[0]


def _will_give(sequence: Sequence, first_block: int) -> bool:
    """Whether it is yet to compute a copy for a hand-off."""
    last = sequence.reusable_blocks
    return sequence.prefill_only and last > first_block and last in sequence.reuse_points


def _slots(sequence: Sequence) -> StateSlots:
    assert sequence.state_slots
    return sequence.state_slots
