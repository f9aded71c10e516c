"""Random draws that are a pure function of (seed, choice, position).

A draw is a race: each candidate's probability is divided by an exponential variate, and the largest
wins (the Gumbel-max trick). Float noise in the logits changes the winner only in a near tie between
the best two, where inverting the CDF would be upset by the summed error of the whole vocabulary.
Groups of tokens race first and then the winner's tokens, which needs few random numbers.
"""

import numpy as np
import numpy.typing as npt
import torch
import torch.nn.functional as F
from torch import Tensor

from engine_worker.engines.torch.transfer import upload
from engine_worker.scheduling.step import Chunk

_GROUP = 256
_Words = npt.NDArray[np.uint64]
_GOLDEN = np.uint64(0x9E37_79B9_7F4A_7C15)


def draw(weights: Tensor, chunks: list[Chunk]) -> Tensor:
    """One token per row of `weights`, which are probabilities up to a factor."""
    if padding := -weights.shape[1] % _GROUP:
        weights = F.pad(weights, (0, padding))
    groups = weights.view(len(chunks), -1, _GROUP)
    variates = upload(_exponentials(chunks, _GROUP + groups.shape[1]), weights.device)
    group = (groups.sum(2) / variates[:, _GROUP:]).argmax(1)
    members = groups[torch.arange(len(chunks), device=weights.device), group]
    return group * _GROUP + (members / variates[:, :_GROUP]).argmax(1)


def _exponentials(chunks: list[Chunk], count: int) -> npt.NDArray[np.float32]:
    """[chunks, count], each positive and finite."""
    keys = np.zeros(len(chunks), np.uint64)
    for words in zip(
        *((chunk.sampling.seed % 2**64, chunk.choice, chunk.end) for chunk in chunks), strict=True
    ):
        keys = _mix((keys ^ np.array(words, np.uint64)) + _GOLDEN)
    bits = _mix(keys[:, None] + np.arange(1, count + 1, dtype=np.uint64) * _GOLDEN)
    uniform = ((bits >> np.uint64(12)).view(np.int64) + 0.5) * 2.0**-52
    return (-np.log(uniform)).astype(np.float32)


def _mix(words: _Words) -> _Words:
    """SplitMix64's output function, in place."""
    words ^= words >> np.uint64(30)
    words *= np.uint64(0xBF58_476D_1CE4_E5B9)
    words ^= words >> np.uint64(27)
    words *= np.uint64(0x94D0_49BB_1331_11EB)
    words ^= words >> np.uint64(31)
    return words
