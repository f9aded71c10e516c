"""Learning what a model's mixers keep, and how they can go on from it, by running them."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from engine_worker.engines.interface import needs_sidecar
from engine_worker.torch_engine.families.from_transformers.state_cache import (
    RecordingCache,
    StateCache,
    StateKey,
)
from engine_worker.torch_engine.families.from_transformers.steps_in_place import offer_step

_ROWS = 3
# A mixer that steps through its rows keeps a copy of its state for each.
_MOST_STEPPED_ROWS = 64

# A mixer's own forward pass, on hidden states of [sequences, rows, width].
Mix = Callable[[Tensor, StateCache], Any]


class MixerCall(NamedTuple):
    """One of the calls of mixers in a forward pass. Each has states of its own."""

    states: dict[StateKey, Tensor]  # one sequence's, without values
    # The scan of the first Mamba starts from nothing, whatever its cache holds. Past a sequence's
    # start, such a mixer gets at most this many rows at once, and must step through them.
    stepped_rows: int
    steps_in_place: bool


def find_mixers(decoder: nn.Module) -> list[nn.Module]:
    """Each has a convolution over the tokens. Raises StartupError."""
    mixers = [
        module
        for module in decoder.modules()
        if hasattr(module, "layer_idx")
        and any(isinstance(child, nn.Conv1d) for child in module.children())
    ]
    for mixer in mixers:
        if "cache" not in inspect.signature(mixer.forward).parameters:
            raise _keeps_its_own_state(mixer)
    return mixers


class Interceptor:
    """Can take over the calls of some mixers."""

    def __init__(self, mixers: list[nn.Module]) -> None:
        self._handle: Callable[[nn.Module, Mix, Tensor], Any] | None = None
        for mixer in mixers:
            vars(mixer)["forward"] = self._forward_of(mixer)

    @contextlib.contextmanager
    def handling(self, handle: Callable[[nn.Module, Mix, Tensor], Any]) -> Iterator[None]:
        """`handle` takes the mixer, its own forward pass, and the hidden states."""
        self._handle = handle
        try:
            yield
        finally:
            self._handle = None

    def _forward_of(self, mixer: nn.Module) -> Callable[..., Any]:
        own_forward = mixer.forward
        names = list(inspect.signature(own_forward).parameters)

        def forward(*arguments: Any, **named: Any) -> Any:
            if self._handle is None:
                return own_forward(*arguments, **named)
            named.update(zip(names, arguments, strict=False))
            named.pop("cache", None)
            hidden = named.pop(names[0])

            def mix(rows: Tensor, cache: StateCache) -> Any:
                return own_forward(rows, cache=cache, **named)

            return self._handle(mixer, mix, hidden)

        return forward


def probe_mixers(
    decoder: nn.Module, interceptor: Interceptor, device: torch.device
) -> list[MixerCall]:
    """Raises StartupError."""
    calls: list[MixerCall] = []

    def record(mixer: nn.Module, mix: Mix, hidden: Tensor) -> Any:
        cache = RecordingCache()
        output = mix(hidden, cache)
        states = cache.states
        if not states:
            raise _keeps_its_own_state(mixer)
        shapes = {key: own[0].to("meta") for key, own in states.items()}
        in_place = device.type == "cpu" and offer_step(mixer) and _steps_alike(mix, hidden, states)
        calls.append(MixerCall(shapes, _stepped_rows(mix, hidden, states), in_place))
        # It has now been given NaNs, which a new sequence must not meet.
        if _has_nan(mix(hidden, RecordingCache())) and not _has_nan(output):
            raise _keeps_its_own_state(mixer)
        return output

    positions = torch.arange(_ROWS, device=device)[None]
    with interceptor.handling(record):
        decoder(input_ids=positions + 1, position_ids=positions, use_cache=False)
    return calls


def _stepped_rows(mix: Mix, hidden: Tensor, states: dict[StateKey, Tensor]) -> int:
    """0 for a mixer whose scan goes on from its state."""
    if not any(key.is_recurrent for key in states):
        return 0
    for stepped_rows in (0, _MOST_STEPPED_ROWS):
        # However little a state counts, a NaN in it shows in whatever was computed from it.
        marked = {
            key: torch.full_like(own, torch.nan if key.is_recurrent else 0)
            for key, own in states.items()
        }
        if _has_nan(mix(hidden, StateCache(marked, slice(1), stepped_rows=stepped_rows))):
            return stepped_rows
    return 1


def _steps_alike(mix: Mix, hidden: Tensor, states: dict[StateKey, Tensor]) -> bool:
    """Whether our step in place gives the output and the states that transformers' step does."""

    def step(in_place: list[int] | None) -> list[Tensor]:
        copies = {key: own.clone() for key, own in states.items()}
        output = mix(hidden[:, -1:], StateCache(copies, slice(1), in_place=in_place))
        return [*_tensors_in(output), *copies.values()]

    expected = step(None)
    try:
        found = step([0])
    except (AttributeError, TypeError, RuntimeError):  # it does more with its state than pass it on
        return False
    tolerance = max(1e-4, 4 * torch.finfo(hidden.dtype).eps)
    return all(
        (ours - theirs).float().norm() <= tolerance * theirs.float().norm()
        for ours, theirs in zip(found, expected, strict=True)
    )


def _has_nan(output: Any) -> bool:
    return any(part.isnan().any() for part in _tensors_in(output))


def _tensors_in(output: Any) -> list[Tensor]:
    """A mixer returns a tensor, or a tuple that has some."""
    parts = output if isinstance(output, tuple) else (output,)
    return [part for part in parts if part is not None]


def _keeps_its_own_state(mixer: nn.Module) -> Exception:
    return needs_sidecar(f"{type(mixer).__name__} keeps its state outside transformers' cache")
