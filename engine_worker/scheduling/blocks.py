"""The pool of KV blocks, and the prefix cache that lives in those that nobody holds."""

from collections import OrderedDict


class BlockPool:
    """Every operation costs the same whatever the pool's size, but for clearing the cache."""

    def __init__(self, size: int) -> None:
        self.size = size
        # Bumped when the cache is cleared. KV that began in an earlier era must not enter it.
        self.cache_epoch = 0
        self._holders: dict[int, int] = {}
        self._never_used = 0
        self._blank: list[int] = []
        self._idle: OrderedDict[int, None] = (
            OrderedDict()
        )  # cached and unheld, the next to evict first
        self._block_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    @property
    def used(self) -> int:
        """Blocks held by sequences, as opposed to merely cached."""
        return len(self._holders)

    def lookup(self, hashes: list[bytes]) -> list[int]:
        """The cached blocks of the longest prefix."""
        blocks = []
        for prefix in hashes:
            if (block := self._block_of.get(prefix)) is None:
                break
            blocks.append(block)
        return blocks

    def take(self, cached: list[int], fresh: int) -> list[int] | None:
        """Hold the `cached` blocks and `fresh` more, or nothing at all."""
        if fresh + sum(block not in self._holders for block in cached) > self.size - self.used:
            return None
        for block in cached:
            self._idle.pop(block, None)
            self._holders[block] = self._holders.get(block, 0) + 1
        return cached + [self._take_one() for _ in range(fresh)]

    def release(self, blocks: list[int]) -> None:
        # Tail first, so that a prefix outlives what extends it.
        for block in reversed(blocks):
            self._holders[block] -= 1
            if not self._holders[block]:
                del self._holders[block]
                if block in self._hash_of:
                    self._idle[block] = None
                else:
                    self._blank.append(block)

    def publish(self, block: int, prefix: bytes) -> None:
        if prefix not in self._block_of:
            self._block_of[prefix], self._hash_of[block] = block, prefix

    def unpublish(self, blocks: list[int]) -> None:
        """For blocks that are still held."""
        for block in blocks:
            if prefix := self._hash_of.pop(block, None):
                del self._block_of[prefix]

    def clear_cache(self) -> None:
        self.cache_epoch += 1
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
