"""Top-k and top-p thresholds with no sort, and no result that the host must wait for.

Probabilities are in the same order as their bit patterns, so a threshold can be found two bits at a
time. Each pass over a row measures what three candidate thresholds would keep.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor


def find_cutoffs(probabilities: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    """As `sampling.cutoffs.find_cutoffs`."""
    rows, vocab_size = probabilities.shape
    cutoffs = torch.empty(rows, dtype=torch.float32, device=probabilities.device)
    _find_cutoffs[(rows,)](
        probabilities=probabilities,
        top_k=top_k,
        top_p=top_p,
        cutoffs=cutoffs,
        VOCAB_SIZE=vocab_size,
        SPAN=min(8192, triton.next_power_of_2(vocab_size)),
        num_warps=16,
    )
    return cutoffs


@triton.jit
def _find_cutoffs(
    probabilities: tl.tensor,  # [rows, VOCAB_SIZE]
    top_k: tl.tensor,
    top_p: tl.tensor,
    cutoffs: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
    SPAN: tl.constexpr,  # tokens per load
) -> None:
    index = tl.program_id(0)
    row = probabilities + index.to(tl.int64) * VOCAB_SIZE
    k = tl.load(top_k + index)
    p = tl.load(top_p + index)
    cutoff = tl.zeros([], tl.float32)
    if k < VOCAB_SIZE:
        cutoff = _highest_threshold(row, k.to(tl.float32), VOCAB_SIZE, SPAN, COUNT=True)
    if p < 1:
        # Top-p is a share of the mass that top-k has kept.
        kept_mass = tl.zeros([SPAN], tl.float32)
        for start in range(0, VOCAB_SIZE, SPAN):
            tokens = start + tl.arange(0, SPAN)
            values = tl.load(row + tokens, tokens < VOCAB_SIZE, other=0.0)
            kept_mass += tl.where(values >= cutoff, values, 0.0)
        # A target of zero would be met by keeping nothing, but the likeliest token must stay.
        target = tl.maximum(p * tl.sum(kept_mass, 0), 1e-30)
        top_p_cutoff = _highest_threshold(row, target, VOCAB_SIZE, SPAN, COUNT=False)
        cutoff = tl.maximum(cutoff, top_p_cutoff)
    tl.store(cutoffs + index, cutoff)


@triton.jit
def _highest_threshold(
    row: tl.tensor,
    target: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
    SPAN: tl.constexpr,
    COUNT: tl.constexpr,
) -> tl.tensor:
    """The highest threshold that keeps `target`: a number of tokens with COUNT, else a mass."""
    threshold = tl.zeros([], tl.int32)
    # The bit pattern of 1.0 has 30 bits, so it takes 15 passes of two bits.
    stride = tl.full([], 1 << 28, tl.int32)
    for _ in range(15):
        # What the candidates one, two and three strides above the threshold would keep.
        low = tl.zeros([SPAN], tl.float32)
        middle = tl.zeros([SPAN], tl.float32)
        high = tl.zeros([SPAN], tl.float32)
        for start in range(0, VOCAB_SIZE, SPAN):
            tokens = start + tl.arange(0, SPAN)
            values = tl.load(row + tokens, tokens < VOCAB_SIZE, other=0.0)
            above = values.to(tl.int32, bitcast=True) - threshold
            if COUNT:
                values = tl.full([SPAN], 1.0, tl.float32)
            low += tl.where(above >= stride, values, 0.0)
            middle += tl.where(above >= 2 * stride, values, 0.0)
            high += tl.where(above >= 3 * stride, values, 0.0)

        # The threshold rises by a stride for each candidate that keeps enough.
        strides = (tl.sum(low, 0) >= target).to(tl.int32)
        strides += (tl.sum(middle, 0) >= target).to(tl.int32)
        strides += (tl.sum(high, 0) >= target).to(tl.int32)
        threshold += strides * stride
        stride //= 4
    return threshold.to(tl.float32, bitcast=True)
