"""What changes logits before the temperature: bias, penalties, `min_tokens` and the grammar."""

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from engine_worker.engines.torch.transfer import upload
from engine_worker.scheduling.step import Chunk

# Far enough inside float32 that sums and differences stay finite: only a mask makes a token impossible.
LARGEST = 1e30


def adjusts(chunk: Chunk) -> bool:
    return bool(
        chunk.sampling.logit_bias or _penalises(chunk) or _held_back(chunk) or chunk.grammar
    )


def adjust(logits: Tensor, chunks: list[Chunk]) -> dict[int, str]:
    """Change `logits` in place. Returns why, for each row whose grammar can't go on."""
    _add_bias(logits, chunks)
    _penalise(logits, chunks)
    _forbid_stopping(logits, chunks)
    return _apply_grammars(logits, chunks)


def _penalises(chunk: Chunk) -> bool:
    sampling = chunk.sampling
    return bool(
        sampling.presence_penalty or sampling.frequency_penalty or sampling.repetition_penalty != 1
    )


def _held_back(chunk: Chunk) -> list[int]:
    too_short = chunk.end - chunk.prompt_len < chunk.sampling.min_tokens
    return chunk.sampling.stop_token_ids if too_short else []


def _bounded(values: npt.ArrayLike, device: torch.device) -> Tensor:
    return upload(
        np.clip(np.asarray(values, np.float64), -LARGEST, LARGEST).astype(np.float32), device
    )


def _add_bias(logits: Tensor, chunks: list[Chunk]) -> None:
    vocabulary = logits.shape[1]
    biases = {
        row * vocabulary + token: bias
        for row, chunk in enumerate(chunks)
        for token, bias in chunk.sampling.logit_bias
        if 0 <= token < vocabulary
    }
    if biases:
        cells = upload(np.array(list(biases)), logits.device)
        logits.view(-1).index_add_(0, cells, _bounded(list(biases.values()), logits.device))


def _penalise(logits: Tensor, chunks: list[Chunk]) -> None:
    cells, factors, costs = [], [], []
    for row, chunk in enumerate(chunks):
        if not _penalises(chunk):
            continue
        sampling = chunk.sampling
        # The repetition penalty covers the prompt too; the other two count only the output.
        first = chunk.prompt_len if sampling.repetition_penalty == 1 else 0
        history = np.array(chunk.tokens[first : chunk.end], np.int64)
        seen, which = np.unique(history, return_inverse=True)
        counts = np.bincount(which[chunk.prompt_len - first :], minlength=len(seen))
        frequency = min(max(float(sampling.frequency_penalty), -LARGEST), LARGEST)
        cells.append(row * logits.shape[1] + seen)
        factors.append(np.full(len(seen), max(float(sampling.repetition_penalty), 1 / LARGEST)))
        costs.append(counts * frequency + np.where(counts, float(sampling.presence_penalty), 0.0))
    if not cells:
        return
    where = upload(np.concatenate(cells), logits.device)
    factor, cost = (_bounded(np.concatenate(values), logits.device) for values in (factors, costs))
    old = logits.view(-1)[where]
    new = torch.where(old > 0, old / factor, old * factor).clamp_(-LARGEST, LARGEST) - cost
    logits.view(-1).index_copy_(0, where, new)


def _forbid_stopping(logits: Tensor, chunks: list[Chunk]) -> None:
    vocabulary = logits.shape[1]
    cells: list[int] = []
    for row, chunk in enumerate(chunks):
        stops = {token for token in _held_back(chunk) if 0 <= token < vocabulary}
        if chunk.grammar is None and len(stops) < vocabulary:
            cells += (row * vocabulary + token for token in stops)
    if cells:
        logits.view(-1).index_fill_(0, upload(np.array(cells), logits.device), -torch.inf)


def _apply_grammars(logits: Tensor, chunks: list[Chunk]) -> dict[int, str]:
    vocabulary, device = logits.shape[1], logits.device
    masks, errors = {}, {}
    for row, chunk in enumerate(chunks):
        if chunk.grammar is not None:
            try:
                allowed = chunk.grammar.allowed(chunk.tokens[chunk.prompt_len : chunk.end])
                masks[row] = _fit_mask(allowed, _held_back(chunk), vocabulary)
            except ValueError as error:
                errors[row] = str(error) or "the grammar can't go on"
    if masks:
        rows = upload(np.array(list(masks)), device)
        shifts = torch.arange(8, dtype=torch.uint8, device=device)
        bits = (upload(np.stack(list(masks.values())), device)[:, :, None] >> shifts) & 1
        forbidden = bits.flatten(1)[:, :vocabulary] == 0
        logits.index_copy_(0, rows, logits[rows].masked_fill_(forbidden, -torch.inf))
    return errors


def _fit_mask(allowed: bytes, held_back: list[int], vocabulary: int) -> npt.NDArray[np.uint8]:
    """The grammar's bits for exactly this vocabulary, less `held_back` if that leaves any."""
    size = -(-vocabulary // 8)
    mask = np.frombuffer(allowed[:size].ljust(size, b"\0"), np.uint8).copy()
    mask[-1] &= 0xFF >> (-vocabulary % 8)
    if not mask.any():
        raise ValueError("the grammar allows no token")
    narrowed = mask.copy()
    for token in held_back:
        if 0 <= token < vocabulary:
            narrowed[token // 8] &= 0xFF ^ (1 << token % 8)
    return narrowed if narrowed.any() else mask
