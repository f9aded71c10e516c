"""What a mixer takes for transformers' cache: some sequences' states, in their slots."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from engine_worker.torch_engine.families.from_transformers.steps_in_place import StatesInPlace


class StateKey(NamedTuple):
    """Which of a mixer's states."""

    is_recurrent: bool  # or else a convolution's last inputs
    layer: int
    number: int  # a layer may have several of a kind


class StateCache:
    """For one call of one mixer, after which `write_back` must be called.

    Its other public methods are those of transformers' `Cache`, with the same names of arguments.
    """

    def __init__(
        self,
        states: Mapping[StateKey, Tensor],
        slots: slice | Tensor,
        *,
        is_start: bool = False,
        stepped_rows: int = 0,
        in_place: list[int] | None = None,
    ) -> None:
        """Each of `states` is [slots, ...], and `slots` has one for each sequence of the call.

        At a sequence's start, nothing is read from its slot. The mixer takes its last
        `stepped_rows` one by one, and not in its scan. `in_place` lists the slots again, for a
        mixer whose step can work on them where they lie.
        """
        self._states = states
        self._slots = slots
        self._is_start = is_start
        self._stepped_rows = stepped_rows
        self._in_place = in_place
        self._copies: dict[StateKey, Tensor] = {}

    def write_back(self) -> None:
        """A step of one token may write into the tensor that it got, and call no update."""
        for key, copy in list(self._copies.items()):
            self._write(key, copy)

    def get_conv_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        return self._read(StateKey(False, layer_idx, state_idx))

    def get_recurrent_state(
        self, layer_idx: int, state_idx: int = 0
    ) -> Tensor | StatesInPlace | None:
        key = StateKey(True, layer_idx, state_idx)
        if self._in_place:
            return StatesInPlace(self._states[key], self._in_place)
        return self._read(key)

    def update_conv_state(
        self,
        conv_states: Tensor,
        layer_idx: int,
        state_idx: int = 0,
        conv_kernel_size: int | None = None,
        **others: Any,
    ) -> Tensor:
        """`conv_states` is [sequences, channels, rows]. Returns them after the inputs before."""
        key = StateKey(False, layer_idx, state_idx)
        rows = conv_states.shape[-1]
        kept = conv_kernel_size or rows
        before = self._read(key)
        if before is not None:
            conv_states = torch.cat([before, conv_states], -1)
        elif rows < kept:
            conv_states = F.pad(conv_states, (kept - rows, 0))
        self._write(key, conv_states[..., -kept:])
        return conv_states

    def update_recurrent_state(
        self,
        recurrent_states: Tensor | list[Tensor] | StatesInPlace,
        layer_idx: int,
        state_idx: int = 0,
        **others: Any,
    ) -> Tensor | StatesInPlace:
        """A list has the state after each of the stepped rows."""
        last = recurrent_states[-1] if isinstance(recurrent_states, list) else recurrent_states
        if not isinstance(last, StatesInPlace):
            self._write(StateKey(True, layer_idx, state_idx), last)
        return last

    def get_recurrent_states_to_keep(self, layer_idx: int | None = None) -> int:
        return self._stepped_rows

    def is_recording_past(self, layer_idx: int) -> bool:
        return False

    def increase_count(self, layer_idx: int, state_idx: int) -> None:
        """The scheduler counts the tokens."""

    def _read(self, key: StateKey) -> Tensor | None:
        if self._is_start:
            return None
        if isinstance(self._slots, slice):
            return self._states[key][self._slots]
        if key not in self._copies:
            self._copies[key] = self._states[key].index_select(0, self._slots)
        return self._copies[key]

    def _write(self, key: StateKey, values: Tensor) -> None:
        self._copies.pop(key, None)
        states = self._states[key]
        if isinstance(self._slots, slice):
            states[self._slots] = values
        else:
            states.index_copy_(0, self._slots, values.to(states.dtype))


class RecordingCache(StateCache):
    """For the start of one sequence, whose states have no slots, since their shapes are unknown."""

    def __init__(self) -> None:
        self.states: dict[StateKey, Tensor] = {}  # each is [1, ...]
        super().__init__(self.states, slice(1), is_start=True)

    def _write(self, key: StateKey, values: Tensor) -> None:
        self.states[key] = values.clone(memory_format=torch.contiguous_format)
