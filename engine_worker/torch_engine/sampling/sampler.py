"""From hidden states to each chunk's result, with one wait for the device.

The order is vLLM's: logit bias, penalties, masks, temperature, min-p, top-k, top-p, the draw.
All of a step's work is queued on the device before any result is read.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from engine_worker.scheduling.step import Chunk, Result
from engine_worker.torch_engine.batch import Sampled
from engine_worker.torch_engine.sampling.adjustments import (
    LARGEST,
    TableCache,
    add_bias,
    apply_masks,
    needs_adjusting,
)
from engine_worker.torch_engine.sampling.noise import draw
from engine_worker.torch_engine.sampling.penalties import Penalties, has_penalty
from engine_worker.torch_engine.sampling.reductions import CPU_REDUCTIONS, Reductions
from engine_worker.torch_engine.sampling.scores import Scores
from engine_worker.torch_engine.transfer import Mark, download, upload
from tidegate.protocol.masks import encode_mask
from tidegate.protocol.model import LogprobsMode
from tidegate.protocol.sampling import Score

GREEDY_BELOW = 1e-5
NOT_FINITE = "the model's logits are not finite"
# The logits of a whole prompt could fill the memory, so it is scored in slices of this many.
LOGITS_PER_SLICE = 1 << 23


@dataclass(slots=True)
class _PendingSamples:
    """Sampled tokens on their way to the host. Read them only after a `Mark.wait`."""

    on_device: Tensor  # the same tokens, for the next step
    tokens: Tensor
    is_finite: Tensor  # whether each row's logits were
    grammar_errors: dict[int, str]  # by row
    scored_rows: list[int]
    scores: Scores | None  # those of `scored_rows`
    masked_rows: list[int]
    kept: Tensor | None  # [masked_rows, vocab_size]: whether each token could be drawn

    def read(self) -> list[Result]:
        results = [Result(token) for token in self.tokens.tolist()]
        if self.scores is not None:
            for row, score in zip(self.scored_rows, self.scores.read(), strict=True):
                results[row].score = score
        if self.kept is not None:
            for row, kept in zip(self.masked_rows, self.kept.numpy(), strict=True):
                results[row].mask = encode_mask(np.flatnonzero(kept))
        for row, error in self.grammar_errors.items():
            results[row] = Result(error=error)
        for row, is_finite in enumerate(self.is_finite.tolist()):
            if not is_finite:
                results[row] = Result(error=NOT_FINITE)
        return results


@dataclass(slots=True)
class PendingResults:
    """A step whose work is all queued on the device."""

    chunks: list[Chunk]
    samples: _PendingSamples | None
    prompt_scores: list[Scores]
    end: Mark

    def collect(self) -> list[Result]:
        self.end.wait()
        samples = iter(self.samples.read() if self.samples else [])
        prompt_scores = _read_prompt_scores(self.prompt_scores)
        results = []
        for chunk in self.chunks:
            result = next(samples) if chunk.samples else Result()
            if chunk.scores_prompt:
                chunk_scores = list(islice(prompt_scores, len(chunk.scored_tokens())))
                if all(is_finite for _, is_finite in chunk_scores):
                    result.prompt_scores = [score for score, _ in chunk_scores]
                else:
                    result = Result(error=NOT_FINITE)
            results.append(result)
        return results


class Sampler:
    def __init__(
        self,
        compute_logits: Callable[[Tensor], Tensor],
        vocab_size: int,
        mode: LogprobsMode,
        reductions: Reductions = CPU_REDUCTIONS,
    ) -> None:
        """`compute_logits` turns hidden states into float32 [rows, vocab_size]."""
        self._compute_logits = compute_logits
        self._vocab_size = vocab_size
        self._raw_logprobs = mode == "raw_logprobs"
        self._reductions = reductions
        self._tables = TableCache(vocab_size)
        self._penalties = Penalties(vocab_size, reductions)
        self.last_sampled: Sampled | None = None

    def forget(self) -> None:
        """Give up what it keeps on the device from one step to the next."""
        self._penalties.forget()
        self.last_sampled = None

    def results(self, hidden: Tensor, chunks: list[Chunk]) -> list[Result]:
        return self.launch(hidden, chunks).collect()

    def launch(self, hidden: Tensor, chunks: list[Chunk]) -> PendingResults:
        """`hidden` has the rows of `Batch.outputs`: those that sample, then those that score."""
        sampling_chunks = [chunk for chunk in chunks if chunk.samples]
        scoring_chunks = [chunk for chunk in chunks if chunk.scores_prompt]
        sample_count = len(sampling_chunks)

        pending_samples = None
        if sampling_chunks:
            pending_samples = self._sample(hidden[:sample_count], sampling_chunks)
        pending_scores = []
        if scoring_chunks:
            pending_scores = self._score_prompts(hidden[sample_count:], scoring_chunks)
        samples = [chunk.samples for chunk in chunks]
        self.last_sampled = Sampled(samples, pending_samples.on_device) if pending_samples else None
        return PendingResults(chunks, pending_samples, pending_scores, Mark(hidden.device))

    def _sample(self, hidden: Tensor, chunks: list[Chunk]) -> _PendingSamples:
        raw_logits = self._compute_logits(hidden)
        is_finite = download(self._reductions.maxima(raw_logits).isfinite())

        scored_rows = []
        alternatives = []
        named_tokens = []
        for row, chunk in enumerate(chunks):
            if chunk.sampling.logprobs is not None:
                scored_rows.append(row)
                named = chunk.sampling.logprob_token_ids
                named_tokens.append(named)
                alternatives.append(0 if named else chunk.sampling.logprobs)
        scores_raw = bool(scored_rows) and self._raw_logprobs
        scores_processed = bool(scored_rows) and not self._raw_logprobs
        masked_rows = [row for row, chunk in enumerate(chunks) if chunk.sampling.masks]
        rewrites = scores_processed or bool(masked_rows)
        adjusts = any(needs_adjusting(chunk) for chunk in chunks)
        penalised_rows = [row for row, chunk in enumerate(chunks) if has_penalty(chunk.sampling)]
        random_rows = [
            row for row, chunk in enumerate(chunks) if chunk.sampling.temperature >= GREEDY_BELOW
        ]

        # These work in place, which would spoil the logits that raw logprobs come from.
        changes = adjusts or penalised_rows or random_rows
        logits = raw_logits.clone() if scores_raw and changes else raw_logits
        if adjusts:
            add_bias(logits, chunks, self._tables)
        if penalised_rows:
            self._penalties.apply(logits, penalised_rows, chunks, self.last_sampled)
        else:
            self._penalties.forget()
        grammar_errors = apply_masks(logits, chunks, self._tables) if adjusts else {}
        tokens = self._choose_tokens(logits, chunks, random_rows, rewrite_logits=rewrites)

        kept = None
        if masked_rows:
            kept = download(logits[_row_index(masked_rows, logits)] > -torch.inf)
        scores = None
        if scored_rows:
            scored_logits = raw_logits if scores_raw else logits
            rows = _row_index(scored_rows, logits)
            scores = Scores(
                scored_logits[rows], tokens[rows], alternatives, self._reductions, named_tokens
            )
        return _PendingSamples(
            on_device=tokens,
            tokens=download(tokens),
            is_finite=is_finite,
            grammar_errors=grammar_errors,
            scored_rows=scored_rows,
            scores=scores,
            masked_rows=masked_rows,
            kept=kept,
        )

    def _choose_tokens(
        self, logits: Tensor, chunks: list[Chunk], random_rows: list[int], rewrite_logits: bool
    ) -> Tensor:
        """Each row's token. The `random_rows` of `logits` may be overwritten.

        With `rewrite_logits`, they become those that their tokens were drawn from.
        """
        if not random_rows:
            return self._reductions.argmax(logits)
        if len(random_rows) == len(chunks):
            return self._draw_tokens(logits, chunks, rewrite_logits)

        tokens = self._reductions.argmax(logits)
        rows = upload(np.array(random_rows), logits.device)
        random_logits = logits[rows]
        random_chunks = [chunks[row] for row in random_rows]
        tokens[rows] = self._draw_tokens(random_logits, random_chunks, rewrite_logits)
        if rewrite_logits:
            logits[rows] = random_logits
        return tokens

    def _draw_tokens(self, logits: Tensor, chunks: list[Chunk], rewrite_logits: bool) -> Tensor:
        _apply_temperature(logits, chunks, self._reductions)
        probabilities = self._reductions.softmax(logits)
        cutoffs = self._cutoffs(probabilities, chunks)
        if cutoffs is not None:
            dropped = probabilities < cutoffs[:, None]
            probabilities.masked_fill_(dropped, 0)
            if rewrite_logits:
                logits.masked_fill_(dropped, -torch.inf)
        # A row of NaNs may draw from the padding past the vocabulary. Scoring still uses that token
        # as an index, so it is brought back in range.
        return draw(probabilities, chunks, self._reductions).clamp_(max=self._vocab_size - 1)

    def _cutoffs(self, probabilities: Tensor, chunks: list[Chunk]) -> Tensor | None:
        """Each row's smallest surviving probability, or None if all survive.

        Top-p measures only what min-p has left, so this zeroes what min-p drops, in place.
        """
        device = probabilities.device
        vocab_size = self._vocab_size
        settings = [chunk.sampling for chunk in chunks]
        if not any(each.top_k or each.top_p < 1 or each.min_p for each in settings):
            return None
        min_p = np.array([min(sampling.min_p, 1) for sampling in settings], np.float32)
        top_p = np.array([sampling.top_p for sampling in settings], np.float32)
        asked_top_k = [sampling.top_k for sampling in settings]
        top_k = np.array([k if 0 < k < vocab_size else vocab_size for k in asked_top_k], np.int64)

        min_p_cutoffs = None
        if min_p.any():
            min_p_cutoffs = self._reductions.maxima(probabilities) * upload(min_p, device)
            probabilities.masked_fill_(probabilities < min_p_cutoffs[:, None], 0)
        if top_k.min() == vocab_size and top_p.min() >= 1:
            return min_p_cutoffs

        cutoffs = self._reductions.find_cutoffs(
            probabilities, upload(top_k, device), upload(top_p, device)
        )
        if min_p_cutoffs is None:
            return cutoffs
        return torch.maximum(cutoffs, min_p_cutoffs)

    def _score_prompts(self, hidden: Tensor, chunks: list[Chunk]) -> list[Scores]:
        """The scores of all the chunks' prompt tokens, end to end, in slices."""
        targets: list[int] = []
        alternatives: list[int] = []
        for chunk in chunks:
            chunk_targets = chunk.scored_tokens()
            targets += chunk_targets
            alternatives += [chunk.sampling.prompt_logprobs or 0] * len(chunk_targets)
        tokens = upload(np.array(targets, np.int64), hidden.device)

        rows_per_slice = max(1, LOGITS_PER_SLICE // self._vocab_size)
        slices = []
        for first_row in range(0, len(targets), rows_per_slice):
            rows = slice(first_row, first_row + rows_per_slice)
            scores = Scores(
                self._compute_logits(hidden[rows]),
                tokens[rows],
                alternatives[rows],
                self._reductions,
            )
            slices.append(scores)
        return slices


def _apply_temperature(logits: Tensor, chunks: list[Chunk], reductions: Reductions) -> None:
    """In place. Each row's largest logit becomes zero."""
    temperatures = [min(chunk.sampling.temperature, LARGEST) for chunk in chunks]
    # A small temperature could overflow a positive logit to infinity, and the softmax would give
    # NaNs. With the maximum subtracted first, a logit can only overflow to minus infinity.
    logits.sub_(reductions.maxima(logits)[:, None])
    divisors = upload(np.array(temperatures, np.float32), logits.device)
    logits.div_(divisors[:, None])


def _read_prompt_scores(slices: list[Scores]) -> Iterator[tuple[Score, bool]]:
    """Each prompt token's score, and whether it is finite."""
    for scores in slices:
        yield from zip(scores.read(), scores.finite(), strict=True)


def _row_index(rows: list[int], tensor: Tensor) -> Tensor | slice:
    """An index for these rows of `tensor`. It makes no copy when it selects them all."""
    if len(rows) == len(tensor):
        return slice(None)
    return upload(np.array(rows), tensor.device)
