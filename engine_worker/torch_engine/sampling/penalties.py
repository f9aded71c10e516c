"""The repetition, frequency and presence penalties, from counts that stay on the device.

A step sends only the tokens that are new since the step before. A token that is still on its way
to the host is counted where it is, so a penalty doesn't keep steps from overlapping.
"""

from dataclasses import dataclass

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from engine_worker.scheduling.step import Chunk
from engine_worker.torch_engine.batch import Sampled
from engine_worker.torch_engine.sampling.adjustments import LARGEST
from engine_worker.torch_engine.sampling.reductions import Reductions
from engine_worker.torch_engine.transfer import upload
from tidegate.protocol.sampling import Sampling

# A token's count has 1 if the prompt has the token, and this for each time that the output has it.
_IN_OUTPUT = 2
# The identity of a sequence's list of tokens, and whether its prompt is left out of its counts.
_Key = tuple[int, bool]


@dataclass(slots=True)
class _Counted:
    """How much of a sequence a row of the counts holds."""

    tokens: list[int]  # the sequence's own list, which only grows
    row: int
    length: int  # how far into that it has counted
    most_different: int  # no more of the row's counts than this are above zero


class Penalties:
    """Keeps counts for the sequences of the last step. Any other's are made from its tokens."""

    def __init__(self, vocab_size: int, reductions: Reductions) -> None:
        self._vocab_size = vocab_size
        self._reductions = reductions
        self._counts: Tensor | None = None  # [sequences, vocab_size]
        self._counted: dict[_Key, _Counted] = {}

    def forget(self) -> None:
        self._counts = None
        self._counted = {}

    def apply(
        self, logits: Tensor, rows: list[int], chunks: list[Chunk], previous: Sampled | None
    ) -> None:
        """Change these rows of `logits`, [chunks, vocab_size], in place."""
        penalised = [chunks[row] for row in rows]
        keys = [(id(each.tokens), each.sampling.repetition_penalty == 1) for each in penalised]
        counts, counted = self._catch_up(penalised, keys, logits.device)

        # A step that fails is sampled again, so a token from the device counts for this step only.
        flat_counts = counts.view(-1)
        carried = self._carried(penalised, previous)
        if carried is not None:
            _count(flat_counts, carried, _IN_OUTPUT)
        most = sum(each.most_different for each in counted) + len(counted)
        indices = self._reductions.nonzero(flat_counts, min(most, len(flat_counts)))
        _penalise(logits, rows, penalised, indices, counts.take(indices))
        if carried is not None:
            _count(flat_counts, carried, -_IN_OUTPUT)

        self._counts = counts
        self._counted = dict(zip(keys, counted, strict=True))

    def _catch_up(
        self, chunks: list[Chunk], keys: list[_Key], device: torch.device
    ) -> tuple[Tensor, list[_Counted]]:
        """A row of counts for each chunk, with all of its tokens that the host knows."""
        counted = []
        sources = []  # the rows of the last step's counts
        prompts = {}  # of the newcomers, by row. These two have indices in the flattened counts.
        outputs = []
        for row, (chunk, key) in enumerate(zip(chunks, keys, strict=True)):
            sequence = self._counted.pop(key, None)
            row_start = row * self._vocab_size
            if not sequence or sequence.length > chunk.end:
                prompts[row] = row_start + _penalised_prompt(chunk)
                sequence = _Counted(chunk.tokens, 0, chunk.prompt_len, len(prompts[row]))
            for token in chunk.tokens[sequence.length : chunk.end]:
                outputs.append(row_start + token)
                sequence.length += 1
                sequence.most_different += 1
            sources.append(sequence.row)
            sequence.row = row
            counted.append(sequence)

        counts = self._take_rows(sources, device)
        if prompts:
            counts.index_fill_(0, upload(np.array(list(prompts)), device), 0)
            _count(counts.view(-1), upload(np.concatenate(list(prompts.values())), device), 1)
        if outputs:
            _count(counts.view(-1), upload(np.array(outputs, np.int64), device), _IN_OUTPUT)
        return counts, counted

    def _take_rows(self, rows: list[int], device: torch.device) -> Tensor:
        """Of the last step's counts, if it had any."""
        counts = self._counts
        self.forget()  # so that a step which raises leaves nothing half counted
        if counts is None:
            return torch.empty((len(rows), self._vocab_size), dtype=torch.int32, device=device)
        if rows == list(range(len(counts))):
            return counts
        return counts.index_select(0, upload(np.array(rows), device))

    def _carried(self, chunks: list[Chunk], previous: Sampled | None) -> Tensor | None:
        """Where the flattened counts have the tokens that the step before is still sampling."""
        followed = {
            row: each.follows for row, each in enumerate(chunks) if each.follows is not None
        }
        if not followed:
            return None
        assert previous
        tokens = previous.tokens_of(list(followed.values()))
        return tokens + upload(np.array(list(followed)) * self._vocab_size, tokens.device)


def has_penalty(sampling: Sampling) -> bool:
    return bool(
        sampling.presence_penalty or sampling.frequency_penalty or sampling.repetition_penalty != 1
    )


def _penalised_prompt(chunk: Chunk) -> npt.NDArray[np.int64]:
    """Each token once. Only the repetition penalty covers the prompt."""
    covered = chunk.prompt_len if chunk.sampling.repetition_penalty != 1 else 0
    return np.fromiter(set(chunk.tokens[:covered]), np.int64)


def _count(flat_counts: Tensor, indices: Tensor, amount: int) -> None:
    flat_counts.scatter_(0, indices, amount, reduce="add")


def _penalise(
    logits: Tensor, rows: list[int], chunks: list[Chunk], indices: Tensor, counts: Tensor
) -> None:
    """`chunks` are those of `rows`. The `indices` are in the flattened counts, and may repeat."""
    vocab_size = logits.shape[1]
    device = logits.device
    owners = indices // vocab_size  # among `chunks`
    if len(rows) < len(logits):
        rows_skipped = np.array(rows) - np.arange(len(rows))
        indices = indices + upload(rows_skipped * vocab_size, device)[owners]
    repetition, frequency, presence = upload(_strengths(chunks), device).index_select(1, owners)

    in_output = counts // _IN_OUTPUT
    factor = repetition.float()
    cost = (in_output * frequency + (in_output > 0) * presence).clamp_(-LARGEST, LARGEST).float()
    old = logits.take(indices)
    scaled = torch.where(old > 0, old / factor, old * factor)
    new = scaled.clamp_(-LARGEST, LARGEST) - cost
    logits.view(-1).index_copy_(0, indices, new.where(counts > 0, old))


def _strengths(chunks: list[Chunk]) -> npt.NDArray[np.float64]:
    """[3, chunks]: the repetition, frequency and presence penalties."""
    repetition = np.array([chunk.sampling.repetition_penalty for chunk in chunks], np.float64)
    frequency = np.array([chunk.sampling.frequency_penalty for chunk in chunks], np.float64)
    presence = np.array([chunk.sampling.presence_penalty for chunk in chunks], np.float64)
    strengths = np.stack([np.maximum(repetition, 1 / LARGEST), frequency, presence])
    return strengths.clip(-LARGEST, LARGEST)
