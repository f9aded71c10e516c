"""Logprobs, ranks and likeliest alternatives."""

import torch
from torch import Tensor

from engine_worker.engines.torch.transfer import download
from tidegate.protocol.sampling import LOGPROB_FLOOR, Score


class Scores:
    """The scores of `tokens` on their way to the host. It keeps nothing as wide as the vocabulary."""

    def __init__(self, logits: Tensor, tokens: Tensor, alternatives: list[int]) -> None:
        self._alternatives = alternatives
        logprobs = logits.log_softmax(1)
        own = logprobs.gather(1, tokens[:, None])
        top = logprobs.topk(min(max(alternatives), logits.shape[1]))
        self._own = download(own[:, 0].clamp(min=LOGPROB_FLOOR))
        self._ranks = download((logprobs > own).sum(1, dtype=torch.int32) + 1)
        self._top_tokens = download(top.indices)
        self._top_logprobs = download(top.values.clamp(min=LOGPROB_FLOOR))

    def finite(self) -> list[bool]:
        return self._own.isfinite().tolist()

    def read(self) -> list[Score]:
        columns = (self._own, self._ranks, self._top_tokens, self._top_logprobs)
        rows = zip(self._alternatives, *(column.tolist() for column in columns), strict=True)
        return [
            (own, rank, list(zip(tokens[:count], logprobs, strict=False)))
            for count, own, rank, tokens, logprobs in rows
        ]
