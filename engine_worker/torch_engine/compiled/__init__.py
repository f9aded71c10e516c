"""The CPU's kernels, which Numba compiles for the processor at hand.

A result's bits depend only on its own inputs: not on the batch, the threads or the width of the
processor's vectors. For that, every sum is taken in an order that the code spells out. A vector's
lanes hold different results, except in `total`, which has 16 lanes on any processor.

Compiled code works on bare pointers, and checks no bounds. Importing this package takes about
100 MB, so only a worker on the CPU does.
"""
