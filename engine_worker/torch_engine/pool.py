"""The memory that sequences borrow: each layer's KV blocks, and the slots for recurrent states."""

import math
from collections import Counter
from collections.abc import Callable, Collection

import numpy as np
import torch
from torch import Tensor

from engine_worker.scheduling.plan import MemoryNeeds, MemoryPlan
from engine_worker.scheduling.slab_layout import Stack
from engine_worker.scheduling.step import BLOCK_SIZE
from engine_worker.torch_engine.layers import LayerAttention, Layers, StateShape
from engine_worker.torch_engine.transfer import read_now, upload

# The rest of a state, such as a convolution's, has memory of its own for every slot.
_LEAST_SHARED_OF_A_STATE = 0.75


def memory_needs(model: Layers, context: int) -> MemoryNeeds:
    """A window as long as the context leaves nothing behind it, so it counts as none."""
    windows = {layer.window for layer in model.attention if layer.window and layer.window < context}
    block_bytes: Counter[int | None] = Counter()
    for (window, token_shape), layers in _stacked_layers(model.attention, windows).items():
        values = len(layers) * BLOCK_SIZE * math.prod(token_shape)
        block_bytes[window] += values * model.dtype.itemsize
    return MemoryNeeds(
        block_bytes=block_bytes[None],
        window_bytes={window: block_bytes[window] for window in sorted(windows)},
        state_bytes=sum(map(_state_bytes, model.states)),
        stacks=_two_stacks(model, windows),
    )


class Pool:
    """The tensors of a `MemoryPlan`.

    They begin with any values. Zeroing would make the host map every page now, and not as each is
    first used. It isn't needed either, since nothing is read before it is written.

    If the plan shares memory, two of them are views of the same bytes.
    """

    def __init__(
        self, model: Layers, plan: MemoryPlan, allocate: Callable[..., Tensor] = torch.empty
    ) -> None:
        """`allocate` takes the arguments of `torch.empty`."""
        self.plan = plan
        self._device = model.device
        shared: list[Tensor] = []

        def allocate_stack(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
            if shared:
                return shared[0].view(-1).view(dtype).view(shape)
            stack = allocate(shape, dtype=dtype, device=model.device)
            if plan.sharing:
                shared.append(stack)
            return stack

        # By window, a tensor for each shape of layer: [layers, slots, *token_shape].
        self._stacks: dict[int | None, list[Tensor]] = {}
        caches: dict[int, Tensor] = {}
        stacked = _stacked_layers(model.attention, plan.window_blocks)
        for (window, token_shape), layers in stacked.items():
            blocks = plan.window_blocks[window] if window else plan.blocks
            stack = allocate_stack((len(layers), blocks * BLOCK_SIZE, *token_shape), model.dtype)
            self._stacks.setdefault(window, []).append(stack)
            caches.update(zip(layers, stack.unbind(), strict=True))
        self.layers = tuple(
            caches[index if layer.shares is None else layer.shares]
            for index, layer in enumerate(model.attention)
        )

        states: dict[int, Tensor] = {}
        if plan.sharing and plan.slots:
            (shape, dtype), indices = _largest_states(model.states)
            stack = allocate_stack((len(indices), plan.slots, *shape), dtype)
            states.update(zip(indices, stack.unbind(), strict=True))
        for index, (shape, dtype) in enumerate(model.states):
            if index not in states:
                states[index] = allocate((plan.slots, *shape), dtype=dtype, device=model.device)
        self.states = tuple(states[index] for index in range(len(states)))

    def copy_states(self, sources_by_target: dict[int, int]) -> None:
        if not sources_by_target:
            return
        targets = upload(np.array(list(sources_by_target), np.int64), self._device)
        sources = upload(np.array(list(sources_by_target.values()), np.int64), self._device)
        for states in self.states:
            states.index_copy_(0, targets, states.index_select(0, sources))

    def read_blocks(self, blocks: list[int], window: int | None) -> bytes:
        """The bytes are ordered by block, then by the layers' shape, then by layer."""
        return _read(self._by_block(window), blocks)

    def write_blocks(self, blocks: list[int], data: memoryview, window: int | None) -> None:
        _write(self._by_block(window), blocks, data)

    def read_state(self, slot: int) -> bytes:
        return _read(self._by_slot(), [slot])

    def write_state(self, slot: int, data: memoryview) -> None:
        _write(self._by_slot(), [slot], data)

    def _by_block(self, window: int | None) -> list[Tensor]:
        """Each is [blocks, layers, bytes]."""
        return [
            stack.view(torch.uint8)
            .view(len(stack), -1, stack[0, :BLOCK_SIZE].nbytes)
            .transpose(0, 1)
            for stack in self._stacks[window]
        ]

    def _by_slot(self) -> list[Tensor]:
        """Each is [slots, bytes]."""
        return [states.view(len(states), -1).view(torch.uint8) for states in self.states]


def small_pool(
    model: Layers, blocks: int, slots: int = 0, allocate: Callable[..., Tensor] = torch.zeros
) -> Pool:
    """For a check. Every layer has as many blocks, so chunks need none for their windows."""
    return Pool(model, MemoryPlan(blocks, slots=slots), allocate)


def overlapping_pool(model: Layers, blocks: int, slots: int = 0) -> Pool:
    """As `small_pool`, but layers of one shape overwrite each other, which saves memory."""

    def one_for_all(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.zeros(shape[1:], dtype=dtype, device=device).expand(shape)

    pool = small_pool(model, blocks, allocate=one_for_all)
    by_shape = {
        state: torch.zeros((slots, *state.shape), dtype=state.dtype, device=model.device)
        for state in set(model.states)
    }
    pool.states = tuple(by_shape[state] for state in model.states)
    return pool


def _stacked_layers(
    layers: tuple[LayerAttention, ...], windows: Collection[int]
) -> dict[tuple[int | None, tuple[int, int]], list[int]]:
    """The layers that store KV, by their window if it is one of `windows`, and by token shape."""
    stacked: dict[tuple[int | None, tuple[int, int]], list[int]] = {}
    for index, layer in enumerate(layers):
        if layer.shares is None:
            window = layer.window if layer.window in windows else None
            stacked.setdefault((window, layer.token_shape), []).append(index)
    return stacked


def _state_bytes(state: StateShape) -> int:
    return math.prod(state.shape) * state.dtype.itemsize


def _largest_states(states: tuple[StateShape, ...]) -> tuple[StateShape, list[int]]:
    """The shape that takes the most bytes in all, and which of the states have it."""
    largest = max(states, key=lambda state: _state_bytes(state) * states.count(state))
    return largest, [index for index, state in enumerate(states) if state == largest]


def _two_stacks(model: Layers, windows: Collection[int]) -> tuple[Stack, Stack] | None:
    """That of full attention and that of the other layers, if they make no more than those two."""
    main: list[Stack] = []
    other: list[Stack] = []
    for (window, token_shape), layers in _stacked_layers(model.attention, windows).items():
        block_bytes = BLOCK_SIZE * math.prod(token_shape) * model.dtype.itemsize
        (other if window else main).append(Stack(len(layers), block_bytes))
    if model.states:
        state, indices = _largest_states(model.states)
        other.append(Stack(len(indices), _state_bytes(state)))
        share = len(indices) * _state_bytes(state) / sum(map(_state_bytes, model.states))
        if share < _LEAST_SHARED_OF_A_STATE:
            return None
    return (main[0], other[0]) if len(main) == len(other) == 1 else None


def _read(tensors: list[Tensor], indices: list[int]) -> bytes:
    """For each index, its bytes in every tensor."""
    if tensors[0].is_cuda:
        pieces = [tensor[indices].flatten(1) for tensor in tensors]
        joined = pieces[0] if len(pieces) == 1 else torch.cat(pieces, 1)
        return read_now(joined).numpy().tobytes()
    # This runs beside the steps, and torch would start a second team of threads for the copy.
    # Numpy copies on the calling thread.
    arrays = [tensor.numpy() for tensor in tensors]
    return b"".join(array[index].tobytes() for index in indices for array in arrays)


def _write(tensors: list[Tensor], indices: list[int], data: memoryview) -> None:
    device = tensors[0].device
    targets = upload(np.array(indices, np.int64), device)
    received = upload(np.frombuffer(data, np.uint8), device).view(len(indices), -1)
    pieces = torch.split(received, [tensor[0].numel() for tensor in tensors], 1)
    for tensor, piece in zip(tensors, pieces, strict=True):
        values = torch.unflatten(piece, 1, tensor.shape[1:])
        if tensor.is_cuda:
            tensor[targets] = values
        else:
            tensor.numpy()[indices] = values.numpy()  # torch would copy byte by byte
