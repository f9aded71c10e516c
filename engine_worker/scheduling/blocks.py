"""A pool of KV blocks or of slots, and the prefix cache that lives in those that nobody holds."""

from collections import OrderedDict
from typing import NamedTuple


class Loan(NamedTuple):
    """What a newcomer asks of one pool."""

    cached: list[int]
    fresh: int


class BlockPool:
    """Every operation but clearing the cache costs the same, whatever the pool's size."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._holders: dict[int, int] = {}  # how many sequences hold each block
        self._never_used = 0  # the first such block
        self._blank: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()  # cached and unheld, the oldest first
        self._block_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    @property
    def used(self) -> int:
        """Blocks held by sequences, as opposed to merely cached."""
        return len(self._holders)

    @property
    def available(self) -> int:
        return self.size - len(self._holders)

    def __contains__(self, prefix: bytes) -> bool:
        return prefix in self._block_of

    def lookup(self, hashes: list[bytes]) -> list[int]:
        """The cached blocks of the longest prefix."""
        blocks = []
        for prefix in hashes:
            if prefix not in self._block_of:
                break
            blocks.append(self._block_of[prefix])
        return blocks

    def can_take(self, cached: list[int], fresh: int) -> bool:
        return fresh + sum(block not in self._holders for block in cached) <= self.available

    def take(self, cached: list[int], fresh: int) -> list[int] | None:
        """Hold the `cached` blocks and `fresh` more, or nothing at all."""
        if not self.can_take(cached, fresh):
            return None
        for block in cached:
            self._idle.pop(block, None)
            self._holders[block] = self._holders.get(block, 0) + 1
        return cached + [self._take_one() for _ in range(fresh)]

    def free(self, blocks: list[int], *, evict_first: bool = False) -> None:
        # A block is useless without those before it, so the last is the first to be evicted.
        for block in reversed(blocks):
            self._holders[block] -= 1
            if self._holders[block]:
                continue
            del self._holders[block]
            if block in self._hash_of:
                self._idle[block] = None
                if evict_first:
                    self._idle.move_to_end(block, last=False)
            else:
                self._blank.append(block)

    def publish(self, block: int, prefix: bytes) -> None:
        """Enter a full block in the cache. It replaces an idle twin, which is nearer eviction."""
        if prefix in self._block_of and self._block_of[prefix] not in self._holders:
            self.discard(prefix)
        if prefix not in self._block_of:
            self._block_of[prefix] = block
            self._hash_of[block] = prefix

    def discard(self, prefix: bytes) -> None:
        """Take a prefix out of the cache, if it is there."""
        if prefix not in self._block_of:
            return
        block = self._block_of.pop(prefix)
        del self._hash_of[block]
        if block in self._idle:
            del self._idle[block]
            self._blank.append(block)

    def clear_cache(self) -> None:
        self._blank.extend(self._idle)
        self._idle.clear()
        self._block_of.clear()
        self._hash_of.clear()

    def _take_one(self) -> int:
        if self._blank:
            block = self._blank.pop()
        elif self._never_used < self.size:
            block = self._never_used
            self._never_used += 1
        else:
            block, _ = self._idle.popitem(last=False)
            del self._block_of[self._hash_of.pop(block)]
        self._holders[block] = 1
        return block
