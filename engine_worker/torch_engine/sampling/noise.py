"""Random draws that are a pure function of (seed, choice, position).

The usual way to draw is to invert the cumulative distribution. But logits vary by rounding, and the
errors of the whole vocabulary add up in that sum, so the same seed would often give another token.

Here a draw is a race (the Gumbel-max trick): each candidate's probability is divided by an
exponential variate, and the largest result wins. Rounding changes the winner only when the best two
nearly tie. To need few random numbers, groups of tokens race first, and then the tokens of the
winning group.
"""

import numpy as np
import numpy.typing as npt
import torch
import torch.nn.functional as F
from torch import Tensor

from engine_worker.scheduling.step import Chunk
from engine_worker.torch_engine.sampling.reductions import Reductions
from engine_worker.torch_engine.transfer import upload

GROUP_SIZE = 256
_Words = npt.NDArray[np.uint64]
_SPLITMIX_INCREMENT = np.uint64(0x9E37_79B9_7F4A_7C15)


def draw(weights: Tensor, chunks: list[Chunk], reductions: Reductions) -> Tensor:
    """One token per row of `weights`, which are probabilities up to a factor."""
    padding = -weights.shape[1] % GROUP_SIZE
    if padding:
        weights = F.pad(weights, (0, padding))
    groups = weights.view(len(chunks), -1, GROUP_SIZE)  # [rows, groups, GROUP_SIZE]

    variates = upload(_exponentials(chunks, GROUP_SIZE + groups.shape[1]), weights.device)
    member_variates = variates[:, :GROUP_SIZE]
    group_variates = variates[:, GROUP_SIZE:]

    winning_group = (reductions.sum_groups(groups) / group_variates).argmax(1)
    rows = torch.arange(len(chunks), device=weights.device)
    members = groups[rows, winning_group]  # [rows, GROUP_SIZE]
    winning_member = (members / member_variates).argmax(1)
    return winning_group * GROUP_SIZE + winning_member


def _exponentials(chunks: list[Chunk], count: int) -> npt.NDArray[np.float32]:
    """[chunks, count], each positive and finite."""
    seeds = [chunk.sampling.seed % 2**64 for chunk in chunks]
    choices = [chunk.choice for chunk in chunks]
    positions = [chunk.end for chunk in chunks]
    keys = np.zeros(len(chunks), np.uint64)
    for words in (seeds, choices, positions):
        keys = _mix((keys ^ np.array(words, np.uint64)) + _SPLITMIX_INCREMENT)

    # Each key starts a SplitMix64 stream.
    counters = np.arange(1, count + 1, dtype=np.uint64)
    bits = _mix(keys[:, None] + counters * _SPLITMIX_INCREMENT)
    top_52_bits = (bits >> np.uint64(12)).view(np.int64)
    # A uniform value of 0 or 1 would give an infinite or zero variate. The half rules out both.
    uniform = (top_52_bits + 0.5) * 2.0**-52
    return (-np.log(uniform)).astype(np.float32)


def _mix(words: _Words) -> _Words:
    """SplitMix64's output function, in place."""
    words ^= words >> np.uint64(30)
    words *= np.uint64(0xBF58_476D_1CE4_E5B9)
    words ^= words >> np.uint64(27)
    words *= np.uint64(0x94D0_49BB_1331_11EB)
    words ^= words >> np.uint64(31)
    return words
