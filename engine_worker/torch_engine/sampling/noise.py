"""Random draws that are a pure function of (seed, choice, position).

The usual way to draw is to invert the cumulative distribution. But logits vary by rounding, and the
errors of the whole vocabulary add up in that sum, so the same seed would often give another token.

Here a draw is a race (the Gumbel-max trick): each candidate's probability is divided by an
exponential variate, and the largest result wins. Rounding changes the winner only when the best two
nearly tie. To need few random numbers, groups of tokens race first, and then the tokens of the
winning group.
"""

import functools
from typing import TypeVar

import numpy as np
import numpy.typing as npt
import torch
import torch.nn.functional as F
from torch import Tensor

from engine_worker.scheduling.step import Chunk
from engine_worker.torch_engine.sampling.reductions import Reductions
from engine_worker.torch_engine.transfer import upload

GROUP_SIZE = 256
# Torch has next to no arithmetic for unsigned words, so these are signed ones with the same bits.
_Words = TypeVar("_Words", npt.NDArray[np.int64], Tensor)
_INCREMENT = 0x9E37_79B9_7F4A_7C15 - 2**64
_FIRST_FACTOR = 0xBF58_476D_1CE4_E5B9 - 2**64
_SECOND_FACTOR = 0x94D0_49BB_1331_11EB - 2**64


def draw(weights: Tensor, chunks: list[Chunk], reductions: Reductions) -> Tensor:
    """One token per row of `weights`, which are probabilities up to a factor."""
    padding = -weights.shape[1] % GROUP_SIZE
    if padding:
        weights = F.pad(weights, (0, padding))
    groups = weights.view(len(chunks), -1, GROUP_SIZE)  # [rows, groups, GROUP_SIZE]

    variates = exponentials(chunks, GROUP_SIZE + groups.shape[1], weights.device)
    member_variates, group_variates = variates.tensor_split([GROUP_SIZE], 1)

    winning_group = (reductions.sum_groups(groups) / group_variates).argmax(1)
    rows = torch.arange(len(chunks), device=weights.device)
    members = groups[rows, winning_group]  # [rows, GROUP_SIZE]
    winning_member = (members / member_variates).argmax(1)
    return winning_member.add_(winning_group, alpha=GROUP_SIZE)


def exponentials(chunks: list[Chunk], count: int, device: torch.device) -> Tensor:
    """[chunks, count], each positive and finite. The host makes only one key for each chunk."""
    # Each key starts a SplitMix64 stream.
    bits = _mix(upload(_keys(chunks)[:, None], device) + _offsets(count, device))
    # A uniform value of 0 or 1 would give an infinite or zero variate. The half rules out both.
    uniform = _shift_right(bits, 12).double().add_(0.5).mul_(2.0**-52)
    return uniform.log_().neg_().float()


@functools.cache
def _offsets(count: int, device: torch.device) -> Tensor:
    return upload(np.arange(1, count + 1, dtype=np.int64) * _INCREMENT, device)


def _keys(chunks: list[Chunk]) -> npt.NDArray[np.int64]:
    seeds = [chunk.sampling.seed % 2**64 for chunk in chunks]
    choices = [chunk.choice for chunk in chunks]
    positions = [chunk.end for chunk in chunks]
    keys = np.zeros(len(chunks), np.int64)
    for words in np.array([seeds, choices, positions], np.uint64).view(np.int64):
        keys = _mix((keys ^ words) + _INCREMENT)
    return keys


def _mix(words: _Words) -> _Words:
    """SplitMix64's output function, in place."""
    words ^= _shift_right(words, 30)
    words *= _FIRST_FACTOR
    words ^= _shift_right(words, 27)
    words *= _SECOND_FACTOR
    words ^= _shift_right(words, 31)
    return words


def _shift_right(words: _Words, bits: int) -> _Words:
    """As for unsigned words, which bring in zeros."""
    return (words >> bits) & ((1 << (64 - bits)) - 1)
