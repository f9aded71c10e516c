"""Running a model's mixers: the modules that carry a state from each token to the next.

They are gated delta nets, Mamba and short convolutions. A step's rows reach a mixer laid end to
end, and it would take them for one sequence. So all decodes go through it as one batch, and each
other chunk by itself.
"""

import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from engine_worker.scheduling.step import Chunk
from engine_worker.torch_engine.batch import Batch
from engine_worker.torch_engine.families.from_transformers.adapted import adapting_rows
from engine_worker.torch_engine.families.from_transformers.mixer_probe import (
    Interceptor,
    Mix,
    MixerCall,
    find_mixers,
    probe_mixers,
)
from engine_worker.torch_engine.families.from_transformers.state_cache import StateCache, StateKey
from engine_worker.torch_engine.layers import StateShape
from engine_worker.torch_engine.transfer import upload

# Some of a step's rows, and what a mixer returned for them.
_Mixed = tuple[slice | Tensor, Any]


class Mixers:
    def __init__(self, decoder: nn.Module, device: torch.device) -> None:
        """The decoder must have a working attention. Raises StartupError."""
        mixers = find_mixers(decoder)
        self._device = device
        self._interceptor = Interceptor(mixers)
        self._calls = probe_mixers(decoder, self._interceptor, device) if mixers else []
        self.states = tuple(
            StateShape(tuple(state.shape), state.dtype)
            for call in self._calls
            for state in call.states.values()
        )

    def running(
        self, batch: Batch, states: Sequence[Tensor]
    ) -> contextlib.AbstractContextManager[None]:
        """For one forward pass. `states` has a tensor of [slots, ...] for each of `self.states`."""
        if not self._calls:
            return contextlib.nullcontext()
        return self._interceptor.handling(_Step(self._calls, batch, states, self._device).mix)


class _Step:
    def __init__(
        self, calls: list[MixerCall], batch: Batch, states: Sequence[Tensor], device: torch.device
    ) -> None:
        self._calls = iter(calls)
        self._states = iter(states)
        self._prefills: list[tuple[Chunk, slice]] = []
        rows_by_slot: dict[int, int] = {}
        for chunk, rows in batch.chunk_rows():
            if chunk.start and chunk.end - chunk.start == 1:
                rows_by_slot[chunk.slot] = rows.start
            else:
                self._prefills.append((chunk, rows))
        self._decodes = _Decodes(rows_by_slot, device) if rows_by_slot else None

    def mix(self, mixer: nn.Module, mix: Mix, hidden: Tensor) -> Any:
        """`hidden` is [1, rows, width]."""
        call = next(self._calls)
        states = dict(zip(call.states, self._states, strict=False))
        pieces = [self._decodes.mix(mix, hidden, call, states)] if self._decodes else []
        for chunk, rows in self._prefills:
            pieces += _prefill(mix, hidden, call, states, chunk, rows)
        return _joined(pieces, hidden.shape[1])


class _Decodes:
    """In the order of their slots. If those are consecutive, their states need no copy."""

    def __init__(self, rows_by_slot: dict[int, int], device: torch.device) -> None:
        self._slots = sorted(rows_by_slot)
        self._slot_index = _index(self._slots, device)
        self._rows = _index([rows_by_slot[slot] for slot in self._slots], device)

    def mix(
        self, mix: Mix, hidden: Tensor, call: MixerCall, states: Mapping[StateKey, Tensor]
    ) -> _Mixed:
        in_place = self._slots if call.steps_in_place else None
        cache = StateCache(states, self._slot_index, in_place=in_place)
        with adapting_rows(self._rows):
            output = mix(hidden[0, self._rows, None], cache)
        cache.write_back()
        return self._rows, output


def _prefill(
    mix: Mix,
    hidden: Tensor,
    call: MixerCall,
    states: Mapping[StateKey, Tensor],
    chunk: Chunk,
    rows: slice,
) -> Iterator[_Mixed]:
    is_start = chunk.start == 0
    stepped_rows = 0 if is_start else call.stepped_rows
    slot = slice(chunk.slot, chunk.slot + 1)
    cache = StateCache(states, slot, is_start=is_start, stepped_rows=stepped_rows)
    firsts = range(rows.start, rows.stop, stepped_rows or rows.stop)
    for first, end in itertools.pairwise([*firsts, rows.stop]):
        with adapting_rows(slice(first, end)):
            output = mix(hidden[:, first:end], cache)
        yield slice(first, end), output


def _index(numbers: list[int], device: torch.device) -> slice | Tensor:
    span = range(numbers[0], numbers[-1] + 1)
    if numbers == list(span):
        return slice(span.start, span.stop)
    return upload(np.array(numbers, np.int64), device)


def _joined(pieces: list[_Mixed], row_count: int) -> Any:
    """As if the mixer had got all the rows at once, as [1, rows, ...]."""
    first = pieces[0][1]
    if first is None:
        return None
    if isinstance(first, tuple):
        return tuple(
            _joined([(rows, output[part]) for rows, output in pieces], row_count)
            for part in range(len(first))
        )
    joined = first.new_empty(row_count, *first.shape[2:])
    for rows, output in pieces:
        joined[rows] = output.flatten(0, 1)
    return joined[None]
