"""Top-k and top-p as one threshold per row.

Sorting the whole vocabulary is slow, and the threshold is usually among the likeliest few tokens.
So the search starts with those, and widens only for the rows that need more.
"""

import numpy as np
import torch
from torch import Tensor

_FIRST_WIDTH = 256


def find_cutoffs(probabilities: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    """The smallest probability that each row keeps, as [rows]. Tokens that tie with it stay.

    `top_k` is at most the vocabulary's size, and is off at that size. `top_p` is off at 1, and is a
    share of the mass that top-k has kept.
    """
    vocab_size = probabilities.shape[1]
    cutoffs = probabilities.new_zeros(len(probabilities))
    is_filtered = (top_k < vocab_size) | (top_p < 1)
    rows = is_filtered.nonzero()[:, 0]
    width = _FIRST_WIDTH
    while len(rows):
        width = min(width, vocab_size)
        found, certain = _among_likeliest(probabilities[rows], top_k[rows], top_p[rows], width)
        cutoffs[rows] = found
        rows = rows[~certain]
        width *= 16
    return cutoffs


def _among_likeliest(
    probabilities: Tensor, top_k: Tensor, top_p: Tensor, width: int
) -> tuple[Tensor, Tensor]:
    """Each row's cutoff if it is among the `width` likeliest tokens, and whether it is."""
    vocab_size = probabilities.shape[1]
    likeliest = _largest(probabilities, width)  # [rows, width], in descending order

    top_k_fits = top_k <= width
    kth_largest = likeliest.gather(1, top_k.clamp(max=width)[:, None] - 1)
    top_k_cutoff = kth_largest.where(top_k_fits[:, None], 0)  # [rows, 1]

    kept_mass = _row_sums(probabilities.where(probabilities >= top_k_cutoff, 0))
    target_mass = top_p[:, None] * kept_mass
    # The index of the token that reaches the target, or `width` if none of these does.
    last_index = (likeliest.cumsum(1) < target_mass).sum(1, keepdim=True)
    last_probability = likeliest.gather(1, last_index.clamp(max=width - 1))
    top_p_cutoff = last_probability.where(top_p[:, None] < 1, 0)  # [rows, 1]

    # If top-k is on but reaches past these tokens, the mass that it keeps is unknown. Then the
    # cutoff for top-p can't be trusted either.
    top_p_alone_fits = (top_k == vocab_size) & (last_index[:, 0] < width)
    certain = top_k_fits | top_p_alone_fits | (width == vocab_size)
    return torch.maximum(top_k_cutoff, top_p_cutoff)[:, 0], certain


def _row_sums(rows: Tensor) -> Tensor:
    if rows.is_cuda:
        return rows.sum(1, keepdim=True)
    # Torch would share a lone row among its threads, and so round it differently than in a batch.
    return torch.from_numpy(rows.numpy().sum(1, keepdims=True))


def _largest(rows: Tensor, count: int) -> Tensor:
    if rows.is_cuda:
        return rows.topk(count).values
    # Numpy's selection and sort are vectorised, and torch's for the CPU are not.
    unordered = np.partition(rows.numpy(), -count)[:, -count:]
    return torch.from_numpy(np.sort(unordered)).flip(1)
