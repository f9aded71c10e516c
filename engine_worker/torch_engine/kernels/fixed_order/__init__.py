"""The Triton kernels of `--deterministic`, whose sums have one order whatever the batch.

The norms, RoPE, the activation, top-k and top-p need none here. Their usual kernels give each row
programs of its own, which know nothing of the batch.
"""
