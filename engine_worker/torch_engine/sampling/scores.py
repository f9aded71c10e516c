"""Logprobs, ranks and likeliest alternatives."""

from collections.abc import Sequence

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from engine_worker.torch_engine.sampling.reductions import Reductions
from engine_worker.torch_engine.transfer import download, upload
from tidegate.protocol.sampling import LOGPROB_FLOOR, Score


class Scores:
    """The scores of `tokens` on their way to the host. Read them only after a `Mark.wait`.

    It keeps nothing as wide as the vocabulary, so a long prompt can have many of these at once.
    """

    def __init__(
        self,
        logits: Tensor,
        tokens: Tensor,
        alternatives: list[int],
        reductions: Reductions,
        named_tokens: Sequence[list[int]] = (),
    ) -> None:
        """Each row of `logits` has a token to score, and a number of alternatives to list.

        A row that has `named_tokens` lists those instead.
        """
        self._named_tokens = named_tokens
        self._alternatives = alternatives
        logprobs = reductions.log_softmax(logits)
        token_logprobs = logprobs.gather(1, tokens[:, None])  # [rows, 1]
        top_logprobs, top_tokens = reductions.likeliest(logprobs, alternatives)
        ranks = (logprobs > token_logprobs).sum(1, dtype=torch.int32) + 1

        self._logprobs = download(token_logprobs[:, 0].clamp(min=LOGPROB_FLOOR))
        self._ranks = download(ranks)
        self._top_tokens = download(top_tokens)
        self._top_logprobs = download(top_logprobs.clamp(min=LOGPROB_FLOOR))
        self._named_logprobs = None
        if any(named_tokens):
            named_logprobs = logprobs.gather(1, upload(_padded(named_tokens), logits.device))
            self._named_logprobs = download(named_logprobs.clamp(min=LOGPROB_FLOOR))

    def finite(self) -> list[bool]:
        return self._logprobs.isfinite().tolist()

    def read(self) -> list[Score]:
        rows = zip(
            self._logprobs.tolist(),
            self._ranks.tolist(),
            self._alternatives,
            self._top_tokens.tolist(),
            self._top_logprobs.tolist(),
            strict=True,
        )
        scores: list[Score] = []
        for logprob, rank, count, top_tokens, top_logprobs in rows:
            top = list(zip(top_tokens[:count], top_logprobs, strict=False))
            scores.append((logprob, rank, top))
        if self._named_logprobs is not None:
            for row, logprobs in enumerate(self._named_logprobs.tolist()):
                if self._named_tokens[row]:
                    logprob, rank, _ = scores[row]
                    named = list(zip(self._named_tokens[row], logprobs, strict=False))
                    scores[row] = (logprob, rank, named)
        return scores


def _padded(rows: Sequence[list[int]]) -> npt.NDArray[np.int64]:
    padded = np.zeros((len(rows), max(map(len, rows))), np.int64)
    for index, row in enumerate(rows):
        padded[index, : len(row)] = row
    return padded
