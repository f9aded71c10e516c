"""Top-k and top-p thresholds with no sort, and no result that the host must wait for.

Probabilities are ordered as their bit patterns are, so a threshold is found two bits at a time: each
pass over a row measures what three candidate thresholds would keep.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor


def find_cutoffs(probabilities: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    """As `cutoffs.find_cutoffs`."""
    rows, vocabulary = probabilities.shape
    found = torch.empty(rows, dtype=torch.float32, device=probabilities.device)
    span = min(8192, triton.next_power_of_2(vocabulary))
    _find_cutoffs[(rows,)](probabilities, top_k, top_p, found, vocabulary, span, num_warps=16)
    return found


@triton.jit
def _find_cutoffs(
    probabilities: tl.tensor,
    top_k: tl.tensor,
    top_p: tl.tensor,
    found: tl.tensor,
    VOCABULARY: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    index = tl.program_id(0)
    row = probabilities + index.to(tl.int64) * VOCABULARY
    k = tl.load(top_k + index)
    p = tl.load(top_p + index)
    cutoff = tl.zeros([], tl.float32)
    if k < VOCABULARY:
        cutoff = _highest_that_keeps(row, k.to(tl.float32), True, VOCABULARY, SPAN)
    if p < 1:
        left = tl.zeros([SPAN], tl.float32)
        for start in range(0, VOCABULARY, SPAN):
            at = start + tl.arange(0, SPAN)
            values = tl.load(row + at, at < VOCABULARY, other=0.0)
            left += tl.where(values >= cutoff, values, 0.0)
        # Above zero, so that the likeliest token always stays.
        target = tl.maximum(p * tl.sum(left, 0), 1e-30)
        cutoff = tl.maximum(cutoff, _highest_that_keeps(row, target, False, VOCABULARY, SPAN))
    tl.store(found + index, cutoff)


@triton.jit
def _highest_that_keeps(
    row: tl.tensor,
    target: tl.tensor,
    COUNT: tl.constexpr,
    VOCABULARY: tl.constexpr,
    SPAN: tl.constexpr,
) -> tl.tensor:
    """The highest threshold that keeps `target`: a number of tokens with COUNT, otherwise a mass."""
    threshold = tl.zeros([], tl.int32)
    stride = tl.full([], 1 << 28, tl.int32)  # the pattern of 1.0 has 30 bits
    for _ in range(15):
        low = tl.zeros([SPAN], tl.float32)
        middle = tl.zeros([SPAN], tl.float32)
        high = tl.zeros([SPAN], tl.float32)
        for start in range(0, VOCABULARY, SPAN):
            at = start + tl.arange(0, SPAN)
            values = tl.load(row + at, at < VOCABULARY, other=0.0)
            above = values.to(tl.int32, bitcast=True) - threshold
            if COUNT:
                values = tl.full([SPAN], 1.0, tl.float32)
            low += tl.where(above >= stride, values, 0.0)
            middle += tl.where(above >= 2 * stride, values, 0.0)
            high += tl.where(above >= 3 * stride, values, 0.0)
        passed = (tl.sum(low, 0) >= target).to(tl.int32) + (tl.sum(middle, 0) >= target).to(
            tl.int32
        )
        threshold += (passed + (tl.sum(high, 0) >= target).to(tl.int32)) * stride
        stride //= 4
    return threshold.to(tl.float32, bitcast=True)
