"""Top-k and top-p as one threshold per row, found among a few candidates where that is possible."""

import numpy as np
import torch
from torch import Tensor

_CANDIDATES = 256


def find_cutoffs(probabilities: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    """The smallest probability that each row keeps, as [rows]. Tokens that tie with it stay.

    `top_k` is at most the vocabulary's size, which turns it off, as 1 does `top_p`. Top-p measures the
    mass that top-k has left.
    """
    vocabulary = probabilities.shape[1]
    cutoffs = probabilities.new_zeros(len(probabilities))
    rows = ((top_k < vocabulary) | (top_p < 1)).nonzero()[:, 0]
    width = _CANDIDATES
    while len(rows):
        width = min(width, vocabulary)
        found, certain = _among_likeliest(probabilities[rows], top_k[rows], top_p[rows], width)
        cutoffs[rows] = found
        rows = rows[~certain]
        width *= 16
    return cutoffs


def _among_likeliest(
    probabilities: Tensor, top_k: Tensor, top_p: Tensor, width: int
) -> tuple[Tensor, Tensor]:
    """Each row's cutoff if it is among the `width` likeliest tokens, and whether it is."""
    vocabulary = probabilities.shape[1]
    likeliest = _largest(probabilities, width)
    kth = likeliest.gather(1, top_k.clamp(max=width)[:, None] - 1)
    floor = kth.where((top_k <= width)[:, None], 0)
    target = top_p[:, None] * probabilities.where(probabilities >= floor, 0).sum(1, keepdim=True)
    last = (likeliest.cumsum(1) < target).sum(1, keepdim=True)
    nucleus = likeliest.gather(1, last.clamp(max=width - 1)).where(top_p[:, None] < 1, 0)
    certain = (
        (top_k <= width) | ((top_k == vocabulary) & (last[:, 0] < width)) | (width == vocabulary)
    )
    return torch.maximum(floor, nucleus)[:, 0], certain


def _largest(rows: Tensor, count: int) -> Tensor:
    if rows.is_cuda:
        return rows.topk(count).values
    # Numpy's selection and sort are vectorised, and torch's for the CPU are not.
    unordered = np.partition(rows.numpy(), -count)[:, -count:]
    return torch.from_numpy(np.sort(unordered)).flip(1)
