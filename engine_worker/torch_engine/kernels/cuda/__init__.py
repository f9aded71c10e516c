"""The fast path on CUDA: Triton kernels, and graphs of them for decoding."""
