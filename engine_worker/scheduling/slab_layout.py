"""How two pools lie over the same memory, while each layer's part of each stays one plain tensor.

The memory is cut into equal stripes, so that a layer of either pool is a whole number of them. A
slab is the same small part of every stripe. So it has whole blocks of one pool, in all of its
layers, or else whole blocks of the other. A slot counts as a block here.

With one layer in the first pool and two in the second, three slabs are:

    first pool    | 0 1 2   3 4 5 |    slab 0 has blocks 0 and 3
    second pool   | 0 1 2 | 0 1 2 |    slab 0 has block 0
"""

from math import lcm
from typing import NamedTuple


class Stack(NamedTuple):
    """A pool's tensor of [layers, blocks, ...]."""

    layers: int
    block_bytes: int  # in one layer


class SlabLayout(NamedTuple):
    """Which of one pool's blocks are in which slab."""

    slabs: int
    stripes: int  # in one layer
    run: int  # the consecutive blocks that a slab has in each stripe

    @property
    def per_slab(self) -> int:
        return self.stripes * self.run

    @property
    def blocks(self) -> int:
        return self.slabs * self.per_slab

    def blocks_in(self, slab: int) -> list[int]:
        firsts = range(slab * self.run, self.blocks, self.slabs * self.run)
        return [first + offset for first in firsts for offset in range(self.run)]

    def slab_of(self, block: int) -> int:
        return block // self.run % self.slabs

    def slabs_for(self, blocks: int) -> int:
        return -(-blocks // self.per_slab)


def lay_out(stack: Stack, other: Stack, slabs: int) -> SlabLayout:
    """Of `stack`, with the smallest slabs that suit both."""
    stripes = lcm(stack.layers, other.layers) // stack.layers
    run = lcm(stack.block_bytes, other.block_bytes) // stack.block_bytes
    return SlabLayout(slabs, stripes, run)
