"""From hidden states to each chunk's result, with one wait for the device.

The order is vLLM's: logit bias, penalties, masks, temperature, min-p, top-k, top-p, the draw.
"""

from collections.abc import Callable
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from engine_worker.engines.torch.batch import scored_tokens
from engine_worker.engines.torch.sampling.adjustments import LARGEST, adjust, adjusts
from engine_worker.engines.torch.sampling.cutoffs import find_cutoffs
from engine_worker.engines.torch.sampling.noise import draw
from engine_worker.engines.torch.sampling.scores import Scores
from engine_worker.engines.torch.transfer import download, upload, wait
from engine_worker.scheduling.step import Chunk, Result
from tidegate.protocol.model import LogprobsMode

GREEDY_BELOW = 1e-5
NOT_FINITE = "the model's logits are not finite"
# The most logits that scoring a prompt holds at a time.
SLICE_CELLS = 1 << 23

FindCutoffs = Callable[[Tensor, Tensor, Tensor], Tensor]


class Sampler:
    def __init__(
        self,
        head: Callable[[Tensor], Tensor],
        vocabulary: int,
        mode: LogprobsMode,
        cutoffs: FindCutoffs = find_cutoffs,
    ) -> None:
        """`head` turns hidden states into float32 logits."""
        self._head = head
        self._vocabulary = vocabulary
        self._raw = mode == "raw_logprobs"
        self._cutoffs = cutoffs

    def results(self, hidden: Tensor, chunks: list[Chunk]) -> list[Result]:
        """`hidden` has the rows of `Batch.outputs`."""
        sampling = [chunk for chunk in chunks if chunk.samples]
        scoring = [chunk for chunk in chunks if chunk.scores_prompt]
        read_samples = self._sample(hidden[: len(sampling)], sampling) if sampling else list
        slices = self._score_prompts(hidden[len(sampling) :], scoring) if scoring else []
        wait(hidden.device)

        samples = iter(read_samples())
        scores = (pair for part in slices for pair in zip(part.read(), part.finite(), strict=True))
        results = []
        for chunk in chunks:
            result = next(samples) if chunk.samples else Result()
            if chunk.scores_prompt:
                mine = list(islice(scores, len(scored_tokens(chunk))))
                result.prompt_scores = [score for score, _ in mine]
                if not all(finite for _, finite in mine):
                    result = Result(error=NOT_FINITE)
            results.append(result)
        return results

    def _sample(self, hidden: Tensor, chunks: list[Chunk]) -> Callable[[], list[Result]]:
        """Queue the work. What this returns reads the results, once the device has finished."""
        logits = raw = self._head(hidden)
        finite = download(logits.amax(1).isfinite())
        wanted = {
            row: chunk.sampling.logprobs
            for row, chunk in enumerate(chunks)
            if chunk.sampling.logprobs is not None
        }
        errors: dict[int, str] = {}
        if any(adjusts(chunk) for chunk in chunks):
            logits = raw.clone() if wanted and self._raw else raw
            errors = adjust(logits, chunks)
        tokens, processed = self._choose(logits, chunks, bool(wanted) and not self._raw)
        scores = None
        if wanted:
            rows = _rows(list(wanted), logits)
            scores = Scores(
                (raw if self._raw else processed)[rows], tokens[rows], list(wanted.values())
            )
        chosen = download(tokens)

        def read() -> list[Result]:
            by_row = dict(zip(wanted, scores.read(), strict=True)) if scores else {}
            errors.update((row, NOT_FINITE) for row, good in enumerate(finite.tolist()) if not good)
            return [
                Result(error=errors[row]) if row in errors else Result(token, by_row.get(row))
                for row, token in enumerate(chosen.tolist())
            ]

        return read

    def _choose(self, logits: Tensor, chunks: list[Chunk], process: bool) -> tuple[Tensor, Tensor]:
        """Each row's token, and `logits`: with `process`, rewritten to those it was drawn from."""
        random = [
            row for row, chunk in enumerate(chunks) if chunk.sampling.temperature >= GREEDY_BELOW
        ]
        if len(random) < len(chunks):
            tokens = logits.max(1).indices
        else:
            tokens = logits.new_empty(len(chunks), dtype=torch.int64)
        if not random:
            return tokens, logits
        rows, chunks = _rows(random, logits), [chunks[row] for row in random]
        temperatures = np.array(
            [min(chunk.sampling.temperature, LARGEST) for chunk in chunks], np.float32
        )
        # The maximum goes first, so that a small temperature overflows only towards minus infinity.
        scaled = logits[rows]
        scaled = (scaled - scaled.amax(1, keepdim=True)).div_(
            upload(temperatures, logits.device)[:, None]
        )
        probabilities = scaled.softmax(1)
        if (cutoffs := self._filter(probabilities, chunks)) is not None:
            dropped = probabilities < cutoffs[:, None]
            probabilities.masked_fill_(dropped, 0)
            if process:
                scaled.masked_fill_(dropped, -torch.inf)
        if process:
            logits[rows] = scaled
        # A row of NaNs may draw from the padding, and its token is still used as an index.
        tokens[rows] = draw(probabilities, chunks).clamp_(max=self._vocabulary - 1)
        return tokens, logits

    def _filter(self, probabilities: Tensor, chunks: list[Chunk]) -> Tensor | None:
        """Each row's smallest surviving probability, or None if all survive."""
        device, vocabulary = probabilities.device, self._vocabulary
        settings = [chunk.sampling for chunk in chunks]
        min_p = np.array([min(sampling.min_p, 1) for sampling in settings], np.float32)
        top_p = np.array([sampling.top_p for sampling in settings], np.float32)
        top_k = np.array(
            [s.top_k if 0 < s.top_k < vocabulary else vocabulary for s in settings], np.int64
        )
        floor = None
        if min_p.any():
            floor = probabilities.amax(1) * upload(min_p, device)
            probabilities.masked_fill_(probabilities < floor[:, None], 0)
        if top_k.min() == vocabulary and top_p.min() >= 1:
            return floor
        cutoffs = self._cutoffs(probabilities, upload(top_k, device), upload(top_p, device))
        return cutoffs if floor is None else torch.maximum(cutoffs, floor)

    def _score_prompts(self, hidden: Tensor, chunks: list[Chunk]) -> list[Scores]:
        targets: list[int] = []
        alternatives: list[int] = []
        for chunk in chunks:
            targets += scored_tokens(chunk)
            alternatives += [chunk.sampling.prompt_logprobs or 0] * (
                len(targets) - len(alternatives)
            )
        tokens = upload(np.array(targets, np.int64), hidden.device)
        size = max(1, SLICE_CELLS // self._vocabulary)
        parts = (slice(first, first + size) for first in range(0, len(targets), size))
        return [
            Scores(self._head(hidden[part]), tokens[part], alternatives[part]) for part in parts
        ]


def _rows(rows: list[int], of: Tensor) -> Tensor | slice:
    """An index that makes no copy when it selects every row."""
    return slice(None) if len(rows) == len(of) else upload(np.array(rows), of.device)
