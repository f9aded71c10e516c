"""The recurrences' steps of one token on the CPU, on each sequence's state where it lies.

There, transformers' own steps make several copies of the whole batch's states, which takes longer
than the rest of the model. These pass over one sequence's state at a time, while it is in the
processor's cache.
"""

import functools
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_L2_NORM_EPS = 1e-6


@dataclass(frozen=True, slots=True)
class StatesInPlace:
    """Given to a mixer for a tensor of states, which it only passes to its step and back."""

    states: Tensor  # float32 [slots, heads, ...]
    slots: list[int]  # of the batch's sequences

    def __iter__(self) -> Iterator[Tensor]:
        return (self.states[slot] for slot in self.slots)

    def clone(self) -> "StatesInPlace":
        """Mamba copies its state before a step, for a cache that might roll back."""
        return self


def _delta_step(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: StatesInPlace,
    use_qk_l2norm_in_kernel: bool = False,
    **others: Any,
) -> tuple[Tensor, StatesInPlace]:
    """The gated delta rule. The inputs are [sequences, 1, heads, ...].

    A state is [heads, key width, value width]. It decays by exp(g), and then moves what it holds
    under the key towards the value, by the share `beta`.
    """
    pair = torch.stack([key[:, 0], query[:, 0]], 2).float()  # [sequences, heads, 2, key width]
    if use_qk_l2norm_in_kernel:
        pair *= torch.rsqrt(pair.square().sum(-1, keepdim=True) + _L2_NORM_EPS)
    pair = pair.repeat_interleave(value.shape[2] // key.shape[2], 1)
    values = value[:, 0, :, None].float()  # [sequences, heads, 1, value width]
    decays = g[:, 0, :, None, None].float().exp()
    shares = beta[:, 0, :, None, None].float()

    # With its share in the key, each sequence needs only the difference from its value.
    keys, queries = pair.chunk(2, 2)
    written_keys = (keys * shares).mT
    recalled = values.new_empty(*pair.shape[:3], values.shape[-1])  # under the key and the query
    errors = torch.empty_like(values)
    for at, state in enumerate(initial_state):
        state *= decays[at]
        torch.bmm(pair[at], state, out=recalled[at])
        torch.sub(values[at], recalled[at, :, :1], out=errors[at])
        state.addcmul_(written_keys[at], errors[at])

    outputs = (recalled[:, :, 1:] + queries @ written_keys * errors) * key.shape[-1] ** -0.5
    return outputs.transpose(1, 2).to(query.dtype), initial_state


def _mamba2_step(
    state: StatesInPlace,
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor,
    dt_bias: Tensor,
    **others: Any,
) -> Tensor:
    """`hidden_states` is [sequences, heads, head width], and B and C [sequences, groups, size].

    A state is [heads, head width, size]. The other arguments have one value for a whole head.
    """
    steps = F.softplus(dt[..., :1] + dt_bias[:, :1].to(dt.dtype)).float()  # [sequences, heads, 1]
    decays = (steps * A[:, :1, 0]).exp()[..., None]
    inputs = (steps * hidden_states)[..., None]
    heads_per_group = hidden_states.shape[1] // B.shape[1]
    writes = B.float().repeat_interleave(heads_per_group, 1)[:, :, None]
    reads = C.float().repeat_interleave(heads_per_group, 1)[:, :, None]

    outputs = inputs.new_empty(inputs.mT.shape)  # [sequences, heads, 1, head width]
    for at, own in enumerate(state):
        own *= decays[at]
        own.addcmul_(inputs[at], writes[at])
        torch.bmm(reads[at], own.mT, out=outputs[at])
    return (outputs[:, :, 0] + hidden_states * D).to(hidden_states.dtype)


# By the name that transformers' step has in the file of each family that uses it.
_STEPS: dict[str, Callable[..., Any]] = {
    "torch_recurrent_gated_delta_rule": _delta_step,
    "mamba2_selective_state_update": _mamba2_step,
}


def offer_step(mixer: nn.Module) -> bool:
    """Returns whether the mixer's file has a step that now takes `StatesInPlace` too."""
    namespace = vars(sys.modules[type(mixer).__module__])
    names = _STEPS.keys() & namespace.keys()
    for name in names:
        if getattr(namespace[name], "func", None) is not _either_step:
            namespace[name] = functools.partial(_either_step, _STEPS[name], namespace[name])
    return bool(names)


def _either_step(
    ours: Callable[..., Any], theirs: Callable[..., Any], /, *arguments: Any, **named: Any
) -> Any:
    is_ours = any(isinstance(each, StatesInPlace) for each in (*arguments, *named.values()))
    return (ours if is_ours else theirs)(*arguments, **named)
