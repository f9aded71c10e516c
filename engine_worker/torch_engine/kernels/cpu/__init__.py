"""The fast path on the CPU: what a step hands to the kernels in compiled/."""
