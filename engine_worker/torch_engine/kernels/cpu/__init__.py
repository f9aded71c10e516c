"""The fast path on the CPU: packed matrices, and attention that reads the pool where it lies."""
