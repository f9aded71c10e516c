"""The sampler's operators that take a whole row at once. A path may bring kernels for them."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from engine_worker.torch_engine.sampling.cutoffs import find_cutoffs


class Reductions(NamedTuple):
    maxima: Callable[[Tensor], Tensor]  # NaN for a row that has one
    argmax: Callable[[Tensor], Tensor]  # the first, of those that tie
    # From a flat tensor, and the most of its values that may be nonzero, to the indices of those.
    # Zeros may follow them.
    nonzero: Callable[[Tensor, int], Tensor]
    softmax: Callable[[Tensor], Tensor]
    log_softmax: Callable[[Tensor], Tensor]
    # From [rows, groups, the size of a group] to [rows, groups].
    sum_groups: Callable[[Tensor], Tensor]
    # From logprobs, and how many of them each row asks for, to the largest and their tokens. Those
    # have as many columns as any row asks for.
    likeliest: Callable[[Tensor, list[int]], tuple[Tensor, Tensor]]
    # From probabilities, top-k and top-p to the smallest probability that each row keeps.
    find_cutoffs: Callable[[Tensor, Tensor, Tensor], Tensor]


def _likeliest(logprobs: Tensor, counts: list[int]) -> tuple[Tensor, Tensor]:
    most = min(max(counts), logprobs.shape[1])
    top_logprobs, top_tokens = logprobs.topk(most)
    if not logprobs.is_cuda:
        # The order of tied tokens depends on the count, and a row's mustn't depend on another's.
        for row, count in enumerate(counts):
            if 0 < count < most:
                top_tokens[row, :count] = logprobs[row].topk(count).indices
    return top_logprobs, top_tokens


PLAIN_REDUCTIONS = Reductions(
    maxima=lambda rows: rows.amax(1),
    argmax=lambda rows: rows.max(1).indices,
    # With a size, it needn't wait for the device.
    nonzero=lambda values, most: values.nonzero_static(size=most, fill_value=0)[:, 0],
    softmax=lambda logits: logits.softmax(1),
    log_softmax=lambda logits: logits.log_softmax(1),
    sum_groups=lambda groups: groups.sum(2),
    likeliest=_likeliest,
    find_cutoffs=find_cutoffs,
)

# Numpy's searches are vectorised, and torch's for the CPU are not.
CPU_REDUCTIONS = PLAIN_REDUCTIONS._replace(
    maxima=lambda rows: torch.from_numpy(rows.numpy().max(1)),
    argmax=lambda rows: torch.from_numpy(rows.numpy().argmax(1)),
    nonzero=lambda values, most: torch.from_numpy(np.flatnonzero(values.numpy() != 0)),
)
