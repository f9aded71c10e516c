"""What a request's lists of tokens do to logits: its bias, `min_tokens` and its grammar."""

import math
import weakref
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from engine_worker.scheduling.step import Chunk
from engine_worker.torch_engine.transfer import upload
from tidegate.protocol.sampling import Sampling

# An extreme bias or penalty could overflow to infinity, and only a mask may make a token
# impossible. So values are limited to this, where sums and differences stay finite in float32.
LARGEST = 1e30
# Short tables are sent with each step, all in one upload. A longer one stays on the device.
_LONGEST_SENT = 256


class Offsets:
    """What to add to some tokens' logits."""

    def __init__(self, by_token: dict[int, float], vocab_size: int, device: torch.device) -> None:
        self.tokens = np.fromiter(by_token, np.int64)
        self.amounts = np.fromiter(by_token.values(), np.float32)
        self.whole_row: Tensor | None = None
        if len(by_token) > _LONGEST_SENT:
            row = np.zeros(vocab_size, np.float32)
            row[self.tokens] = self.amounts
            self.whole_row = upload(row, device)


@dataclass(frozen=True, slots=True)
class Tables:
    bias: Offsets
    # Both of these forbid the stop tokens. They forbid nothing unless there is a `min_tokens`.
    no_stop: Offsets
    no_stop_mask: npt.NDArray[np.uint8]  # laid out as a grammar's


class TableCache:
    """A request's lists of tokens as arrays, which are built once for all its choices and steps.

    They are kept for as long as its `Sampling` lives.
    """

    def __init__(self, vocab_size: int) -> None:
        self._vocab_size = vocab_size
        self._by_identity: dict[int, Tables] = {}

    def of(self, sampling: Sampling, device: torch.device) -> Tables:
        key = id(sampling)
        if key not in self._by_identity:
            self._by_identity[key] = _build(sampling, self._vocab_size, device)
            weakref.finalize(sampling, self._by_identity.pop, key)
        return self._by_identity[key]


def _build(sampling: Sampling, vocab_size: int, device: torch.device) -> Tables:
    biases = {
        token: min(max(bias, -LARGEST), LARGEST)
        for token, bias in sampling.logit_bias
        if 0 <= token < vocab_size
    }
    stop_tokens = []
    if sampling.min_tokens:
        stop_tokens = [token for token in sampling.stop_set if 0 <= token < vocab_size]
    # If every token is a stop token, forbidding them would leave nothing to draw.
    if len(stop_tokens) == vocab_size:
        stop_tokens = []
    goes_on = np.ones(vocab_size, bool)
    goes_on[stop_tokens] = False
    return Tables(
        bias=Offsets(biases, vocab_size, device),
        no_stop=Offsets(dict.fromkeys(stop_tokens, -math.inf), vocab_size, device),
        no_stop_mask=np.packbits(goes_on, bitorder="little"),
    )


def needs_adjusting(chunk: Chunk) -> bool:
    return bool(chunk.sampling.logit_bias or chunk.grammar or _may_not_stop(chunk))


def add_bias(logits: Tensor, chunks: list[Chunk], tables: TableCache) -> None:
    """Change `logits`, [chunks, vocab_size], in place."""
    biases = {
        row: tables.of(chunk.sampling, logits.device).bias
        for row, chunk in enumerate(chunks)
        if chunk.sampling.logit_bias
    }
    _add_offsets(logits, biases)


def apply_masks(logits: Tensor, chunks: list[Chunk], tables: TableCache) -> dict[int, str]:
    """Change `logits` in place. Returns the reason for each row whose grammar can't go on."""
    _forbid_stopping(logits, chunks, tables)
    return _apply_grammars(logits, chunks, tables)


def _may_not_stop(chunk: Chunk) -> bool:
    """Whether it has stop tokens, and its output is still shorter than `min_tokens`."""
    output_length = chunk.end - chunk.prompt_len
    return output_length < chunk.sampling.min_tokens and bool(chunk.sampling.stop_token_ids)


def _add_offsets(logits: Tensor, by_row: dict[int, Offsets]) -> None:
    """Change `logits`, [rows, vocab_size], in place."""
    vocab_size = logits.shape[1]
    indices = []  # in the flattened logits
    amounts = []
    rows_to_add_to: dict[Tensor, list[int]] = {}
    for row, offsets in by_row.items():
        if offsets.whole_row is None:
            indices.append(row * vocab_size + offsets.tokens)
            amounts.append(offsets.amounts)
        else:
            rows_to_add_to.setdefault(offsets.whole_row, []).append(row)

    device = logits.device
    if indices:
        flat_indices = upload(np.concatenate(indices), device)
        logits.view(-1).index_add_(0, flat_indices, upload(np.concatenate(amounts), device))
    for whole_row, rows in rows_to_add_to.items():
        logits.index_add_(0, upload(np.array(rows), device), whole_row.expand(len(rows), -1))


def _forbid_stopping(logits: Tensor, chunks: list[Chunk], tables: TableCache) -> None:
    # A grammar may allow nothing but a stop token, so `_apply_grammars` decides for its row.
    forbidden = {
        row: tables.of(chunk.sampling, logits.device).no_stop
        for row, chunk in enumerate(chunks)
        if chunk.grammar is None and _may_not_stop(chunk)
    }
    _add_offsets(logits, forbidden)


def _apply_grammars(logits: Tensor, chunks: list[Chunk], tables: TableCache) -> dict[int, str]:
    vocab_size = logits.shape[1]
    masks = {}
    errors = {}
    for row, chunk in enumerate(chunks):
        if chunk.grammar is None:
            continue
        output = chunk.tokens[chunk.prompt_len : chunk.end]
        try:
            masks[row] = _fit_mask(chunk.grammar.allowed(output), vocab_size)
        except ValueError as error:
            errors[row] = str(error) or "the grammar can't go on"
            continue
        if _may_not_stop(chunk):
            narrowed = masks[row] & tables.of(chunk.sampling, logits.device).no_stop_mask
            if narrowed.any():
                masks[row] = narrowed

    if masks:
        device = logits.device
        rows = upload(np.array(list(masks)), device)
        shifts = torch.arange(8, dtype=torch.uint8, device=device)
        mask_bytes = upload(np.stack(list(masks.values())), device)  # [rows, bytes]
        bits = (mask_bytes[:, :, None] >> shifts) & 1  # [rows, bytes, 8]
        forbidden = bits.flatten(1)[:, :vocab_size] == 0
        masked = logits[rows].masked_fill_(forbidden, -torch.inf)
        logits.index_copy_(0, rows, masked)
    return errors


def _fit_mask(allowed: bytes, vocab_size: int) -> npt.NDArray[np.uint8]:
    """The grammar's bits for exactly this vocabulary."""
    size = math.ceil(vocab_size / 8)
    resized = allowed[:size].ljust(size, b"\0")
    mask = np.frombuffer(resized, np.uint8).copy()
    spare_bits = size * 8 - vocab_size
    mask[-1] &= 0xFF >> spare_bits
    if not mask.any():
        raise ValueError("the grammar allows no token")
    return mask
