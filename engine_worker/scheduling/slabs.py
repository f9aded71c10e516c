"""Two pools that take their memory from each other as they need it, a slab at a time.

A slab is busy while any of its blocks is held, and then belongs to one pool. Any other slab can go
to either pool, and loses its cached blocks if it does.
"""

from collections import OrderedDict
from collections.abc import Mapping

from engine_worker.scheduling.blocks import BlockPool, Loan
from engine_worker.scheduling.slab_layout import SlabLayout

# With less than one slab in so many left, memory is scarce.
_SCARCE = 8


class Slabs:
    """Those that are not busy."""

    def __init__(self, count: int) -> None:
        self.count = count
        self.empty = list(reversed(range(count)))
        self.idle: OrderedDict[int, SlabPool] = OrderedDict()  # with cached blocks, oldest first

    @property
    def available(self) -> int:
        return len(self.empty) + len(self.idle)

    @property
    def scarce_below(self) -> int:
        return self.count // _SCARCE

    def take_one(self) -> int:
        if not self.empty:
            slab, pool = next(iter(self.idle.items()))
            pool.evict(slab)
        return self.empty.pop()

    def lend(
        self, loans: Mapping["SlabPool", Loan], leave: int = 0
    ) -> dict[BlockPool, list[int]] | None:
        """Make all the loans, or none if fewer than `leave` slabs would be left."""
        needed = sum(pool.slabs_needed(*loan) for pool, loan in loans.items())
        if needed + leave > self.available:
            return None
        # These come first, since either pool's fresh blocks could evict them.
        for pool, loan in loans.items():
            pool.hold_cached(loan.cached)
        to_come = {pool: pool.slabs_needed([], loan.fresh) for pool, loan in loans.items()}
        taken: dict[BlockPool, list[int]] = {}
        for pool, loan in loans.items():
            del to_come[pool]
            taken[pool] = loan.cached + pool.hold_fresh(loan.fresh, leave + sum(to_come.values()))
        return taken


class SlabPool(BlockPool):
    """Its `size` is what it has if the other pool has nothing."""

    def __init__(self, layout: SlabLayout, slabs: Slabs) -> None:
        super().__init__(layout.blocks)
        self._layout = layout
        self._slabs = slabs
        self._busy: dict[int, int] = {}  # how many of each slab's blocks are held
        # The unheld blocks of busy slabs: the blank ones here, and the cached ones in `_idle`.
        self._vacant: dict[int, None] = {}
        self._wanted: set[int] = set()  # slabs with a cached block that isn't to be evicted first
        self._newest: int | None = None  # the slab that it took last

    @property
    def available(self) -> int:
        return (len(self._busy) + self._slabs.available) * self._layout.per_slab - self.used

    def slabs_needed(self, cached: list[int], fresh: int) -> int:
        """The fewest more that must become busy."""
        unheld = [block for block in cached if block not in self._holders]
        revived = {slab for slab in map(self._layout.slab_of, unheld) if slab not in self._busy}
        in_all = self._layout.slabs_for(self.used + len(unheld) + fresh)
        return max(len(revived), in_all - len(self._busy))

    def can_take(self, cached: list[int], fresh: int) -> bool:
        return self.slabs_needed(cached, fresh) <= self._slabs.available

    def take(self, cached: list[int], fresh: int) -> list[int] | None:
        if not self.can_take(cached, fresh):
            return None
        self.hold_cached(cached)
        return cached + self.hold_fresh(fresh)

    def hold_cached(self, blocks: list[int]) -> None:
        for block in blocks:
            self._hold(block)

    def hold_fresh(self, count: int, leave: int = 0) -> list[int]:
        """There must be enough without the last `leave` slabs.

        When memory is scarce it fills its busy slabs, even though that evicts newer blocks. If not,
        a few held blocks in each would keep them all from the other pool.
        """
        blocks = []
        plenty = max(leave, self._slabs.scarce_below)
        for _ in range(count):
            if not self._vacant and self._idle and self._slabs.available <= plenty:
                self.discard(self._hash_of[next(iter(self._idle))])
            if not self._vacant:
                self._make_busy(self._next_slab())
            block, _ = self._vacant.popitem()
            self._hold(block)
            blocks.append(block)
        return blocks

    def free(self, blocks: list[int], *, evict_first: bool = False) -> None:
        for block in reversed(blocks):
            self._holders[block] -= 1
            if self._holders[block]:
                continue
            del self._holders[block]
            slab = self._layout.slab_of(block)
            if block in self._hash_of:
                self._idle[block] = None
                self._idle.move_to_end(block, last=not evict_first)
                if not evict_first:
                    self._wanted.add(slab)
            else:
                self._vacant[block] = None
            self._busy[slab] -= 1
            if not self._busy[slab]:
                self._give_back(slab)

    def discard(self, prefix: bytes) -> None:
        block = self._block_of.pop(prefix, None)
        if block is None:
            return
        del self._hash_of[block]
        slab = self._layout.slab_of(block)
        if block in self._idle:
            del self._idle[block]
            self._vacant[block] = None
        elif slab not in self._busy and not self._count_cached(slab):
            self.evict(slab)

    def clear_cache(self) -> None:
        for slab in [slab for slab, pool in self._slabs.idle.items() if pool is self]:
            self.evict(slab)
        for prefix in list(self._block_of):
            self.discard(prefix)

    def evict(self, slab: int) -> None:
        """Empty one of its idle slabs."""
        for block in self._layout.blocks_in(slab):
            if block in self._hash_of:
                del self._block_of[self._hash_of.pop(block)]
        self._wanted.discard(slab)
        del self._slabs.idle[slab]
        self._slabs.empty.append(slab)

    def _hold(self, block: int) -> None:
        if block not in self._holders:
            slab = self._layout.slab_of(block)
            if slab not in self._busy:
                self._make_busy(slab)
            self._idle.pop(block, None)
            self._busy[slab] += 1
        self._holders[block] = self._holders.get(block, 0) + 1

    def _next_slab(self) -> int:
        """It goes on with its last one, or short requests would take a slab of the cache each."""
        slab = self._newest
        is_idle = slab is not None and self._slabs.idle.get(slab) is self
        if slab is None or not is_idle or self._count_cached(slab) == self._layout.per_slab:
            slab = self._newest = self._slabs.take_one()
        return slab

    def _make_busy(self, slab: int) -> None:
        self._slabs.idle.pop(slab, None)
        self._busy[slab] = 0
        for block in reversed(self._layout.blocks_in(slab)):
            unheld = self._idle if block in self._hash_of else self._vacant
            unheld[block] = None

    def _give_back(self, slab: int) -> None:
        del self._busy[slab]
        for block in self._layout.blocks_in(slab):
            unheld = self._idle if block in self._hash_of else self._vacant
            del unheld[block]
        self._slabs.idle[slab] = self
        if not self._count_cached(slab):
            self.evict(slab)
        elif slab not in self._wanted:
            self._slabs.idle.move_to_end(slab, last=False)

    def _count_cached(self, slab: int) -> int:
        return sum(block in self._hash_of for block in self._layout.blocks_in(slab))
