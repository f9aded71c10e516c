"""Two pools over the same memory."""

import random
from collections import Counter

import pytest

from engine_worker.scheduling.blocks import Loan
from engine_worker.scheduling.pools import Pools
from tests.support.toy_engine import shared_plan


def assert_slabs_are_conserved(pools):
    slabs = pools.slabs
    busy = [slab for pool in pools.all for slab in pool._busy]
    assert sorted([*busy, *slabs.idle, *slabs.empty]) == list(range(slabs.count))
    for pool in pools.all:
        layout = pool._layout
        assert Counter(map(layout.slab_of, pool._holders)) == pool._busy
        in_busy_slabs = [block for slab in pool._busy for block in layout.blocks_in(slab)]
        assert sorted([*pool._holders, *pool._idle, *pool._vacant]) == sorted(in_busy_slabs)
        idle = {slab for slab, owner in slabs.idle.items() if owner is pool}
        assert set(map(layout.slab_of, pool._hash_of)) - set(pool._busy) == idle


@pytest.mark.parametrize("seed", range(3))
def test_loans_that_are_granted_keep_their_cached_blocks_and_overlap_no_other(seed):
    rng = random.Random(seed)
    pools = Pools(shared_plan(9, (3, 1), (2, 2), window=20))
    held = []
    for _ in range(400):
        loans = {}
        for pool in pools.all:
            prefixes = rng.sample(list(pool._block_of), min(len(pool._block_of), rng.randrange(3)))
            loans[pool] = Loan(pool.lookup(prefixes), rng.randrange(6))
        hashes = {pool: [pool._hash_of[block] for block in loans[pool].cached] for pool in loans}
        for pool, blocks in (pools.slabs.lend(loans) or {}).items():
            cached, fresh = loans[pool]
            assert pool.lookup(hashes[pool]) == cached and len(set(blocks)) == len(cached) + fresh
            for block in blocks[len(cached) + 1 :]:
                pool.publish(block, bytes([rng.randrange(60)]))
            held.append((pool, blocks))
        while held and rng.random() < 0.55:
            pool, blocks = held.pop(rng.randrange(len(held)))
            pool.free(blocks, evict_first=rng.random() < 0.3)
        if rng.random() < 0.02:
            rng.choice(pools.all).clear_cache()
        assert_slabs_are_conserved(pools)


def test_short_requests_fill_a_slab_of_the_cache_before_they_take_another():
    pools = Pools(shared_plan(4, (1, 1), (10, 1), window=20))
    prefixes = [bytes([number]) for number in range(40)]
    for prefix in prefixes:
        blocks = pools.main.take([], 1)
        pools.main.publish(blocks[0], prefix)
        pools.main.free(blocks)
    assert len(pools.main.lookup(prefixes)) == 40
